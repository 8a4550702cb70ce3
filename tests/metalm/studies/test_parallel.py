import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from metalm import MetalmError, experiment
from metalm.studies.parallel import Job, launch, local_environments, run_jobs
from tests.metalm.studies.corpora import documents_file

pytestmark = pytest.mark.usefixtures("unsaved_reports")
ARMS = {"url": "real", "cooled": {"data.metadata.cooldown": 0.25}}


def job(arm, seed=0):
    return Job([], arm, seed, "", ".", "output.log")


def test_a_branch_waits_for_its_parent_and_the_other_runs_do_not():
    submitted = []

    class Pool(ThreadPoolExecutor):
        def submit(self, job):
            submitted.append(job.arm)
            return super().submit(lambda: None)

    with Pool(1) as pool:
        run_jobs([job("parent"), job("branch"), job("other")], {("branch", 0): ("parent", 0)}, pool)
    assert submitted == ["parent", "other", "branch"]


def test_workers_get_devices_of_their_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    environments = local_environments(2, "cuda", devices_per_run=2, devices=4)
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in environments] == ["4,5", "6,7"]
    with pytest.raises(MetalmError, match="more than the 4 here"):
        local_environments(2, "cuda", devices_per_run=4, devices=4)


def test_a_failed_run_is_named_with_the_end_of_its_output(tmp_path, monkeypatch):
    failing = tmp_path / "python"
    failing.write_text("#!/bin/sh\necho out of memory\nexit 3\n")
    failing.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(failing))
    with pytest.raises(MetalmError, match=r"(?s)Arm real, seed 2 ended with status 3.*out of memory"):
        launch(Job([], "real", 2, "", ".", str(tmp_path / "run/output.log")))


@pytest.fixture
def scheduler():
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    options = {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **local | options) as cluster:
        yield cluster.scheduler_address


@pytest.mark.slow
@pytest.mark.parametrize("where", ["workers", "scheduler"])
def test_parallel_runs_give_the_results_of_serial_ones(tmp_path, gpt2, request, monkeypatch, where):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    path = documents_file(tmp_path, gpt2, arms=ARMS, threads=1)
    serial = experiment(path, {"name": "serial"})
    parallel = experiment(path, {where: 2 if where == "workers" else request.getfixturevalue("scheduler")})
    assert parallel.data == serial.data
    assert json.loads(Path("runs/experiment/cooled/seed-0/result.json").read_text())["branched"]["step"] == 6
    assert "Scoring arm cooled" in Path("runs/experiment/cooled/seed-0/output.log").read_text()
