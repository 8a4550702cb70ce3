"""An experiment's runs, and the work that each still needs: training, scoring, or neither."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info

from datamodules.errors import MetalmError
from datamodules.upgrading import stored_identity
from metalm.studies import branching
from metalm.studies.arms import Arms
from metalm.studies.matching import match_data
from metalm.studies.overlap import find_overlap
from metalm.studies.run_folder import BEGUN, FINISHED, RunFolder, earlier_runs
from metalm.studies.runs import Run, with_trainer_settings
from metalm.studies.scoring import Scoring
from metalm.studies.training import train


class Study:
    """Making one reads the data, and refuses whatever cannot be run. It trains nothing."""

    def __init__(self, arms: Arms) -> None:
        self.arms = arms
        self.data = match_data(arms, earlier_runs(arms.root))
        self.overlap = find_overlap(self.data)
        self.scoring = Scoring(arms, self.data, self.overlap["validation"].left_out.tolist())
        self.runs: dict[tuple[str, int], Run] = {}
        unlogged = {arm: with_trainer_settings(config, {"logger": False}) for arm, config in arms.configs.items()}
        trainers = {arm: config.build("trainer") for arm, config in unlogged.items()}
        # Seed by seed, so that a stopped experiment has every arm of its first seeds.
        for seed in arms.seeds:
            for arm, config in arms.configs.items():
                data = self.data.training[arm].replace(seed=seed)
                data.trainer = trainers[arm]
                self.runs[arm, seed] = Run(arm, seed, RunFolder(arms.root, arm, seed), config, data)

    def check(self) -> None:
        """Check that every run's settings match those stored in its folder, before any of them trains."""
        for run in self.runs.values():
            record = run.folder.record()
            if record and (changes := stored_identity(record).diff(run.identity)):
                raise MetalmError(
                    f"{run.folder.url} is from a run with another {changes[0].name.removeprefix('the ')}. "
                    "Undo the change, or give the experiment a new name."
                )
            if record is None and run.config.config.branch_from:
                branching.users_first_step(run, run.config.config.branch_from, self.data.scored_shares)

    def is_complete(self, run: Run) -> bool:
        return run.folder.has(FINISHED) and not self.scoring.has_work(run)

    def complete(self, run: Run) -> None:
        if self.is_complete(run):
            return
        with run.folder.claimed(), _threads(self.arms.settings.threads):
            if not run.folder.has(FINISHED):
                self._train(run)
            self.scoring.complete(run)

    def parent(self, run: Run) -> Run | None:
        """The run to branch from: among the arms listed before this one, that which shares the most first steps."""
        earlier_arms = self.arms.names[: self.arms.names.index(run.arm)]
        earlier = {other: steps for other, steps in self._relatives(run).items() if other.arm in earlier_arms}
        return max(earlier, key=lambda other: earlier[other], default=None)

    def _relatives(self, run: Run) -> dict[Run, int]:
        """The runs whose first steps are the same as this one's, each with the number of those steps."""
        others = [self.runs[arm, run.seed] for arm in self.arms.names if arm != run.arm]
        shared = {other: branching.shared_steps(run, other) for other in others}
        return {other: steps for other, steps in shared.items() if steps > 0}

    def _train(self, run: Run) -> None:
        rank_zero_info(f"Arm {run.arm}, seed {run.seed}")
        record = {
            "identity": dict(run.identity),
            "order": run.data.spec.order,
            "kept": {name: getattr(run.data.spec, name) for name in run.data.spec.kept_on_resume},
            "held_out": run.data.validation_fraction if run.data.spec.holds_out else 0.0,
            "curve_scoring": self.scoring.curve_key(run.arm),
        }
        relatives = self._relatives(run)
        saved = _saved_forks(run, relatives)
        if not run.folder.checkpoints.steps():
            self._begin(run, record, saved)
        wanted = {steps for other, steps in relatives.items() if not other.folder.has(FINISHED)}
        forks = {step: run.folder.fork(step) for step in wanted if step not in saved}
        train(run, self.arms.root, self.scoring.curve_data(run.arm), record, forks)

    def _begin(self, run: Run, record: dict[str, Any], saved: dict[int, Run]) -> None:
        """Give the run its first checkpoint, if it has one to start from."""
        branch_from = run.config.config.branch_from
        if saved:
            step = max(saved)
            source = saved[step]
            rank_zero_info(f"It carries on from step {step} of {source.arm}.")
            branched = None if source is run else {"from": source.arm, "step": step}
            keeps_curve = (source.folder.record() or {}).get("curve_scoring") == record["curve_scoring"]
            run.folder.write(BEGUN, record | {"branched": branched})
            branching.adopt_fork(run, source.folder.fork(step), keeps_curve)
        elif branch_from:
            step = branching.users_first_step(run, branch_from, self.data.scored_shares)
            run.folder.write(BEGUN, record | {"branched": {"from": branch_from, "step": step}})
            branching.adopt_users_checkpoint(run, branch_from)
        else:
            run.folder.write(BEGUN, record)


def _saved_forks(run: Run, relatives: dict[Run, int]) -> dict[int, Run]:
    """The steps of this run that are already saved, each with the run that holds it."""
    holders = relatives | {run: run.steps}
    saved = {}
    for holder, shared_steps in holders.items():
        for step in holder.folder.forks():
            if step <= shared_steps:
                saved[step] = holder
    return saved


@contextlib.contextmanager
def _threads(count: int | None) -> Iterator[None]:
    usual = torch.get_num_threads()
    torch.set_num_threads(count or usual)
    try:
        yield
    finally:
        torch.set_num_threads(usual)
