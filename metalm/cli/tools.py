"""The commands that are one Python function, whose signature gives the options."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser

from datamodules.errors import MetalmError, printable


def call(command: str, function: Callable[..., Any], arguments: Sequence[str]) -> Any:
    summary = (function.__doc__ or "").partition("\n")[0]
    parser = ArgumentParser(prog=f"metalm {command}", description=summary, exit_on_error=False)
    parser.add_function_arguments(function, as_positional=True, as_group=False)
    try:
        options = parser.instantiate(parser.parse_args(list(arguments)))
    except ArgumentError as error:
        raise MetalmError(f"{error}\nSee metalm {command} --help.") from error
    return function(**options.as_dict())


def demo(arguments: Sequence[str]) -> None:
    from metalm.demo import run_demo

    call("demo", run_demo, arguments)


def export(arguments: Sequence[str]) -> None:
    from metalm.models import export_checkpoint

    call("export", export_checkpoint, arguments)


def generate(arguments: Sequence[str]) -> None:
    from metalm.generation import generate

    print(printable(call("generate", generate, arguments)))


def annotate(arguments: Sequence[str]) -> None:
    from metalm.annotate.command import annotate

    print(call("annotate", annotate, arguments))


def doctor(arguments: Sequence[str]) -> None:
    from metalm.cli.doctor import doctor

    # The flags that change the config, each with the values after it, reach `doctor` as one list.
    doctor_flags: list[str] = []
    overrides: list[str] = []
    receiver = doctor_flags
    for argument in arguments:
        if argument.startswith("-"):
            is_override = argument.startswith(("--model", "--data.", "--data=", "--trainer"))
            receiver = overrides if is_override else doctor_flags
        receiver.append(argument)
    call("doctor", doctor, [*doctor_flags, f"--overrides={json.dumps(overrides)}"])
