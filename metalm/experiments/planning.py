"""Step 1: from an experiment's config to its runs. Planning reads the data, and builds no model and no Trainer."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from datamodules.base import DataModule
from datamodules.batching.run import RunSettings
from datamodules.errors import MetalmError, require_choice
from datamodules.identity import RunIdentity
from datamodules.redaction import without_secrets
from lightning_modules.models.loading import load_model_config
from metalm.accelerators.selection import device_arguments
from metalm.evaluation.breakdowns import document_frame
from metalm.evaluation.tasks import Task, read_task
from metalm.experiments import matching
from metalm.experiments.config import TUNING_SEED, ExperimentConfig, Options, Overrides, with_trainer_settings
from metalm.experiments.folders import RunFolder, digest, earlier_runs
from metalm.experiments.matching import Overlap, Pins, Scoring
from metalm.experiments.tokenizer import tokenizer_for
from metalm.run_config import RunConfig
from metalm.runs.identity import config_identity


@dataclass(frozen=True, kw_only=True, eq=False)
class Arm:
    """What an arm's runs under one setting share, whatever their seed."""

    name: str
    config: RunConfig
    data: DataModule
    run_settings: RunSettings
    pins: Pins
    scoring: Scoring
    scoring_config: RunConfig  # With `evaluation` applied.
    curve_data: DataModule  # What it is validated on during training.
    curve_limit: int | float | None  # The Trainer's limit on those batches.
    task_metadata: Mapping[str, Any]

    @functools.cached_property
    def curve_key(self) -> list[Any]:
        """What the points of its curves are measured on."""
        data = self.curve_data
        left_out = data.unscored["validation"]
        key = [
            data.pipeline.required_split("validation").digests(),
            data.metadata.condition,
            data.metadata.leave_out,
            *([digest(left_out)] if left_out else []),
            {"rows": data.scored_rows} if data.scored_rows else self.curve_limit,
        ]
        return json.loads(json.dumps(key))

    @functools.cached_property
    def step_cost(self) -> float:
        """A step's tokens times a rough count of the weights. Only the estimate of the time left uses it."""
        tokens = self.data.batch_size * self.data.seq_len * self.config.config.trainer.accumulate_grad_batches
        model = self.config.config.model.init_args
        try:
            shape = load_model_config(model.name_or_path, model.config or {}).get_text_config()
            return (
                tokens
                * shape.hidden_size
                * (12 * shape.num_hidden_layers * shape.hidden_size + self.data.vocabulary.size)
            )
        except (MetalmError, AttributeError):  # A module of the user's need not have these settings.
            return tokens


@dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    arm: Arm
    seed: int
    folder: RunFolder
    config: RunConfig  # The arm's, but a budget has another length.
    run_settings: RunSettings
    scorings: Sequence[tuple[str, str]]  # The splits that it is scored on, each with a condition.
    tasks: Mapping[str, Task]
    options: Options

    @functools.cached_property
    def identity(self) -> RunIdentity:
        data = self.arm.data.pipeline.identity(self.run_settings)
        return config_identity(self.config.config) | data | {"data.seed": self.seed}

    @functools.cached_property
    def steps(self) -> int:
        settings = self.run_settings
        if settings.max_steps and settings.max_epochs is None and settings.max_tokens is None:
            return settings.max_steps
        return self.data().pipeline.run(settings).total_steps

    def all_tokens(self, text_tokens: int, steps: int) -> int:
        """All but the padding in its first steps, which have so many text tokens."""
        return round(text_tokens * self.data().pipeline.tokens_per_text_token(self.run_settings, steps))

    def data(self) -> DataModule:
        """A new data module, which shares the arm's tokenizer and prepared stores."""
        return self.arm.data.replace(seed=self.seed)


@dataclass(frozen=True, kw_only=True, eq=False)
class Setting:
    """The runs that are compared with one another: those of one setting in `across`, with one choice of `tune`."""

    name: str
    tuned: Overrides
    baseline: Arm
    arms: Mapping[str, Sequence[Run]]  # Seed by seed.
    budgets: Mapping[float, Sequence[Run]]
    overlap: Mapping[str, Overlap]  # For each split that is scored.

    @property
    def runs(self) -> list[Run]:
        """Seed by seed, so that a stopped experiment has every arm of its first seeds."""
        return [run for of_seed in zip(*self.arms.values(), *self.budgets.values(), strict=True) for run in of_seed]


class Plan:
    """Making one refuses whatever cannot be run. The arms' runs follow from `tune`, so they are planned on demand."""

    def __init__(self, config: ExperimentConfig) -> None:
        self.config = config
        options = config.options
        self._tasks = {
            name: read_task(name, source, options.task_items, shots=options.shots)
            for name, source in options.tasks.items()
        }
        self._configs: dict[str, RunConfig] = {}
        self._settings: dict[str, Setting] = {}
        self._folders = self._setting_folders()
        self._earlier = {name: earlier_runs(config.root, folder) for name, folder in self._folders.items()}
        self._tokenizer = self._trained_tokenizer()
        self._pins = {name: self._find_pins(name) for name in config.settings}
        for name in config.settings:
            self._check(self.setting(name, {}))

    def setting(self, name: str, tuned: Overrides, is_trial: bool = False) -> Setting:
        """All arms and budgets with these values, or for a trial the baseline alone."""
        key = repr((name, tuned, is_trial))
        if key not in self._settings:
            self._settings[key] = self._plan_setting(name, tuned, is_trial)
        return self._settings[key]

    def trials(self, name: str) -> list[Setting]:
        return [self.setting(name, values, is_trial=True) for values in self.config.grid]

    def _run_config(self, *layers: Overrides) -> RunConfig:
        key = repr([layer for layer in layers if layer])
        if key not in self._configs:
            self._configs[key] = self.config.run_config(*layers)
        return self._configs[key]

    def _untuned_configs(self, setting: str) -> list[RunConfig]:
        """Of all arms, the baseline first."""
        arms = dict.fromkeys([self.config.baseline, *self.config.arms])
        return [self._run_config(self.config.settings[setting], self.config.arms[arm]) for arm in arms]

    def _setting_folders(self) -> dict[str, str]:
        """An experiment that gains `across` keeps its runs, for the setting that changes nothing."""
        config = self.config
        folders = {name: f"{name}/" if name else "" for name in config.settings}
        if config.options.across and earlier_runs(config.root, ""):
            for name, overrides in config.settings.items():
                now = self._run_config(overrides).config
                is_unchanged = all(now[part] == config.base.config[part] for part in ("model", "data", "trainer"))
                if is_unchanged and not earlier_runs(config.root, folders[name]):
                    return folders | {name: ""}
        return folders

    def _trained_tokenizer(self) -> str | None:
        size = self.config.options.train_tokenizer
        if not size:
            return None
        configs = [config for name in self.config.settings for config in self._untuned_configs(name)]
        spec = matching.build_data(configs[0]).spec
        return str(tokenizer_for(spec, size, configs, self.config.root, any(self._earlier.values())))

    def _find_pins(self, setting: str) -> Pins:
        arms = [matching.build_data(config, self._tokenizer) for config in self._untuned_configs(setting)]
        return matching.find_pins(arms, self._earlier[setting])

    def _plan_setting(self, name: str, tuned: Overrides, is_trial: bool) -> Setting:
        config = self.config
        options = config.options
        arms, overlap = self._match_arms(name, tuned, [config.baseline] if is_trial else list(config.arms))

        def run(arm: Arm, seed: int) -> Run:
            return Run(
                arm=arm,
                seed=seed,
                folder=RunFolder(config.root, f"{self._folders[name]}{arm.name}{_label(tuned)}/seed-{seed}"),
                config=arm.config,
                run_settings=arm.run_settings,
                scorings=[(split, condition) for split in overlap for condition in arm.scoring.data],
                tasks=self._tasks,
                options=options,
            )

        baseline = arms[config.baseline]
        runs = {arm.name: [run(arm, seed) for seed in options.seeds] for arm in arms.values()}
        budgets = {each: [_budget(one, each, config.root) for one in runs[baseline.name]] for each in options.budgets}
        if is_trial:
            scorings = [("validation", baseline.scoring.intended)]
            runs = {baseline.name: [dataclasses.replace(run(baseline, TUNING_SEED), scorings=scorings, tasks={})]}
            budgets = {}
        return Setting(name=name, tuned=tuned, baseline=baseline, arms=runs, budgets=budgets, overlap=overlap)

    def _match_arms(
        self, setting: str, tuned: Overrides, names: Sequence[str]
    ) -> tuple[dict[str, Arm], dict[str, Overlap]]:
        config = self.config
        pins = self._pins[setting]
        layers = {name: (config.settings[setting], tuned, config.arms[name]) for name in names}
        configs = {name: self._run_config(*layers[name]) for name in names}
        scoring_configs = {name: self._run_config(*layers[name], config.evaluation) for name in names}
        pinned = {
            each: pins.applied_to(matching.build_data(each, self._tokenizer))
            for each in {*configs.values(), *scoring_configs.values()}
        }
        training = {
            name: matching.keeping_its_hold_out(pinned[configs[name]], name, self._earlier[setting]) for name in names
        }
        evaluated = {name: pinned[each] for name, each in scoring_configs.items()}
        if any(
            training[name].vocabulary.text_digest != data.vocabulary.text_digest for name, data in evaluated.items()
        ):
            raise MetalmError("evaluation sets another tokenizer than the arms train with. Remove it there.")
        scorings = matching.match_scoring(evaluated, config.baseline, "data.metadata.condition" in config.evaluation)
        common = scorings[config.baseline].as_intended
        splits = ("validation",) if common.test is None else ("validation", "test")
        overlap = {split: matching.find_overlap(common.pipeline.required_split(split), training) for split in splits}

        run_settings = {name: _run_settings(configs[name]) for name in names}
        batches = config.options.curve_batches
        # Before order 4, curves took the first batches. An experiment that began so goes on so, to keep its curves.
        rows = batches and pins.order >= 4 and batches * common.batch_size * run_settings[config.baseline].devices
        curve = {"unscored": {"validation": overlap["validation"].left_out}, "scored_rows": rows or None}
        arms = {
            name: Arm(
                name=name,
                config=configs[name],
                data=training[name],
                run_settings=run_settings[name],
                pins=pins,
                scoring=scorings[name],
                scoring_config=scoring_configs[name],
                curve_data=scorings[name].as_intended.replace(**curve),
                curve_limit=None if rows else batches or configs[name].config.trainer.limit_val_batches,
                task_metadata=_task_metadata(training[name], config.options.task_metadata),
            )
            for name in names
        }
        return arms, overlap

    def _check(self, setting: Setting) -> None:
        """Whatever would otherwise fail only after the training."""
        options = self.config.options
        common = setting.baseline.scoring.as_intended
        if self._tasks and common.task != "causal_lm":
            raise MetalmError("Downstream tasks need a causal language model. Remove tasks.")
        keys = {key for runs in setting.arms.values() for key in runs[0].arm.data.metadata.keys}
        for key in options.task_metadata.keys() - keys:
            raise MetalmError(f"task_metadata names {key!r}, and the arms' keys are {sorted(keys)}.")
        sets = common.pipeline.required_split("validation").source_names
        tasks = ["tasks", *self._tasks] if self._tasks else []
        measures = ["loss", *tasks, *(sets if len(sets) > 1 else ())]
        require_choice("measure", options.measure, measures)
        if measures.count(options.measure) > 1:
            raise MetalmError(f"measure is {options.measure}, which names two things. Rename the task or the set.")
        for split in setting.overlap:
            document_frame(common.pipeline.required_split(split), common.metadata, options.by, options.id_field)


def _label(tuned: Overrides) -> str:
    """Runs with other tuned values have other folders, so a grid can grow even if its best point then moves."""
    label = "".join(f"@{key.rpartition('.')[2]}={value}" for key, value in tuned.items())
    return label if re.fullmatch(r"[\w@=.+-]{0,100}", label) else f"@{digest(without_secrets(tuned))[:8]}"


def _budget(baseline: Run, multiple: float, root: str) -> Run:
    """The baseline's run at another length. Its schedule and its stages stretch with it."""
    settings = baseline.run_settings
    limits: dict[str, Any] = {"max_steps": max(round(multiple * baseline.steps), 1), "max_tokens": None}
    if settings.max_tokens is not None and settings.max_steps is None and settings.max_epochs is None:
        limits = {"max_steps": None, "max_tokens": round(multiple * settings.max_tokens)}
    arm, _, seed = baseline.folder.name.rpartition("/")
    in_config = limits | {"max_steps": limits["max_steps"] or -1}
    return dataclasses.replace(
        baseline,
        folder=RunFolder(root, f"{arm}@{multiple:g}x/{seed}"),
        config=with_trainer_settings(baseline.config, max_epochs=None, **in_config),
        run_settings=dataclasses.replace(settings, max_epochs=None, **limits),
        scorings=[("validation", baseline.arm.scoring.intended)],
    )


def _task_metadata(data: DataModule, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values for the keys in this arm's prefix. Empty if it never saw real metadata."""
    config = data.metadata
    shown = set(config.keys) - {*config.leave_out, *config.suffix_keys} if config.condition == "real" else set()
    return {key: value for key, value in values.items() if key in shown}


def _run_settings(config: RunConfig) -> RunSettings:
    """What the config's Trainer will tell the data. Training checks that it does."""
    trainer = with_trainer_settings(config, logger=False, profiler=None).config.trainer
    built = config.parser.instantiate(Namespace(trainer=trainer)).trainer
    placement = ("accelerator", "devices", "strategy", "precision", "num_nodes", "plugins")
    devices = device_arguments(**{name: built[name] for name in placement})["devices"]
    if devices == "auto":
        devices = built.accelerator.auto_device_count()
    accumulation = {0: trainer.accumulate_grad_batches}
    for callback in built.callbacks if isinstance(built.callbacks, list) else [built.callbacks]:
        if isinstance(callback, GradientAccumulationScheduler):
            accumulation = callback.scheduling
    max_epochs = trainer.max_epochs
    if max_epochs is None and trainer.max_steps < 0 and trainer.max_tokens is None:
        max_epochs = max(trainer.min_epochs or 1, 1)
    batches = trainer.overfit_batches or trainer.limit_train_batches
    return RunSettings(
        max_steps=trainer.max_steps if trainer.max_steps >= 0 else None,
        max_epochs=None if max_epochs is None or max_epochs < 0 else max_epochs,
        max_tokens=trainer.max_tokens,
        devices=(len(devices) if isinstance(devices, list) else int(devices)) * trainer.num_nodes,
        accumulation=tuple(sorted(accumulation.items())),
        batches_per_epoch=1.0 if batches is None else batches,
        repeats_first_epoch=trainer.overfit_batches > 0,
    )
