"""Signals, kills and second starts, in real processes."""

import json
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import fsspec
import lightning as L
import pytest

import metalm
from datamodules import files as locks
from metalm.annotate.documents import Annotator
from metalm.cli.main import main
from metalm.runs.folder import claiming
from tests import tiny
from tests.faults import runs
from tests.faults.processes import Child, run, run_ranks
from tests.metalm.experiments import corpora

pytestmark = pytest.mark.slow


def wait_for(name):
    deadline = time.monotonic() + 200
    while not Path(name).exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def pause(trainer=None):
    Path("paused").touch()
    wait_for("go")


def signalled(number, owner, method, arguments):
    """Run a command that gets a signal when it calls this method."""
    usual = getattr(owner, method)

    def after_a_signal(*given, **named):
        signal.raise_signal(number)
        return usual(*given, **named)

    setattr(owner, method, after_a_signal)
    main(arguments)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_annotate_leaves_nothing_after_a_rerun(tmp_path, number, status):
    command = ["annotate", tiny.write_jsonl(tmp_path / "in.jsonl", tiny.records(3)), "out/a.jsonl"]
    ending = run(partial(signalled, number, Annotator, "document", command))
    assert (ending.code, ending.output) == (status, "")
    assert bool(os.listdir("out")) == (number == signal.SIGKILL)
    main(command)
    assert os.listdir("out") == ["a.jsonl"]


@pytest.mark.parametrize("command", ["prepare", "fit"])
def test_sigterm_while_tokenising_exits_with_its_status_and_no_partial_store(gpt2, tmp_path, command):
    from datamodules.store.arrays import StoreWriter

    source = tiny.write_jsonl(tmp_path / "in.jsonl", tiny.records())
    arguments = [command, f"--model.name_or_path={gpt2}", f"--data.train={source}", "--data.cache_dir=cache"]
    arguments += ["--data.seq_len=64", "--trainer.accelerator=cpu", "--trainer.run_name=run"]
    ending = run(partial(signalled, signal.SIGTERM, StoreWriter, "finish", arguments))
    assert ending.code == 143 and "Traceback" not in ending.output, ending.output
    assert [*Path().rglob("*.partial"), *Path().rglob(".run.lock")] == []


def test_sigterm_stops_a_prediction_after_its_batch(gpt2):
    class Stop(L.Callback):
        batches = 0

        def on_predict_batch_start(self, *_):
            self.batches += 1
            signal.raise_signal(signal.SIGTERM)

    stop = Stop()
    items = [{"query": record["text"], "answer": "ferry"} for record in tiny.records(20, max_words=20)]
    trainer = runs.trainer(stop, run_name=None, logger=False)
    with pytest.raises(SystemExit, match="143"):
        metalm.evaluate(gpt2, {"quiz": items}, seq_len=64, batch_tokens=64, trainer=trainer)
    assert stop.batches == 1


def hold(folder):
    with claiming(folder):
        pause()


def test_a_second_run_under_a_name_is_refused_and_changes_nothing():
    first = Child(partial(runs.fit, runs.At(2, pause), max_steps=3))
    try:
        wait_for("paused")
        names = set(Path("runs").rglob("*"))
        with pytest.raises(metalm.MetalmError, match="The run runs/run is in use"):
            runs.fit()
        assert set(Path("runs").rglob("*")) == names
    finally:
        Path("go").touch()
        assert first.wait().code == 0
    runs.fit(max_steps=4)
    runs.fit(max_steps=5)
    assert "step-00000005.ckpt" in runs.saved()
    assert not Path("runs/.run.lock").exists()


def test_every_rank_of_a_second_run_is_refused():
    with claiming("runs/run"):
        job = partial(runs.fit, devices=2)
        endings = run_ranks(job, job)
        assert os.listdir("runs") == [".run.lock"]
    for ending in endings:
        assert ending.code == 2 and "is in use" in ending.output, ending.output


def test_an_experiment_keeps_out_of_a_run_that_another_has(gpt2, tmp_path):
    config = corpora.documents_file(tmp_path, gpt2)
    holder = Child(partial(hold, "runs/experiment/absent/seed-0"))
    try:
        wait_for("paused")
        with pytest.raises(metalm.MetalmError, match="seed-0 is in use"):
            metalm.experiment(config)
        assert os.listdir("runs/experiment/absent") == [".seed-0.lock"]
    finally:
        Path("go").touch()
        holder.wait()


def die_and_leave_a_worker():
    with claiming("runs/run"):
        Path("runs/run/.export-abc").mkdir(parents=True)
        if not os.fork():
            wait_for("never")
        Path("paused").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_runs_lock_blocks_nobody_though_its_workers_live_on():
    killed = Child(die_and_leave_a_worker)
    try:
        wait_for("paused")
        while locks._start_time(killed.pid) is not None:
            time.sleep(0.02)
        with claiming("runs/run"):
            assert os.listdir("runs/run") == []
    finally:
        assert killed.wait().code == -signal.SIGKILL


def fit_as_nobody():
    if os.getuid() == 0:  # Permissions do not bind root.
        os.seteuid(65534)
    runs.fit()


def test_a_read_only_root_is_named(tmp_path):
    Path("runs").mkdir(0o555)
    ending = run(fit_as_nobody)
    assert ending.code == 2 and "Permission denied" in ending.output, ending.output
    assert "Traceback" not in ending.output


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.1)
    return f"memory://{tmp_path.name}"


def leave_lock(bucket, **holder):
    fsspec.filesystem("memory").pipe(f"{bucket}/.run.lock", json.dumps(holder).encode())


def test_a_lock_in_a_bucket_lapses_when_its_holder_is_silent_or_dead(bucket):
    here = locks._machine()
    for holder in ({"host": "elsewhere"}, {"host": here, "pid": os.getpid(), "started": 1.0}):
        leave_lock(bucket, **holder)
        with claiming(f"{bucket}/run"):
            assert json.loads(fsspec.filesystem("memory").cat(f"{bucket}/.run.lock"))["host"] == here
        assert not fsspec.filesystem("memory").exists(f"{bucket}/.run.lock")


def test_a_lock_in_a_bucket_holds_while_its_holder_beats(bucket, monkeypatch):
    hosts = {threading.main_thread(): "first"}
    monkeypatch.setattr(locks.socket, "gethostname", lambda: hosts.get(threading.current_thread(), "first"))
    with claiming(f"{bucket}/run"), monkeypatch.context() as other_process:
        other_process.setattr(locks, "_held", set())
        other_process.setattr(locks, "_MISSED_BEATS", 1000)
        for host in ("first", "second"):
            hosts[threading.main_thread()] = host
            with pytest.raises(locks.InUse), claiming(f"{bucket}/run"):
                pass
