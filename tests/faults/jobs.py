"""The jobs that are killed, each with the phases that a kill may fall in. A job runs in a folder of its own."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lightning.pytorch.loops import _TrainingEpochLoop

import metalm
from callbacks.checkpointing import writers
from datamodules.store.jobs import ShardJob
from lightning_modules.saving.checkpoint import read_checkpoint
from metalm import Checkpoints
from metalm.experiments import folders, running, training
from metalm.reports.report import Report
from tests import tiny
from tests.faults import runs
from tests.metalm.experiments.corpora import documents_file

TOKENISING = {"tokenising": (ShardJob, "run")}
TRAINING = {"training": (_TrainingEpochLoop, "advance"), "saving": (Checkpoints, "_save")}


class Job(NamedTuple):
    run: Callable  # It takes the number of data workers.
    phases: dict  # For each name, the owner of a function and the function's name.
    ranks: int = 1


def _fit(workers, sharded=False, data=runs.documents, **settings):
    data = partial(data, cache_dir="cache", num_workers=workers)
    runs.fit(Checkpoints(every_n_steps=3, sharded=sharded), data=data, **settings)


def _fit_in_stages(workers):
    mixture = {"logs": {"source": tiny.records(14), "weight": 3}, "notes": {"source": tiny.records(6, 5, 10)}}
    stages = [{"share": 0.5}, {"share": 0.5, "weights": {"notes": 1}, "metadata": {"probability": 0}}]
    metadata = {"keys": ["title"], "probability": 0.7}
    _fit(workers, data=partial(runs.documents, train=None, mixture=mixture, stages=stages, metadata=metadata))


def _fit_in_shards(workers):
    _fit(workers, sharded=True, strategy="fsdp", devices=2, accumulate_grad_batches=1, max_steps=7)


def _branched_experiment(workers):
    """Its inputs are written before any phase begins."""
    if not Path("experiment.yaml").exists():
        model = tiny.save_causal_lm(Path("model"), resid_pdrop=0.1)
        documents_file(Path(), model, arms={"url": "real", "cooled": {"data.metadata.cooldown": 0.25}})
    saving = {"class_path": "metalm.Checkpoints", "init_args": {"every_n_steps": 3}}
    settings = {"trainer.callbacks": [saving], "data.cache_dir": "cache", "data.num_workers": workers}
    metalm.experiment("experiment.yaml", settings)


JOBS = {
    "plain": Job(_fit, TOKENISING | TRAINING),
    "stages": Job(_fit_in_stages, TOKENISING | TRAINING),
    "shards": Job(_fit_in_shards, TRAINING | {"committing": (writers, "_commit")}, ranks=2),
    "experiment": Job(
        _branched_experiment,
        TRAINING
        | {
            "branching": (training, "_begin"),
            "recording": (folders, "write_for_all_ranks"),
            "scoring": (running, "score"),
            "reporting": (Report, "save"),
        },
    ),
}


def outcome(folder):
    """What a finished job leaves: each run's final weights, and the tables of an experiment's report."""
    weights = {}
    for checkpoints in Path(folder).glob("runs/**/checkpoints"):
        last = max(checkpoints.glob("step-*.ckpt"))
        weights[str(last.relative_to(folder))] = dict(read_checkpoint(str(last))["state_dict"])
    tables = {path.name: path.read_text() for path in Path(folder).glob("runs/*/report_tables/*.csv")}
    return weights, tables
