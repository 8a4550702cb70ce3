"""The Python half of the simulated GPUs. It changes torch for good, so only subprocesses import it."""
