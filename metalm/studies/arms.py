"""Read an experiment's YAML: its own options, and one run's configuration for each arm."""

import datetime
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from datamodules.errors import MetalmError, require_at_least, require_choice
from datamodules.metadata.config import CONDITIONS, Condition
from metalm.run_config import RunConfig
from metalm.runs.folder import require_folder_name

# A mapping under one of these keys is not flattened, so it replaces the file's mapping and does not merge with it.
# The first are matched at any depth, and the second only at the top.
_SOURCE_KEYS = ("train", "validation", "test", "source")
_MAPPING_OPTIONS = ("tasks", "task_metadata", "arms", "evaluation")
_SETTABLE_BY_AN_ARM = ("model", "data", "trainer", "branch_from")
_REPORT_FILES = ("report.html", "report.json")


def _options(parser: LightningArgumentParser) -> None:
    def add(name: str, kind: Any, default: Any, text: str) -> None:
        parser.add_argument(f"--{name}", type=kind, default=default, help=text)

    add("name", str, "experiment", "The experiment's folder, inside trainer.default_root_dir.")
    add(
        "arms",
        list[Condition] | dict[str, Any],
        ["absent", "real"],
        "Conditions; or names, each with a condition or with settings that override the rest of the file.",
    )
    add("baseline", str | None, None, "The arm that others are measured against. Default: the first.")
    add("seeds", list[int], [0, 1, 2], "Each decides the initial weights and the order of the text.")
    add("train_tokenizer", int | None, None, "Train a tokenizer of this size on the training text.")
    add("branch_from", str | None, None, "A checkpoint that every run carries on from, with its optimizer state.")
    add("curve_points", int, 8, "Validations per run, unless trainer.val_check_interval is set.")
    add("curve_batches", int | None, None, "Validation batches for each point of a curve. Default: all.")

    add("evaluation", Condition | dict[str, Any], {}, "A condition or settings for all scoring.")
    parser.add_argument("--by", type=str, nargs="*", default=[], help="Fields to break the result down by.")
    add("id_field", str | None, None, "The field that identifies a document in its table. Default: id, if it is there.")
    add("tasks", dict[str, Any], {}, "The source of each downstream task, by name.")
    add("task_items", int | None, None, "Score only this many items of each task, spaced evenly.")
    add("shots", int, 0, "Solved examples before each item of a task.")
    add("task_metadata", dict[str, Any], {}, "Values for a prefix to each item, in the arms that trained with one.")
    add("effect", float, 0.01, "The report says how many seeds this difference in loss needs.")

    add("workers", int, 1, "Runs at a time on this machine, which share its cores or devices.")
    add("scheduler", str | None, None, "The address of a Dask scheduler, whose workers make the runs.")
    add("threads", int | None, None, "CPU threads for each run. Default: its share of the cores.")


class Arms:
    """`configs` are for training, and `scoring_configs` have `evaluation` applied too."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.arguments = list(arguments)
        self.settings = self._parse([]).config
        listed = self.settings.arms
        arms = {name: name for name in listed} if isinstance(listed, list) else dict(listed)
        self.names = [str(name) for name in arms]
        self.seeds = list(self.settings.seeds)
        self.baseline = self.settings.baseline or next(iter(self.names), "")
        self.root = f"{self.settings.trainer.default_root_dir}/{self.settings.name}"
        self._check()
        self.overrides = {str(name): flat_settings(f"arms.{name}", arm) for name, arm in arms.items()}
        self.configs = {name: self._parse(as_arguments(own)) for name, own in self.overrides.items()}
        self._check_overrides()
        self.evaluation = flat_settings("evaluation", self.settings.evaluation)
        self.scoring_configs = self.configs
        if self.evaluation:
            self.scoring_configs = {
                name: self._parse(as_arguments(own) + as_arguments(self.evaluation))
                for name, own in self.overrides.items()
            }
        for config in self.configs.values():
            _check_trainer(config.config.trainer)

    @property
    def names_a_condition(self) -> bool:
        """Whether `evaluation` says what all arms are scored under."""
        return any(key.replace("init_args.", "") == "data.metadata.condition" for key in self.evaluation)

    def _parse(self, overrides: list[str]) -> RunConfig:
        return RunConfig("experiment", [*self.arguments, *overrides], _options)

    def _check(self) -> None:
        settings = self.settings
        require_folder_name("name", settings.name)
        if len(self.names) < 2 or not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise MetalmError("An experiment needs two arms or more, and one seed or more, each named once.")
        require_choice("baseline", self.baseline, self.names)
        for name in ("curve_points", "curve_batches", "task_items", "workers", "threads"):
            if settings[name] is not None:
                require_at_least(name, settings[name], 1)
        require_at_least("shots", settings.shots, 0)
        require_at_least("seeds", min(self.seeds), 0)
        if not settings.effect > 0:
            raise MetalmError(f"effect is {settings.effect}. Give a difference in nats per token, such as 0.01.")
        if settings.scheduler and settings.workers > 1:
            raise MetalmError("With a scheduler, its workers decide how many runs go at a time. Remove workers.")
        for name in self.names:
            if not re.fullmatch(r"\w[\w.+= -]{0,99}", name) or name in _REPORT_FILES:
                raise MetalmError(
                    f"The arm {name!r} names a folder. Use up to 100 letters, digits, spaces and . + = - _, "
                    "and not a name of the report's files."
                )

    def _check_overrides(self) -> None:
        """Refuse overrides that would change nothing, since the report would then say that they have no effect."""
        for name, own in self.overrides.items():
            for key in own:
                if key.partition(".")[0] not in _SETTABLE_BY_AN_ARM:
                    raise MetalmError(
                        f"arms.{name} sets {key}, which all arms share. Move it out of the arm, which may set "
                        f"{', '.join(_SETTABLE_BY_AN_ARM)}."
                    )
        changed = {key for own in self.overrides.values() for key in own}
        metadata = self.settings.data.init_args.get("metadata") or {}
        if changed == {"data.metadata.condition"} and not (metadata.get("keys") or metadata.get("prefix_start")):
            raise MetalmError(
                "The arms differ in their condition alone, and there is no metadata. Set data.metadata.keys."
            )


def _check_trainer(trainer: Namespace) -> None:
    if trainer.max_time:
        raise MetalmError(
            "trainer.max_time would end the arms on different text. Use max_steps; a stopped experiment carries on."
        )
    if trainer.fast_dev_run:
        raise MetalmError("trainer.fast_dev_run saves nothing to score. For a trial, set a small trainer.max_steps.")
    if trainer.limit_val_batches == 0:
        raise MetalmError("trainer.limit_val_batches=0 leaves nothing to score. For quicker curves, set curve_batches.")


def flat_settings(place: str, settings: Any) -> dict[str, Any]:
    """A condition, or nested settings, as dotted keys. Those merge with the file, where a mapping would replace."""
    if isinstance(settings, str):
        require_choice(place, settings, CONDITIONS)
        return {"data.metadata.condition": settings}
    if not isinstance(settings or {}, Mapping):
        raise MetalmError(
            f"{place} is {settings!r}. Give a condition, or settings such as {{model.learning_rate: 1e-4}}."
        )
    return dict(_flat(_without_namespaces(settings or {})))


def as_arguments(settings: Mapping[str, Any]) -> list[str]:
    arguments = []
    for key, value in settings.items():
        if key == "by" and isinstance(value, list | tuple):  # --by takes separate words, not JSON.
            arguments += ["--by", *value]
        elif isinstance(value, str | Path):
            arguments.append(f"--{key}={value}")
        else:
            arguments.append(f"--{key}={json.dumps(value, default=functools.partial(_plain_value, key))}")
    return arguments


def _plain_value(key: str, value: Any) -> Any:
    if isinstance(value, Path | datetime.date):
        return str(value)
    raise MetalmError(f"{key} is a {type(value).__name__}. An experiment takes plain values: write data to a file.")


def _without_namespaces(value: Any) -> Any:
    """Turn Namespaces back into dicts. jsonargparse makes a Namespace of each mapping that has a `class_path`."""
    if isinstance(value, Namespace):
        value = value.as_dict()
        if "init_args" in value:
            # jsonargparse adds the class's defaults, and None for a required argument such as an optimizer's `params`.
            given = {name: each for name, each in value["init_args"].items() if each is not None}
            value = value | {"init_args": given}
    if isinstance(value, Mapping):
        return {key: _without_namespaces(each) for key, each in value.items()}
    return [_without_namespaces(each) for each in value] if isinstance(value, list) else value


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        path = f"{prefix}{key}"
        is_whole = path.rpartition(".")[2] in _SOURCE_KEYS or path in _MAPPING_OPTIONS
        if isinstance(value, Mapping) and value and not is_whole:
            yield from _flat(value, f"{path}.")
        else:
            yield path.removesuffix(".class_path"), value
