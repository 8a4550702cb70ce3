"""Jobs under SLURM: a signal saves and requeues them, and the requeued job ends as an unbroken one does."""

import json
import os
import signal
from pathlib import Path

import pytest
from lightning.pytorch.plugins.environments import SLURMEnvironment

import metalm
from callbacks.checkpointing import folder
from lightning_modules.saving.checkpoint import read_checkpoint
from metalm.cli.main import main
from tests import tiny
from tests.distributed.processes import needs_fsdp
from tests.faults import runs, slurm

STEPS = 4


@pytest.fixture
def job(monkeypatch):
    slurm.install(monkeypatch)
    for name, value in slurm.variables().items():
        monkeypatch.setenv(name, value)


def stop(number, *callbacks, **settings):
    with pytest.raises(SystemExit, match="143"):
        runs.fit(runs.At(2, lambda _: signal.raise_signal(number)), *callbacks, max_steps=STEPS, **settings)


def test_a_requeued_run_ends_with_the_unbroken_weights(job):
    unbroken = runs.fit(run_name="unbroken", max_steps=STEPS)
    for number in (signal.SIGUSR1, signal.SIGTERM):
        stop(number, run_name=number.name)
        assert "step-00000002.ckpt" in runs.saved(f"runs/{number.name}")
        runs.assert_same_weights(runs.fit(run_name=number.name, max_steps=STEPS, seed=1), unbroken)
    assert slurm.requests() == ["requeue 7"] * 2
    assert not list(Path().rglob("hpc_ckpt*"))
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


@pytest.mark.parametrize(
    ("state", "requests"),
    [("COMPLETING None", []), ("CANCELLED None", []), ("COMPLETING TimeLimit", ["requeue 5_3"])],
)
def test_a_cancelled_job_saves_and_stays_cancelled_but_one_out_of_time_is_requeued(job, monkeypatch, state, requests):
    slurm.install(monkeypatch, state)
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "5")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    stop(signal.SIGTERM)
    assert "step-00000002.ckpt" in runs.saved()
    assert slurm.requests() == requests


def test_a_run_that_would_start_again_or_that_forbids_it_is_not_requeued(job, capsys):
    stop(signal.SIGUSR1, run_name=None)
    assert "is not requeued" in capsys.readouterr().err
    stop(signal.SIGUSR1, plugins=[SLURMEnvironment(auto_requeue=False)])
    assert slurm.requests() == []


def test_another_requeue_signal_saves_as_ours_does_and_a_refusal_is_passed_on(job, monkeypatch, capsys):
    slurm.install(monkeypatch, scontrol="echo Requested operation is presently disabled >&2; exit 1")
    stop(signal.SIGUSR2, plugins=[SLURMEnvironment(requeue_signal=signal.SIGUSR2)])
    assert "Job 7 could not be requeued: Requested operation is presently disabled" in capsys.readouterr().err
    assert "step-00000002.ckpt" in runs.saved() and not list(Path().rglob("hpc_ckpt*"))


def test_a_file_that_lightning_left_at_a_requeue_is_never_loaded(gpt2, request):
    documents = tiny.records(3)
    expected = metalm.score(gpt2, documents, seq_len=64)["nll"].tolist()
    Path("runs").mkdir()
    Path("runs/hpc_ckpt_1.ckpt").write_text("Loading this would fail.")
    request.getfixturevalue("job")
    assert metalm.score(gpt2, documents, seq_len=64)["nll"].tolist() == expected
    runs.fit(run_name=None, max_steps=STEPS)


class SignalAtSecondStep(runs.At):
    """As srun does, it signals every process of the task, so the data workers too."""

    def __init__(self, name: str):
        super().__init__(2, lambda _: os.killpg(0, signal.Signals[name]))


def noting_checks(arguments):
    check = folder.archive_damage
    folder.archive_damage = lambda *given, **named: print("Checking a checkpoint", flush=True) or check(*given, **named)
    main(arguments)


@pytest.mark.slow
@needs_fsdp
@pytest.mark.parametrize(("name", "sharded"), [("SIGUSR1", False), ("SIGTERM", True)])
def test_the_manuals_job_on_two_sharded_ranks_is_requeued_once_and_ends_unbroken(gpt2, monkeypatch, name, sharded):
    slurm.install(monkeypatch)
    source = tiny.write_jsonl(Path("train.jsonl"), tiny.records(14))

    def submit(root, *callbacks):
        saving = {"class_path": "metalm.Checkpoints", "init_args": {"sharded": sharded}}
        trainer = {"accelerator": "cpu", "strategy": "fsdp", "max_steps": STEPS, "callbacks": [saving, *callbacks]}
        config = {
            "model": {"init_args": {"name_or_path": gpt2, "config": runs.DROPOUT}},
            "data": {"init_args": {"train": source, "seq_len": 32, "batch_size": 1, "num_workers": 1}},
            "trainer": trainer | {"default_root_dir": root},
        }
        Path("run.yaml").write_text(json.dumps(config))
        return [child.wait() for child in slurm.sbatch("run", noting_checks)]

    first, second = submit("runs", {"class_path": f"{__name__}.SignalAtSecondStep", "init_args": {"name": name}})
    assert (first.code, second.code) == (143, 0), first.output + second.output
    assert slurm.requests() == ["requeue 7"] and runs.saved("runs/job-7") == ["step-00000002.ckpt"]
    requeued = submit("runs")
    assert [ending.output.count("Checking a checkpoint") for ending in requeued] == [1, 0]
    assert [ending.code for ending in (*requeued, *submit("unbroken"))] == [0] * 4
    last = [read_checkpoint(f"{root}/job-7/checkpoints/step-{STEPS:08d}.ckpt") for root in ("runs", "unbroken")]
    runs.assert_same_weights(*(dict(checkpoint["state_dict"]) for checkpoint in last))
    assert not list(Path().rglob("hpc_ckpt*"))
