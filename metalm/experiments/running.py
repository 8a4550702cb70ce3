"""What helps training? Plan the runs, train and score those that are not yet done, and write the report."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only

from datamodules.batches import Kind
from datamodules.errors import MetalmError, printable
from datamodules.identity import RunIdentity
from metalm.evaluation.breakdowns import always_shown
from metalm.experiments import branching
from metalm.experiments.collecting import read_results, tuned_setting, write_results
from metalm.experiments.config import ExperimentConfig, Overrides, as_arguments
from metalm.experiments.findings import Findings, write_report
from metalm.experiments.folders import FINISHED, write_for_all_ranks
from metalm.experiments.planning import Arm, Plan, Run, Setting
from metalm.experiments.scoring import is_complete, require_unchanged, score
from metalm.experiments.training import train
from metalm.experiments.workers import Job, Workers, share_of_this_process


def experiment(config: str | Path, overrides: Mapping[str, Any] | None = None) -> Findings | None:
    """Run an experiment's YAML, or a recipe by name, and save its report in its folder.

    There is no report after a `dry_run`, or after a `part` while other parts have runs left.

    Example:
        ```python
        settings = {"data.train": "train.jsonl", "arms": ["absent", "real"], "seeds": [0, 1], "trainer.max_steps": 100}
        report = metalm.experiment("metadata_study", settings)
        print(list(report.tables))
        ```

    Args:
        config: A run's YAML, with `arms` and `seeds`.
        overrides: Settings that replace the file's, such as `{"data.train": "train.jsonl", "seeds": [0, 1]}`.
    """
    return run_experiment(["--config", str(config), *as_arguments(overrides)])


def run_experiment(arguments: Sequence[str]) -> Findings | None:
    config = ExperimentConfig.parse(arguments)
    options = config.options
    trainer = config.base.config.trainer
    with share_of_this_process(
        options.workers, options.scheduler, options.part, trainer.devices, trainer.num_nodes
    ) as share:
        plan = Plan(config)
        trials = [trial for name in config.settings for trial in plan.trials(name)]
        untuned = [plan.setting(name, {}) for name in config.settings]
        _require_same_runs(trials or untuned)
        if options.dry_run:
            rank_zero_only(print)(printable(_listing(plan, trials)))
            return None
        write_for_all_ranks(f"{config.root}/config.yaml", config.as_yaml().encode())
        configs = [runs[0].config.config.as_dict() for each in (*untuned, *trials) for runs in each.arms.values()]
        reopen = functools.partial(_plan, arguments)
        with Workers(plan, reopen, configs, options.workers, options.scheduler, share) as workers:
            if trials:
                workers.complete(_jobs(trials, is_trial=True), needed_by_all=True, later=_jobs(untuned, is_trial=False))
            settings = [tuned_setting(plan, name) for name in config.settings]
            _require_same_runs(settings)
            workers.complete(_jobs(settings, is_trial=False))
        # Each part looks after its own last run is stored, so the one that ends last finds them all.
        left = sum(not is_complete(run) for setting in settings for run in setting.runs) if share.count > 1 else 0
        if left:
            rank_zero_info(f"{left} runs are left to the other parts. The last to end writes the report.")
            return None
        write_results(plan, settings)
        report = write_report(read_results(config.root), config.root)
    rank_zero_info(f"The report is {config.root}/report.html")
    return report


def _plan(arguments: Sequence[str]) -> Plan:
    return Plan(ExperimentConfig.parse(arguments))


def _require_same_runs(settings: Sequence[Setting]) -> None:
    """Check every run against what its folder holds, before any of them trains."""
    for run in (run for setting in settings for run in setting.runs):
        record = run.folder.record()
        if record and (changes := RunIdentity(record["identity"]).diff(run.identity)):
            raise MetalmError(
                f"{run.folder.url} is from a run with another {changes[0].name.removeprefix('the ')}. "
                "Undo the change, or give the arm or the experiment a new name."
            )
        if record is None and run.config.config.branch_from:
            branching.users_first_step(run, run.config.config.branch_from)


def _jobs(settings: Sequence[Setting], is_trial: bool) -> list[Job]:
    jobs = []
    for setting in settings:
        runs = setting.runs
        for index, run in enumerate(runs):
            # It waits for the earlier run with which it shares the most steps.
            earlier = branching.relatives(run, runs[:index])
            parent = max(earlier, key=earlier.__getitem__, default=None)
            steps = 0.1 * run.steps if run.folder.has(FINISHED) else run.steps - max(earlier.values(), default=0)
            work = functools.partial(_complete, setting.name, setting.tuned, is_trial, run.folder.name, run.identity)
            job = Job(
                name=run.folder.name,
                work=work,
                log=f"{run.folder.url}/output.log",
                after=parent.folder.name if parent else None,
                is_done=is_complete(run),
                cost=steps * run.arm.step_cost,
            )
            jobs.append(job)
    return jobs


def _complete(setting: str, tuned: Overrides, is_trial: bool, name: str, identity: RunIdentity, plan: Plan) -> None:
    """One job. In a worker, `plan` is the worker's own, and `identity` is what the first process planned."""
    runs = plan.setting(setting, tuned, is_trial).runs
    run = next((run for run in runs if run.folder.name == name), None)
    if run is None:
        raise MetalmError(f"The config no longer has the run {name}. Leave it as it is while the experiment runs.")
    require_unchanged(identity, run.identity)
    with run.folder.claimed(), _as_the_process_was(run.options.threads):
        if not run.folder.has(FINISHED):
            train(run, runs)
        score(run)


@contextlib.contextmanager
def _as_the_process_was(threads: int | None) -> Iterator[None]:
    """A run's threads, and its Trainer's `deterministic`, hold for the whole process. The next run starts afresh."""
    usual_threads = torch.get_num_threads()
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.set_num_threads(threads or usual_threads)
    try:
        yield
    finally:
        torch.set_num_threads(usual_threads)
        if torch.are_deterministic_algorithms_enabled() != deterministic:  # The call takes seconds to import.
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)


# The dry run.


def _listing(plan: Plan, trials: Sequence[Setting]) -> str:
    is_tuned = all(is_complete(run) for trial in trials for run in trial.runs)
    settings = [tuned_setting(plan, name) if is_tuned else plan.setting(name, {}) for name in plan.config.settings]
    runs = [run for setting in (*trials, *settings) for run in setting.runs]
    states = {
        run: "done" if is_complete(run) else "to score" if run.folder.has(FINISHED) else "to train" for run in runs
    }
    if not is_tuned:
        states |= {run: "to train, after tune" for setting in settings for run in setting.runs}
    per_step = {arm: arm.data.pipeline.run(arm.run_settings).tokens_per_step(0) for arm in {run.arm for run in runs}}
    tokens = {run: per_step[run.arm] * run.steps for run in runs}

    width = max(len(run.folder.name) for run in runs)
    lines = [f"{'run':{width}}  {'steps':>9}  {'text tokens':>15}"]
    lines += [f"{run.folder.name:{width}}  {run.steps:9,}  {tokens[run]:15,.0f}  {states[run]}" for run in runs]
    to_train = [run for run in runs if states[run].startswith("to train")]
    lines.append(
        f"{len(to_train)} of {len(runs)} runs to train, on about {sum(tokens[run] for run in to_train):,.0f} tokens."
    )
    for setting in settings:
        lines.append(f"\nEach arm's prefix{setting.name and f' in {setting.name}'}:")
        lines += [f"  {name}: {_prefix(runs[0].arm)}" for name, runs in setting.arms.items()]
    _warn_of_repeats(tokens)
    return "\n".join(lines)


def _prefix(arm: Arm) -> str:
    """Of the first training chunk, in each stage."""
    split = arm.data.pipeline.required_split("train")
    texts = []
    for stage in arm.data.spec.stage_settings():
        condition = stage.metadata.condition if stage.metadata.probability else "absent"
        assembler = split.assembler(always_shown(stage.metadata, condition, stage.metadata.leave_out))
        chunk = assembler.assemble(assembler.table[np.array([0])])
        text = arm.data.vocabulary.decode(chunk.tokens[chunk.kinds == Kind.PREFIX.value].tolist())
        texts.append(repr(text) if text else "none")
    return ", then ".join(texts)


def _warn_of_repeats(tokens: Mapping[Run, float]) -> None:
    available = {run: run.arm.data.pipeline.required_split("train").table.total("text_tokens") for run in tokens}
    # A length in epochs asks for the repeats.
    passes = {run: tokens[run] / available[run] for run in tokens if run.run_settings.max_epochs is None}
    run = max(passes, key=passes.__getitem__, default=None)
    if run is not None and passes[run] > 1:
        warnings.warn(
            f"The corpus is too small: it has {available[run]:,} text tokens, and {run.folder.name} trains on "
            f"{tokens[run]:,.0f}, or {passes[run]:.1f} times as many. Give more text, or shorten the runs.",
            stacklevel=1,
        )
