"""An experiment's workers, with jobs that only leave a note of who ran them."""

import json
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only

from datamodules.files import locked
from metalm import MetalmError
from metalm.experiments import workers
from metalm.experiments.workers import Job, Share, Workers, share_of_this_process
from tests.faults import slurm

GIB = 2**30
ON_CPU = [{"trainer": {"accelerator": "cpu"}, "data": {}}]


def note(name, plan):
    with locked(name, f"{name} is in use."):
        if name == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        print(f"Working on {name}")
        if name == "fails":
            raise MetalmError("The tide is out.")
        launcher = [variable for variable in os.environ if variable.startswith("SLURM_")]
        with open("notes", "a") as file:
            print(json.dumps({"name": name, "pid": os.getpid(), "plan": plan, "slurm": launcher}), file=file)


def job(name, **options):
    return Job(name, partial(note, name), f"logs/{name}.log", **options)


def notes(field):
    return [json.loads(line)[field] for line in Path("notes").read_text().splitlines()]


def new_plan():
    return os.urandom(4).hex()


def test_a_branch_waits_for_its_parent_and_a_finished_run_is_left_alone():
    jobs = [job("branch", after="parent"), job("done", is_done=True), job("parent"), job("late", after="done")]
    with Workers("here", new_plan, ON_CPU) as pool:
        pool.complete(jobs)
    assert notes("name") == ["parent", "branch", "late"]
    assert set(notes("plan")) == {"here"}


def test_with_workers_a_branch_goes_before_the_runs_of_later_seeds(monkeypatch):
    begun, others_ended = [], threading.Event()

    def work(job, setup):
        if job.name == "long":
            others_ended.wait(20)
        else:
            begun.append(job.name)
        if len(begun) == 3:
            others_ended.set()

    monkeypatch.setattr(workers, "_hand_to_a_worker", work)
    with Workers("here", new_plan, ON_CPU, count=2) as pool:
        pool.complete([job("long"), job("parent"), job("branch", after="parent"), job("next seed")])
    assert begun == ["parent", "branch", "next seed"]


def test_progress_counts_the_later_runs_too_and_weighs_each_by_its_cost(monkeypatch):
    lines, clock = [], [time.monotonic()]

    def timed(name, minutes, **options):
        return Job(name, lambda plan: clock.append(clock[-1] + 60 * minutes), "log", cost=minutes, **options)

    monkeypatch.setattr(workers.log, "info", lambda text, *values: lines.append(text % values))
    runs = [timed("small", 1000), timed("large", 4000)]
    with Workers("here", new_plan, ON_CPU) as pool:
        monkeypatch.setattr(workers, "time", SimpleNamespace(monotonic=lambda: clock[-1]))
        pool.complete([timed("old", 1000, is_done=True), timed("trial", 1000)], needed_by_all=True, later=runs)
        pool.complete(runs)
    assert lines == [
        "trial is done: run 2 of 4, about 5000 min left.",
        "small is done: run 3 of 4, about 4000 min left.",
        "large is done: run 4 of 4.",
    ]


@pytest.mark.parametrize("parts", [1, 2, 3, 9])
def test_parts_cover_every_run_once_and_keep_branches_with_their_parents(parts):
    jobs = [job("a"), job("b"), job("a1", after="a"), job("c"), job("a2", after="a1"), job("d")]
    shares = [[each.name for each in Share(index, parts).of(jobs)] for index in range(parts)]
    assert sorted(name for share in shares for name in share) == ["a", "a1", "a2", "b", "c", "d"]
    assert {"a", "a1", "a2"} <= set(shares[0])


def test_a_part_waits_for_runs_that_all_need_and_another_part_has_begun(monkeypatch):
    taken, asked = threading.Event(), threading.Event()

    def other_part():
        with locked("theirs"):
            taken.set()
            asked.wait()

    monkeypatch.setattr(workers, "_RETRY_SECONDS", 0.01)
    threading.Thread(target=other_part, daemon=True).start()
    taken.wait()
    jobs = [job("ours"), job("theirs"), job("next"), Job("last", lambda plan: asked.set(), "log")]
    with Workers("here", new_plan, ON_CPU, share=Share(0, 2)) as pool:
        pool.complete(jobs, needed_by_all=True)
    assert notes("name") == ["ours", "next", "theirs"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"workers": 2}, (1, 2)),
        ({"devices": 1}, (1, 2)),
        ({"devices": 1, "part": "2/3"}, (5, 6)),
        ({"devices": 2}, (0, 1)),
        ({}, (0, 1)),
    ],
)
def test_the_tasks_of_srun_divide_the_runs_unless_they_are_ranks(monkeypatch, settings, expected):
    for name, value in slurm.variables(1, 2).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    with share_of_this_process(**{"workers": None, "scheduler": None, "part": None} | settings) as share:
        assert (share.index, share.count) == expected
        assert share.is_a_rank == ("SLURM_PROCID" in os.environ) == (rank_zero_only.rank == 1) == (expected == (0, 1))
    assert os.environ["SLURM_PROCID"] == "1"


@pytest.fixture
def placed(monkeypatch):
    """Give the GPUs that each worker is started with, on a machine with two of 80 GB."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")))
    monkeypatch.setattr(workers, "device_memory", lambda *_: 80 * GIB)
    monkeypatch.setattr(workers, "host_memory", lambda: 1000 * GIB)

    def place(expected, count=None, cores=64, devices=1, share=None, width=64):
        everyone, seen = threading.Barrier(expected, timeout=20), []

        class Worker:
            def __init__(self, setup, environment):
                seen.append(environment["CUDA_VISIBLE_DEVICES"])

            def complete(self, *_):
                everyone.wait()

            def stop(self):
                pass

        monkeypatch.setattr(workers, "_Worker", Worker)
        monkeypatch.setattr(workers.loky, "cpu_count", lambda: cores)
        shape = {"model_type": "gpt2", "n_embd": width, "n_layer": 1, "n_head": 1, "vocab_size": 64}
        model = {"class_path": "metalm.CausalLM", "init_args": {"config": shape}}
        data = {"init_args": {"batch_size": 1, "seq_len": 8}}
        config = {"trainer": {"accelerator": "gpu", "devices": devices}, "model": model, "data": data}
        with Workers(None, new_plan, [config], count, share=share) as pool:
            pool.complete([job(str(number)) for number in range(2 * expected)])
        return sorted(seen)

    return place


def test_workers_share_the_gpus_as_far_as_memory_and_cores_go(placed):
    assert placed(3, count=3) == ["4", "4", "5"]
    assert placed(6, cores=6) == ["4"] * 3 + ["5"] * 3
    # 0.8B weights with gradients and AdamW's moments take 13 GB, so with graphs two such runs fit in 80.
    assert placed(4, width=8192) == ["4", "4", "5", "5"]


def test_a_task_of_srun_takes_other_gpus_than_its_neighbour(placed, monkeypatch):
    for name, value in slurm.variables(1, 2).items():
        monkeypatch.setenv(name, value)
    with share_of_this_process(1, None, None, devices=1) as share:
        assert placed(1, count=1, share=share) == ["5"]


def test_runs_with_several_ranks_get_devices_of_their_own(placed, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert placed(2, count=2, devices=2) == ["4,5", "6,7"]
    with pytest.raises(MetalmError, match="more than the 4 here"):
        placed(2, count=2, devices=4)


@pytest.mark.slow
def test_a_worker_takes_run_after_run_and_a_failure_or_a_death_loses_no_other(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "3")
    with Workers("here", new_plan, ON_CPU, count=2) as pool:
        pool.complete([job(name) for name in "abc"])
        pool.complete([job(name) for name in "de"])
        assert len(set(notes("pid"))) == len(set(notes("plan"))) == 2 and "here" not in notes("plan")
        with pytest.raises(MetalmError, match=r"(?s)logs/fails.log.*The tide is out.*runs failed: fails, dies"):
            pool.complete([job("fails"), job("dies", after="fails"), job("f"), job("g")])
    assert sorted(notes("name")) == list("abcdefg")
    assert not any(notes("slurm"))
    assert Path("logs/c.log").read_text().endswith("Working on c\n")
