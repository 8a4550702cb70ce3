"""Pick the command. Nothing heavy is imported until one is chosen."""

import importlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

from datamodules.errors import MetalmError, suggestion
from metalm import __version__
from metalm.endings import as_a_command
from metalm.recipes import recipe_names


class _Command(NamedTuple):
    module: str  # In `metalm.cli`. Its function of the command's name takes the remaining arguments.
    summary: str


_COMMANDS = {
    "demo": _Command("tools", "Fine-tune distilgpt2 for a few minutes. Needs no data."),
    "fit": _Command("runs", "Train a model."),
    "validate": _Command("runs", "Score a model on the validation data."),
    "test": _Command("runs", "Score a model on the test data."),
    "predict": _Command("predict", "Write a model's output for each input."),
    "prepare": _Command("stores", "Tokenise a config's data: on all cores, on Dask, or as one job of an array."),
    "cache": _Command("stores", "List the token stores, or remove those that are not in use."),
    "inspect": _Command("runs", "Summarise the data, and show sample rows in colour."),
    "compare": _Command("studies", "What does this model use? Score it under each condition."),
    "experiment": _Command("studies", "What helps training? Train matched arms over several seeds."),
    "report": _Command("studies", "Write an experiment's report again, from its folder alone."),
    "score": _Command("evaluation", "Write each record's loss, as a table."),
    "evaluate": _Command("evaluation", "Score a model on multiple choice, cloze and minimal pairs."),
    "attribute": _Command("evaluation", "Rank the values of a key by how likely each makes a text."),
    "harness": _Command("evaluation", "Run lm-evaluation-harness's tasks with a metadata prefix."),
    "generate": _Command("tools", "Write text under given metadata."),
    "export": _Command("tools", "Write a checkpoint as a folder that transformers loads."),
    "annotate": _Command("tools", "Make metadata from HTML, URLs and text."),
    "doctor": _Command("tools", "List versions and devices, and estimate a config's memory."),
}


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(__version__ if name == "--version" else _help())
        return
    with as_a_command():
        if name not in _COMMANDS:
            raise MetalmError(f"There is no command {name!r}.{suggestion(name, _COMMANDS)} See metalm --help.")
        module = importlib.import_module(f"metalm.cli.{_COMMANDS[name].module}")
        run = getattr(module, name)
        run(rest)


def _help() -> str:
    commands = "\n".join(f"  {name:<12}{command.summary}" for name, command in _COMMANDS.items())
    return (
        "usage: metalm COMMAND [options]\n\n"
        "Train language models on text with metadata, and measure whether it helped.\n\n"
        f"commands:\n{commands}\n\n"
        f"recipes, for --config NAME:\n  {', '.join(recipe_names())}\n\n"
        "`metalm COMMAND --help` lists a command's options."
    )
