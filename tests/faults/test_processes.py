"""Faults in real processes. After each, the same job must end with the unbroken run's weights."""

import multiprocessing
import os
import resource
import signal
import time
from functools import partial
from pathlib import Path

import lightning as L
import psutil
import pytest
import torch

from datamodules.store import cache, jobs
from metalm import Checkpoints, endings
from metalm.cli.main import main
from tests import tiny
from tests.distributed.processes import needs_fsdp
from tests.faults import kills, runs
from tests.faults.processes import Child, run, run_ranks
from tests.faults.runs import STEPS, At, assert_same_weights, documents, fit, load, saved


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return kills.survey("plain", folder), load(STEPS)["state_dict"], folder


def assert_rerun_ends_as_unbroken(unbroken):
    ending = run(partial(fit, seed=1))
    assert ending.code == 0, ending.output
    assert_same_weights(load(STEPS)["state_dict"], unbroken[1])


@pytest.mark.parametrize(("phase", "seed"), [("tokenising", 0), ("training", 0), ("saving", 0), ("saving", 7)])
def test_a_killed_run_ends_with_the_unbroken_weights(unbroken, tmp_path, phase, seed):
    calls, _, folder = unbroken
    kills.kill_and_rerun("plain", tmp_path, calls, phase, seed)
    kills.assert_same_outcome(tmp_path, folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "phase"), [("stages", "saving"), ("shards", "committing"), ("experiment", "branching")]
)
def test_other_killed_jobs_end_with_the_unbroken_result(job, phase):
    kills.kill_and_rerun(job, "killed", kills.survey(job, "unbroken"), phase, seed=0)
    kills.assert_same_outcome("killed", "unbroken")


def signal_the_group(number, trainer):
    """From outside, as a terminal or a scheduler does, so that it reaches the workers too."""
    group = os.getpid()
    if not (helper := os.fork()):
        os.setsid()
        os.killpg(group, number)
        os._exit(0)
    os.waitpid(helper, 0)
    time.sleep(0.2)  # A worker that were to die of it would do so now.


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_among_accumulated_batches_saves_that_step_and_exits(unbroken, number):
    ending = run(partial(fit, At(3, partial(signal_the_group, number)), data=partial(documents, num_workers=2)))
    assert ending.code == 143 if number == signal.SIGTERM else ending.output.endswith("KeyboardInterrupt\n")
    assert "Stopped at step 3, and saved runs/run/checkpoints/step-00000003.ckpt" in ending.output
    assert saved() == ["step-00000003.ckpt"]
    assert_rerun_ends_as_unbroken(unbroken)


class CtrlC(L.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step == 1:
            runs.interrupt(trainer)


def test_the_same_command_stops_at_ctrl_c_then_carries_on_then_has_nothing_to_do(gpt2, tmp_path):
    command = [
        "fit",
        f"--model.name_or_path={gpt2}",
        f"--data.train={tiny.write_jsonl(tmp_path / 'a.jsonl', tiny.records())}",
    ]
    command += ["--data.seq_len=64", "--trainer.accelerator=cpu", "--trainer.max_steps=4", "--trainer.run_name=run"]
    first, second, third = (run(partial(main, [*command, f"--trainer.callbacks+={__name__}.CtrlC"])) for _ in range(3))
    assert (first.code, second.code, third.code) == (130, 0, 0), first.output + second.output + third.output
    assert "Traceback" not in first.output
    assert "step-00000002.ckpt" in second.output and "step-00000004.ckpt" in saved()
    assert "has already finished" in third.output
    assert "Warning" not in first.output + second.output + third.output


def limit_files(size, trainer=None):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_full_disk_is_named_and_leaves_the_previous_checkpoint(unbroken):
    ending = run(partial(fit, At(3, partial(limit_files, 100_000)), Checkpoints(every_n_steps=2, keep_last=1)))
    assert ending.code == 2
    assert "Cannot write the checkpoint runs/run/checkpoints/step-00000004.ckpt: File too large" in ending.output
    assert saved() == ["step-00000002.ckpt"]
    assert_rerun_ends_as_unbroken(unbroken)


def test_a_full_disk_that_the_logger_meets_first_is_named_too():
    def events_size():
        return max(path.stat().st_size for path in Path("runs/unlimited").glob("events.*"))

    assert run(partial(fit, run_name="unlimited")).code == 0
    ending = run(partial(fit, At(1, partial(limit_files, events_size() - 2000))))
    assert ending.code == 2, ending.output
    assert "metalm: Cannot write" in ending.output


def tokenise(limit=None):
    data = documents(train=tiny.records(300), cache_dir="cache")
    if limit:
        limit_files(limit)
    data.setup()


def test_a_full_disk_while_tokenising_is_named_and_leaves_no_store():
    ending = run(partial(tokenise, 4000))
    assert ending.code == 2
    assert "Cannot build a store" in ending.output
    assert [path for path in Path("cache").glob("*-*/*") if "-text" in str(path) or ".partial" in str(path)] == []


def build_slowly():
    """The first to hold the lock keeps it until the other has looked for the store and not found it."""
    build, lock = jobs.building, cache.locked

    def noted_lock(path):
        if path.parent.name == "locks":
            Path(f"waiting-{os.getpid()}").touch()
        return lock(path)

    def slow_build(folder, *arguments, **options):
        while len(list(Path().glob("waiting-*"))) < 2:
            time.sleep(0.02)
        print(f"Building {folder.name}")
        return build(folder, *arguments, **options)

    jobs.building, cache.locked = slow_build, noted_lock
    fit(data=partial(documents, cache_dir="cache"), run_name=str(os.getpid()))


def test_two_runs_build_one_cache_at_once(unbroken):
    children = [Child(build_slowly), Child(build_slowly)]
    endings = [child.wait() for child in children]
    assert [ending.code for ending in endings] == [0, 0]
    built = [
        line.split()[1] for ending in endings for line in ending.output.splitlines() if line.startswith("Building")
    ]
    assert sorted(built) == sorted(path.parent.name for path in Path("cache").glob("*/manifest.json"))
    for child in children:
        assert_same_weights(load(STEPS, f"runs/{child.pid}")["state_dict"], unbroken[1])


def kill_a_worker(trainer):
    psutil.Process().children()[0].kill()


def test_a_dead_data_worker_ends_the_run():
    data = partial(documents, train=tiny.records(100), num_workers=1)
    ending = run(partial(fit, At(2, kill_a_worker), data=data))
    assert ending.code == 2, ending.output
    assert "A data worker died" in ending.output


def die(trainer):
    os.kill(os.getpid(), signal.SIGKILL)


TWO_RANKS = {"devices": 2, "accumulate_grad_batches": 1, "max_steps": 7}


def test_a_dead_rank_ends_the_other():
    first, second = run_ranks(partial(fit, At(2, die), **TWO_RANKS), partial(fit, **TWO_RANKS))
    assert (first.code, second.code) == (-signal.SIGKILL, 2), second.output
    assert "Another rank has died" in second.output


def stuck_rank():
    """As if in a collective that cannot tell that its peer is gone."""
    os.environ["LOCAL_RANK"], endings._STARTED_BY = "1", str(os.getppid())
    with endings.ending_with_the_first_rank(None):
        Path("waiting").touch()
        time.sleep(600)


def start_a_rank_and_die():
    multiprocessing.Process(target=stuck_rank).start()
    while not Path("waiting").exists():
        time.sleep(0.02)
    die(None)


def test_a_rank_that_is_stuck_ends_when_the_rank_that_started_it_dies():
    child, deadline = Child(start_a_rank_and_die), time.monotonic() + 120
    while not any("has died" in log.read_text() for log in Path().glob("*.log")) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert "the first rank has died" in child.wait().output


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=needs_fsdp)])
def test_a_signal_to_one_rank_saves_all_and_two_ranks_resume_exactly(strategy):
    def ranks(*second_callbacks, seed=0, **settings):
        job = partial(fit, **TWO_RANKS, strategy=strategy, **settings)
        # Each rank has its own dropout, and the first one's weights.
        return run_ranks(
            partial(job, At(1, reseed), seed=seed), partial(job, At(1, reseed), *second_callbacks, seed=seed)
        )

    endings = ranks(run_name="unbroken") + ranks(At(3, runs.terminate)) + ranks(seed=1)
    assert [ending.code for ending in endings] == [0, 0, 143, 0, 0, 0], [ending.output for ending in endings]
    assert "Stopped at step 3" in endings[2].output
    assert not any("Warning" in ending.output for ending in endings), endings
    weights = load(7)["state_dict"]
    assert_same_weights(weights, load(7, "runs/unbroken")["state_dict"])
    assert weights["model.lm_head.weight"].data_ptr() == weights["model.transformer.wte.weight"].data_ptr()


def reseed(trainer):
    torch.manual_seed(trainer.global_rank)


class Rows(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        with open(f"rows-{trainer.world_size}-{trainer.global_step}-{index:02}-{trainer.global_rank}", "w") as file:
            print(*batch.input_ids.tolist(), sep="\n", file=file)


def test_another_number_of_devices_sees_the_same_rows_in_the_same_order():
    def rows(ranks, step):
        return "".join(path.read_text() for path in sorted(Path().glob(f"rows-{ranks}-{step}-*")))

    assert run(partial(fit, Rows(), Checkpoints(every_n_steps=2, keep_last=9), max_steps=7, run_name="one")).code == 0
    job = partial(fit, Rows(), **TWO_RANKS, ckpt_path="runs/one/checkpoints/step-00000002.ckpt")
    assert [ending.code for ending in run_ranks(job, job)] == [0, 0]
    assert rows(2, 1) == ""
    for step in range(2, 7):
        assert rows(2, step) == rows(1, step) != ""
