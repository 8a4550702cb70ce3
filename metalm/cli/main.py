"""Pick the command. Nothing heavy is imported until one is chosen."""

import importlib
import sys
from collections.abc import Sequence

from datamodules.errors import MetalmError, suggestion
from metalm import __version__
from metalm.endings import as_a_command
from metalm.run_config.recipes import recipe_names

# The module, the function that takes the remaining arguments, and the line of help.
_COMMANDS = {
    "demo": ("tools", "demo", "Fine-tune distilgpt2 for a few minutes. Needs no data."),
    "fit": ("runs", "fit", "Train a model."),
    "validate": ("runs", "validate", "Score a model on the validation data."),
    "test": ("runs", "test", "Score a model on the test data."),
    "predict": ("predict", "predict", "Write a model's output for each input."),
    "prepare": ("stores", "prepare", "Tokenise a config's data: on all cores, on Dask, or as one job of an array."),
    "cache": ("stores", "cache", "List the token stores, or remove those that are not in use."),
    "inspect": ("runs", "inspect", "Summarise the data, and show sample rows in colour."),
    "compare": ("studies", "compare", "What does this model use? Score it under each condition."),
    "experiment": ("studies", "experiment", "What helps training? Train matched arms over several seeds."),
    "score": ("evaluation", "score", "Write each record's loss, as a table."),
    "evaluate": ("evaluation", "evaluate", "Score a model on multiple choice, cloze and minimal pairs."),
    "attribute": ("evaluation", "attribute", "Rank the values of a key by how likely each makes a text."),
    "harness": ("evaluation", "harness", "Run lm-evaluation-harness's tasks with a metadata prefix."),
    "generate": ("tools", "generate", "Write text under given metadata."),
    "export": ("tools", "export", "Write a checkpoint as a folder that transformers loads."),
    "annotate": ("tools", "annotate", "Make metadata from HTML, URLs and text."),
    "doctor": ("tools", "doctor", "List versions and devices, and estimate a config's memory."),
}


def main(arguments: Sequence[str] | None = None) -> None:
    name, *rest = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(__version__ if name == "--version" else _help())
        return
    with as_a_command():
        if name not in _COMMANDS:
            raise MetalmError(f"There is no command {name!r}.{suggestion(name, _COMMANDS)} See metalm --help.")
        module, function, _ = _COMMANDS[name]
        getattr(importlib.import_module(f"metalm.cli.{module}"), function)(rest)


def _help() -> str:
    commands = "\n".join(f"  {name:<12}{text}" for name, (_, _, text) in _COMMANDS.items())
    return (
        "usage: metalm COMMAND [options]\n\n"
        "Train language models on text with metadata, and measure whether it helped.\n\n"
        f"commands:\n{commands}\n\n"
        f"recipes, for --config NAME:\n  {', '.join(recipe_names())}\n\n"
        "`metalm COMMAND --help` lists a command's options."
    )
