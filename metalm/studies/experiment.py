"""What helps training? Train every arm with every seed, carrying on from whatever is already done."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from datamodules.errors import MetalmError
from metalm.accelerators.launchers import launched_nodes
from metalm.studies.arms import Arms, as_arguments, flat_settings
from metalm.studies.collecting import collect
from metalm.studies.findings import Findings
from metalm.studies.parallel import DaskPool, Job, LocalPool, local_environments, run_jobs
from metalm.studies.run_folder import FINISHED
from metalm.studies.runs import Run
from metalm.studies.study import Study


def experiment(config: str | Path, overrides: Mapping[str, Any] | None = None) -> Findings:
    """Run an experiment's YAML, or a recipe by name, and save its report in its folder.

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
    return run_experiment(["--config", str(config), *as_arguments(flat_settings("overrides", overrides))])


def run_experiment(arguments: Sequence[str]) -> Findings:
    arms = Arms(arguments)
    study = Study(arms)
    study.check()
    # Before any training, so that a wrong field costs nothing.
    frames = study.data.document_frames(arms.settings.by, arms.settings.id_field)
    if arms.settings.scheduler or arms.settings.workers > 1:
        _complete_in_parallel(study, [run for run in study.runs.values() if not study.is_complete(run)])
    else:
        for run in study.runs.values():
            study.complete(run)
    result = Findings(collect(study, frames), arms.settings.effect)
    result.save(arms.root)
    rank_zero_info(f"The report is {arms.root}/report.html")
    return result


def _complete_in_parallel(study: Study, runs: list[Run]) -> None:
    if not runs:
        return
    if launched_nodes():
        raise MetalmError("Under torchrun or srun, all ranks train each run together. Remove workers and scheduler.")
    arms = study.arms
    jobs = [
        Job(arms.arguments, run.arm, run.seed, run.identity.digest, os.getcwd(), f"{run.folder.url}/output.log")
        for run in runs
    ]
    parents = {run: study.parent(run) for run in runs if not run.folder.has(FINISHED)}
    after = {(run.arm, run.seed): (parent.arm, parent.seed) for run, parent in parents.items() if parent}
    rank_zero_info(f"{len(jobs)} runs to go. Each writes to output.log in its folder, under {arms.root}.")
    with contextlib.closing(_pool(arms, runs)) as pool:
        run_jobs(jobs, after, pool)


def _pool(arms: Arms, runs: list[Run]) -> DaskPool | LocalPool:
    if arms.settings.scheduler:
        return DaskPool(arms.settings.scheduler)
    trainer = max((run.data.trainer for run in runs), key=lambda trainer: trainer.num_devices)
    device_type = trainer.strategy.root_device.type
    devices = trainer.accelerator.auto_device_count()
    return LocalPool(local_environments(arms.settings.workers, device_type, trainer.num_devices, devices))
