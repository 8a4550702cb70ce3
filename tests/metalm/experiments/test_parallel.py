"""However an experiment's runs are spread over processes, its results are those of serial runs."""

import json
import os
import signal
from pathlib import Path

import lightning as L
import pytest

from metalm import experiment
from metalm.cli.main import main
from tests.faults import slurm
from tests.metalm.experiments.corpora import documents_file

pytestmark = pytest.mark.slow
ARMS = {"url": "real", "cooled": {"data.metadata.cooldown": 0.25}}


def results(name="experiment"):
    return {path.name: path.read_text() for path in Path("runs", name, "report_tables").glob("*.csv")}


def serial_results(model, **settings):
    """Write study.yaml, whose second arm branches from its first, and run it in this process."""
    documents_file(Path(), model, arms=ARMS, threads=1, **settings).rename("study.yaml")
    experiment("study.yaml", {"name": "serial"})
    assert results("serial")
    return results("serial")


@pytest.fixture
def scheduler():
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    options = {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **local | options) as cluster:
        yield cluster.scheduler_address


@pytest.mark.parametrize("where", ["workers", "scheduler"])
def test_workers_under_srun_give_the_results_of_serial_runs(gpt2, request, monkeypatch, where):
    serial = serial_results(gpt2)
    for name, value in slurm.variables().items():
        monkeypatch.setenv(name, value)
    experiment("study.yaml", {where: 2 if where == "workers" else request.getfixturevalue("scheduler")})
    assert results() == serial
    assert json.loads(Path("runs/experiment/cooled/seed-0/result.json").read_text())["branched"]["step"] == 6
    assert "Scoring cooled/seed-0" in Path("runs/experiment/cooled/seed-0/output.log").read_text()


class SignalOnce(L.Callback):
    """The job's time is nearly up at the third step of the first scored run of seed 1."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.log_dir.endswith("/seed-1") and trainer.global_step == 3 and not Path("signalled").exists():
            Path("signalled").touch()
            os.killpg(0, signal.SIGUSR1)


def signalled_once(arguments):
    main([*arguments, f"--trainer.callbacks+={__name__}.SignalOnce"])


@pytest.mark.parametrize(
    ("job", "job_id", "settings"),
    [("experiment", "7", {}), ("array", "5_1", {"tune": {"model.learning_rate": [1e-3, 1e-2]}})],
)
def test_the_manuals_jobs_divide_the_runs_and_are_requeued(gpt2, monkeypatch, job, job_id, settings):
    serial = serial_results(gpt2, seeds=[0, 1], **settings)
    slurm.install(monkeypatch)
    endings = [child.wait() for child in slurm.sbatch(job, signalled_once)]
    assert sorted(ending.code for ending in endings) == [0, 143], [ending.output for ending in endings]
    assert slurm.requests() == [f"requeue {job_id}"] and not results()
    assert sorted(ending.output.count("/seed-0 is done") for ending in endings) == [0, 2]
    assert [child.wait().code for child in slurm.sbatch(job, signalled_once)] == [0, 0]
    assert results() == serial
