"""An experiment in four steps: `plan` its runs, `train` and `score` each, and `analyse` the results.

The package's name is a plural because `metalm.experiment` is the function that users call.
"""
