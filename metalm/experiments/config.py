"""An experiment's YAML, parsed once: its own options, and the run that each arm, setting and trial then overrides."""

import copy
import dataclasses
import datetime
import functools
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError, Namespace
from lightning.pytorch.cli import LightningArgumentParser

from datamodules.errors import MetalmError, require_at_least, require_choice
from datamodules.metadata.config import CONDITIONS, Condition
from metalm.run_config import RunConfig, explain
from metalm.runs.folder import require_folder_name

Overrides = Mapping[str, Any]  # Settings by their dotted names.

# It is never among the seeds, so that choosing the best trial does not favour the baseline's scored runs.
TUNING_SEED = 9999

# A mapping under one of these keys is not flattened, so it replaces the file's mapping and does not merge with it.
# The first are matched at any depth, and the second only at the top.
_SOURCE_KEYS = ("train", "validation", "test", "source")
_MAPPING_OPTIONS = ("tasks", "task_metadata", "arms", "across", "tune", "evaluation")
# The keys within these are fields of the records, whose names may have dots of their own.
_BY_FIELD = re.compile(r"(.*\.(?:where|paths|labels|transforms|dropout))\.(.+?)(?:\.(min|max))?")
_OF_ONE_RUN = ("model", "data", "trainer", "branch_from")


@dataclass(frozen=True, kw_only=True)
class Options:
    """An experiment's own options.

    Args:
        name: The experiment's folder, inside trainer.default_root_dir.
        arms: Conditions; or names, each with a condition or with settings that override the rest of the file.
        baseline: The arm that others are measured against. Default: the first.
        seeds: Each decides the initial weights and the order of the text.
        across: Names, each with settings such as a size. Every arm runs under each.
        tune: Settings, each with a list of values. The baseline's best values are used for all arms.
        budgets: More runs of the baseline, at these multiples of its length, for the compute multiplier.
        train_tokenizer: Train a tokenizer of this size on the training text.
        branch_from: A checkpoint that every run carries on from, with its optimizer state.
        curve_points: Validations per run, unless trainer.val_check_interval is set.
        curve_batches: Validation batches for each point of a curve, spread over the text. Default: all.
        evaluation: A condition or settings for all scoring.
        measure: What the verdict is on: loss, tasks, or the name of a task or of a validation set.
        id_field: The field that identifies a document. Default: id, if it is there.
        tasks: The source of each downstream task, by name.
        task_items: Score only this many items of each task, spaced evenly.
        shots: Solved examples before each item of a task.
        task_metadata: Values for a prefix to each item, in the arms that trained with one.
        effect: The least difference that matters. The report says how many seeds it needs.
        workers: Runs at a time on this machine. Default: as many as fit on its GPUs, or else one.
        scheduler: The address of a Dask scheduler, whose workers make the runs.
        part: This job's share of the runs in a job array, such as 3/16.
        threads: CPU threads for each run. Default: its share of the cores.
    """

    name: str = "experiment"
    arms: list[Condition] | dict[str, Any] = field(default_factory=lambda: list[Condition](["absent", "real"]))
    baseline: str | None = None
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    across: dict[str, Any] | None = None
    tune: dict[str, Any] | None = None
    budgets: list[float] = field(default_factory=list)
    train_tokenizer: int | None = None
    branch_from: str | None = None
    curve_points: int = 8
    curve_batches: int | None = None
    evaluation: Condition | dict[str, Any] = field(default_factory=dict)
    measure: str = "loss"
    by: list[str] = field(default_factory=list)
    id_field: str | None = None
    tasks: dict[str, Any] = field(default_factory=dict)
    task_items: int | None = None
    shots: int = 0
    task_metadata: dict[str, Any] = field(default_factory=dict)
    effect: float = 0.01
    workers: int | None = None
    scheduler: str | None = None
    part: str | None = None
    threads: int | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        require_folder_name("name", self.name)
        if len(self.arms) < 2 or not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise MetalmError("An experiment needs two arms or more, and one seed or more, each named once.")
        for name in ("curve_points", "curve_batches", "task_items", "workers", "threads"):
            if getattr(self, name) is not None:
                require_at_least(name, getattr(self, name), 1)
        require_at_least("seeds", min(self.seeds), 0)
        if self.tune and TUNING_SEED in self.seeds:
            raise MetalmError(f"The seed {TUNING_SEED} is kept for tune. Give another in seeds.")
        if not all(0 < budget < float("inf") and budget != 1 for budget in self.budgets):
            raise MetalmError(f"budgets is {self.budgets}. Give multiples of the baseline's length, as in [0.7, 1.4].")
        if not self.effect > 0:
            raise MetalmError(f"effect is {self.effect}. Give a difference in nats per token, such as 0.01.")
        if self.scheduler and (self.workers or 1) > 1:
            raise MetalmError("With a scheduler, its workers decide how many runs go at a time. Remove workers.")


def add_options(parser: LightningArgumentParser) -> None:
    parser.add_class_arguments(Options, skip={"by", "dry_run"}, as_group=False)
    parser.add_argument("--by", type=str, nargs="*", default=[], help="Fields to break the result down by.")
    listing = "List the runs, their tokens and each arm's prefix, and train nothing."
    parser.add_argument("--dry_run", type=bool, nargs="?", const=True, default=False, help=listing)


def options_of(parsed: RunConfig) -> Options:
    return Options(**{each.name: _as_plain(parsed.config[each.name]) for each in dataclasses.fields(Options)})


class ExperimentConfig:
    """A run's config is the file's, overridden by its setting, then by the tuned values, and then by its arm."""

    def __init__(self, base: RunConfig) -> None:
        self.base = base
        self.options = options = options_of(base)
        self.root = f"{base.config.trainer.default_root_dir}/{options.name}"
        arms = {name: name for name in options.arms} if isinstance(options.arms, list) else options.arms
        self.arms = _named_overrides("arms", arms)
        self.settings = _named_overrides("across", options.across) if options.across else {"": {}}
        self.evaluation = flat_settings("evaluation", options.evaluation)
        self.baseline = options.baseline or next(iter(self.arms))
        require_choice("baseline", self.baseline, list(self.arms))
        self.grid = self._grid()
        changed = {key for overrides in self.arms.values() for key in overrides}
        for overrides in self.settings.values():
            metadata = self.run_config(overrides).config.data.init_args.get("metadata") or {}
            if changed == {"data.metadata.condition"} and not (metadata.get("keys") or metadata.get("prefix_start")):
                raise MetalmError(
                    "The arms differ in their condition alone, and there is no metadata. Set data.metadata.keys."
                )

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> "ExperimentConfig":
        return cls(RunConfig("experiment", arguments, add_options))

    def run_config(self, *layers: Overrides) -> RunConfig:
        changes: dict[str, Any] = {}
        for key, value in (entry for layer in layers for entry in layer.items()):
            _put(changes, _path(key), copy.deepcopy(value), self.base.config)
        config = with_trainer_settings(self.base)
        try:
            if changes:
                config.config = self.base.parser.parse_object(changes, namespace=config.config)
        except ArgumentError as error:
            raise MetalmError(explain(str(error), "experiment", [], [])) from error
        _check_trainer(config.config.trainer)
        return config

    def as_yaml(self) -> str:
        """Without secrets, and without the options that say only where this process ran."""
        config = with_trainer_settings(self.base)
        config.config.update(Namespace(workers=None, scheduler=None, part=None))
        return config.dump()

    def _grid(self) -> list[Overrides]:
        """Each combination of the values in `tune`."""
        axes = _run_settings("tune", self.options.tune)
        for key, values in axes.items():
            if not isinstance(values, list) or len(set(map(repr, values))) < max(len(values), 2):
                raise MetalmError(f"tune.{key} is {values!r}. Give a list of two or more different values.")
            if any(key in overrides for overrides in (self.arms[self.baseline], *self.settings.values())):
                raise MetalmError(f"tune chooses {key}, which the baseline or across sets too. Remove one of them.")
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()) if values]


def with_trainer_settings(config: RunConfig, **settings: Any) -> RunConfig:
    """A copy, which may be changed further."""
    changed = copy.copy(config)
    changed.config = config.config.clone()
    for name, value in settings.items():
        changed.config.trainer[name] = value
    return changed


def _named_overrides(option: str, by_name: Mapping[Any, Any]) -> dict[str, Overrides]:
    for name in map(str, by_name):
        if not re.fullmatch(r"\w[\w.+= -]{0,99}", name) or name.endswith((".html", ".json", ".yaml")):
            raise MetalmError(
                f"{name!r} in {option} names a folder. Use up to 100 letters, digits, spaces and . + = - _, "
                "and no ending of a file's name."
            )
    return {str(name): _run_settings(f"{option}.{name}", settings) for name, settings in by_name.items()}


def _run_settings(place: str, settings: Any) -> Overrides:
    """Refuse overrides that would change nothing, since the report would then say that they have no effect."""
    overrides = flat_settings(place, settings)
    for key in overrides:
        if key.partition(".")[0] not in _OF_ONE_RUN:
            raise MetalmError(
                f"{place} sets {key}, which all arms share. Move it out: {place} may set {', '.join(_OF_ONE_RUN)}."
            )
    return overrides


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
    return {re.sub(r"^(model|data)\.init_args\.", r"\1.", key): value for key, value in _flat(settings or {})}


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        path = f"{prefix}{key}"
        is_whole = path.rpartition(".")[2] in _SOURCE_KEYS or path in _MAPPING_OPTIONS
        if isinstance(value, Mapping) and value and not is_whole:
            yield from _flat(value, f"{path}.")
        else:
            yield path.removesuffix(".class_path"), value


def _path(key: str) -> list[str]:
    """
    >>> _path("data.where.meta.year.min"), _path("model.optimizer.init_args.momentum")
    (['data', 'where', 'meta.year', 'min'], ['model', 'optimizer', 'momentum'])
    """
    by_field = _BY_FIELD.fullmatch(key)
    if by_field:
        setting, *within = by_field.groups()
        return [*_path(setting), *filter(None, within)]
    return [part for part in key.split(".") if part != "init_args"]


def _put(changes: dict[str, Any], path: Sequence[str], value: Any, current: Any) -> None:
    """Add a setting to nested `changes`. jsonargparse replaces a dict whole, so its `current` entries are copied."""
    name, *rest = path
    if "class_path" in changes and name != "dict_kwargs":
        changes = changes.setdefault("init_args", {})
    if not rest:
        changes[name] = value
        return
    current = current.get("init_args", current).get(name) if isinstance(current, Namespace) else None
    if isinstance(changes.get(name), str) and name not in _SOURCE_KEYS:
        changes[name] = {"class_path": changes[name]}
    elif not isinstance(changes.get(name), dict):
        changes[name] = copy.deepcopy(current) if isinstance(current, dict) else {}
    _put(changes[name], rest, value, current)


def _as_plain(value: Any) -> Any:
    """Turn Namespaces back into dicts. jsonargparse makes a Namespace of each mapping that has a `class_path`."""
    if isinstance(value, Namespace):
        value = value.as_dict()
        if "init_args" in value:
            # jsonargparse adds the class's defaults, and None for a required argument such as an optimizer's `params`.
            arguments = {name: each for name, each in value["init_args"].items() if each is not None}
            value = value | {"init_args": arguments}
    if isinstance(value, Mapping):
        return {key: _as_plain(each) for key, each in value.items()}
    return [_as_plain(each) for each in value] if isinstance(value, list) else value


def as_arguments(settings: Mapping[str, Any] | None) -> list[str]:
    """The flags that mean what `overrides` means in Python, so that both are parsed alike, and in every worker."""
    arguments = []
    for key, value in flat_settings("overrides", settings).items():
        if key == "by" and isinstance(value, list | tuple):  # --by takes separate words, not JSON.
            arguments += ["--by", *value]
        elif isinstance(value, str | Path):
            arguments.append(f"--{key}={value}")
        else:
            arguments.append(f"--{key}={json.dumps(value, default=functools.partial(_plain_value, key))}")
    return arguments


def _plain_value(key: str, value: Any) -> str:
    if isinstance(value, Path | datetime.date):
        return str(value)
    raise MetalmError(f"{key} is a {type(value).__name__}. An experiment takes plain values: write data to a file.")
