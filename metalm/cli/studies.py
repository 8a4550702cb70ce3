"""`metalm compare`, `metalm experiment` and `metalm report`."""

import argparse
from collections.abc import Sequence
from typing import Literal

from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities import rank_zero_only
from rich.console import Console

from metalm.evaluation import comparison
from metalm.experiments.collecting import read_results
from metalm.experiments.findings import write_report
from metalm.experiments.running import run_experiment
from metalm.models import open_model, stored_description
from metalm.reports.report import model_text
from metalm.run_config import RunConfig, add_checkpoint_option, build_data, class_flags, task_flags
from metalm.runs.folder import new_folder


def compare(arguments: Sequence[str]) -> None:
    """A model named first brings the settings that it was trained with. The options after it override them."""
    module = None
    source = None
    if arguments and not arguments[0].startswith("-"):
        source, *arguments = arguments
        module = open_model(source)
        classes = class_flags(stored_description(module))
    else:
        classes = task_flags(arguments)
    config = RunConfig("compare [MODEL]", [*classes, *arguments], _compare_options)
    options = config.config
    if module is None:
        source = options.ckpt_path
        module = open_model(source) if source else config.build("model")
    for name, value in {"run_name": None, "callbacks": None, "enable_checkpointing": False, "logger": False}.items():
        options.trainer[name] = value
    data = build_data(config, arguments)
    trainer = config.build("trainer")
    result = comparison.compare(
        module,
        data,
        split=options.split,
        by=options.by,
        each_key=options.each_key,
        exclude_markers=options.exclude_markers,
        id_field=options.id_field,
        trainer=trainer,
    )
    if trainer.is_global_zero:
        result.data["setup"]["model"] = model_text(module, source)
        Console().print(result)
        folder = options.output or new_folder(f"{options.trainer.default_root_dir}/compare")
        result.save(folder)
        print(f"The report is {folder}/report.html")


def experiment(arguments: Sequence[str]) -> None:
    findings = run_experiment(arguments)
    if findings is not None:
        rank_zero_only(Console().print)(findings)


def report(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("metalm report", description="Write an experiment's report again.")
    parser.add_argument("folder", help="The experiment's folder. Nothing else is read.")
    parser.add_argument("--baseline", help="The arm that the others are measured against. Default: as it was run.")
    parser.add_argument("--by", nargs="*", help="Fields to break the result down by. Default: as it was run.")
    parser.add_argument("--output", help="The report's folder. Default: the experiment's.")
    options = parser.parse_args(arguments)
    root = options.folder.rstrip("/")
    Console().print(write_report(read_results(root, options.baseline, options.by), root, options.output))
    print(f"The report is {options.output or root}/report.html")


def _compare_options(parser: LightningArgumentParser) -> None:
    add_checkpoint_option(parser)
    add = parser.add_argument
    add("--split", type=Literal["validation", "test"], default="validation", help="The split to score.")
    add("--by", type=str, nargs="+", default=[], help="Fields to break the result down by: source, year, date:month.")
    add("--each_key", type=bool, default=True, help="Also score with each key left out, and shuffled alone.")
    add("--id_field", type=str | None, default=None, help="The field that identifies a document. Default: id.")
    add("--exclude_markers", type=bool, default=False, help="Take the added marker tokens out of the softmax.")
    add("--output", type=str | None, default=None, help="The report's folder. Default: a new one beside the runs.")
