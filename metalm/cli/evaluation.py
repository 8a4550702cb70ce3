"""`metalm evaluate`, `score`, `attribute` and `harness`."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser
from rich.console import Console

from datamodules.errors import MetalmError, printable, suggestion
from datamodules.files import whole_file
from datamodules.read.options import ReadOptions
from datamodules.redaction import shareable, without_secrets
from metalm.accelerators.launchers import launched_nodes
from metalm.evaluation import accuracy, attribution, losses
from metalm.evaluation.harness import harness_model
from metalm.reports.exhibits import csv_text
from metalm.runs.folder import is_an_input, new_folder
from metalm.trainer import Trainer

_NAMED_SOURCE = re.compile(r"([\w.-]+)=(.+)")
_REPORT_HELP = "The report's folder. Default: a new one in runs/."


def score(arguments: Sequence[str]) -> None:
    parser = _parser("score", losses.score, added={"records"})
    parser.add_argument("records", type=str, help="The texts: a file, a glob, a folder or a Hub data set.")
    parser.add_argument("--output", type=str | None, default=None, help="A .csv or .jsonl file. Default: CSV, printed.")
    options = _parse(parser, arguments)
    output = options.pop("output")
    if output and not output.endswith((".csv", ".jsonl")):
        raise MetalmError(f"--output is {output}. Give a name that ends in .csv or .jsonl.")
    if output and is_an_input(output, options["records"], ReadOptions()):
        raise MetalmError(f"--output is {output}, which holds the records. Give another name.")
    with contextlib.redirect_stdout(sys.stderr):  # The progress bar, which would land in the table.
        frame = losses.score(**options)
    if not options["trainer"].is_global_zero:
        return
    if output is None:
        text = csv_text(frame)
        print(printable(text.replace("\r\n", "\n")) if sys.stdout.isatty() else text, end="")
        return
    is_csv = output.endswith(".csv")
    _write(output, csv_text(frame) if is_csv else frame.to_json(orient="records", lines=True, force_ascii=False))
    print(f"The losses of {len(frame):,} records are in {without_secrets(output)}")


def evaluate(arguments: Sequence[str]) -> None:
    parser = _parser("evaluate", accuracy.evaluate, added={"tasks", "shots_from"})
    parser.add_argument("tasks", type=str, nargs="+", help="Each task's items, as NAME=SOURCE or as a file alone.")
    parser.add_argument("--shots_from", type=str, nargs="+", default=[], help="A task's shots, as NAME=SOURCE.")
    parser.add_argument("--output", type=str | None, default=None, help=_REPORT_HELP)
    options = _parse(parser, arguments)
    output = options.pop("output")
    options |= {name: _named_sources(options[name]) for name in ("tasks", "shots_from")}
    report = accuracy.evaluate(**options)
    if options["trainer"].is_global_zero:
        _publish(report, output or new_folder("runs/evaluate"))


def attribute(arguments: Sequence[str]) -> None:
    parser = _parser("attribute", attribution.attribute, added={"records", "key", "candidates"})
    parser.add_argument("records", type=str, help="The texts: a file, a glob, a folder or a Hub data set.")
    parser.add_argument("key", type=str, help="A key of the model's prefix, such as source.")
    parser.add_argument("--candidates", type=str, nargs="+", help="The values to try. Default: those of the records.")
    parser.add_argument("--output", type=str | None, default=None, help=_REPORT_HELP)
    options = _parse(parser, arguments)
    output = options.pop("output")
    report = attribution.attribute(**options)
    if options["trainer"].is_global_zero:
        _publish(report, output or new_folder("runs/attribute"))


def harness(arguments: Sequence[str]) -> None:
    parser = _parser("harness", harness_model, added=set())
    parser.add_argument("tasks", type=str, nargs="+", help="The harness's names of tasks or groups.")
    parser.add_argument("--shots", type=int | None, default=None, help="Solved examples. Default: the task's own.")
    parser.add_argument("--limit", type=int | None, default=None, help="Score only the first items of each task.")
    parser.add_argument("--include_path", type=str | None, default=None, help="A folder of your own task files.")
    parser.add_argument("--output", type=str | None, default=None, help="A folder for the harness's results.json.")
    options = _parse(parser, arguments)
    flags = {name: options.pop(name) for name in ("tasks", "shots", "limit", "include_path", "output")}
    model = harness_model(**options)

    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=flags["include_path"], include_defaults=False)
    if not set(flags["tasks"]) <= set(manager.all_tasks):  # Listing the harness's own tasks takes many seconds.
        manager = TaskManager(include_path=flags["include_path"])
    for name in flags["tasks"]:
        if name not in manager.all_tasks:
            raise MetalmError(f"The harness has no task {name!r}.{suggestion(name, manager.all_tasks)}")
    results = simple_evaluate(
        model,
        tasks=flags["tasks"],
        num_fewshot=flags["shots"],
        limit=flags["limit"],
        task_manager=manager,
        log_samples=False,
    )
    if options["trainer"].is_global_zero:
        print(json.dumps(results["results"], indent=1, default=str))
        results["metalm"] = {name: options[name] for name in ("model", "metadata", "seq_len")}
        results["metalm"]["model"] = shareable(options["model"])
        results |= {name: shareable(results[name]) for name in ("config", "configs")}
        path = f"{flags['output'] or new_folder('runs/harness')}/results.json"
        _write(path, json.dumps(results, indent=1, default=str))
        print(f"The results are in {without_secrets(path)}")


def _parser(command: str, function: Callable[..., Any], added: set[str]) -> ArgumentParser:
    """A parser with an option for each of the function's arguments, except those that the caller has `added`."""
    summary = (function.__doc__ or "").partition("\n")[0]
    parser = ArgumentParser(prog=f"metalm {command}", description=summary, exit_on_error=False)
    add = parser.add_argument
    add("model", type=str, help="A checkpoint, an export, or a Hub name.")
    parser.add_function_arguments(function, as_group=False, skip={"model", "trainer", *added})
    add("--trainer.accelerator", type=str, default="auto", help="tpu, gpu, cpu, mlu, xla or auto.")
    add("--trainer.devices", type=int | list[int] | str, default="auto", help="A count per node, or a list of indices.")
    add("--trainer.strategy", type=str, default="auto", help="auto, ddp or fsdp.")
    add("--trainer.precision", type=str | None, default=None, help="32-true, bf16-mixed, 16-mixed or bf16-true.")
    add("--trainer.num_nodes", type=int, default=launched_nodes() or 1, help="The number of machines.")
    return parser


def _parse(parser: ArgumentParser, arguments: Sequence[str]) -> dict[str, Any]:
    try:
        options = parser.parse_args(list(arguments)).as_dict()
    except ArgumentError as error:
        raise MetalmError(f"{error}\nSee {parser.prog} --help.") from error
    return options | {"trainer": Trainer(**options["trainer"], logger=False, enable_checkpointing=False)}


def _named_sources(arguments: Sequence[str]) -> dict[str, Any]:
    """A source without a name takes that of its file. A Hub data set with a config or a split is written in YAML.

    >>> _named_sources(["arc=data/easy.jsonl", "data/blimp.jsonl.gz"])
    {'arc': 'data/easy.jsonl', 'blimp': 'data/blimp.jsonl.gz'}
    >>> _named_sources(["arc={name: allenai/ai2_arc, config: ARC-Easy}"])
    {'arc': {'name': 'allenai/ai2_arc', 'config': 'ARC-Easy'}}
    """
    sources: dict[str, Any] = {}
    for argument in arguments:
        named = _NAMED_SOURCE.fullmatch(argument)
        if named:
            name, source = named.groups()
        else:
            name = PurePosixPath(without_secrets(argument)).name.partition(".")[0] or argument
            source = argument
        if name in sources:
            raise MetalmError(f"Two tasks are named {name!r}. Give each a name of its own, as NAME=SOURCE.")
        try:
            sources[name] = yaml.safe_load(source) if source.startswith("{") else source
        except yaml.YAMLError:
            raise MetalmError(f"The source {source} is not YAML. Write {{name: OWNER/NAME, config: CONFIG}}.") from None
    return sources


def _publish(report: Any, folder: str) -> None:
    Console().print(report)
    report.save(folder)
    print(f"The report is {without_secrets(folder)}/report.html, and each item's result is in report_tables/items.csv.")


def _write(path: str, text: str) -> None:
    with whole_file(path) as file:
        file.write(text.encode())
