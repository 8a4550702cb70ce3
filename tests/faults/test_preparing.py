"""Preparation in other processes: on local cores and on Dask, with kills. All build the same stores."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from datamodules.store import executors
from metalm.cli.main import main
from tests import tiny
from tests.batches import tagged_records
from tests.datamodules.test_preparation import prepare, stores

pytestmark = pytest.mark.slow
SHARDS = 24


@pytest.fixture
def expected(gpt2):
    Path("corpus").mkdir()
    for number in range(SHARDS):
        records = tagged_records(400, seed=number)
        tiny.write_jsonl(Path(f"corpus/{number:02d}.jsonl"), records)
    prepare(gpt2, "--data.cache_dir=alone")
    return stores("alone")


def finished():
    return {path: path.stat().st_mtime_ns for path in Path("cache").glob("*-text/arrays.bin")}


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextlib.contextmanager
def started(*arguments, **options):
    process = subprocess.Popen([sys.executable, *arguments], start_new_session=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_a_killed_script_leaves_no_workers_and_its_finished_shards_are_kept(expected, gpt2, monkeypatch):
    # It has no `__main__` guard, as a notebook has none.
    Path("script.py").write_text(
        "import loky, metalm\n"
        "from datamodules.store import executors\n"
        "executors.WORKERS_FROM_BYTES = 0\n"
        "loky.cpu_count = lambda: 2\n"
        "metadata = {'keys': ['title', 'html']}\n"
        f"metalm.MetadataDataModule('corpus', tokenizer={gpt2!r}, cache_dir='cache', metadata=metadata).setup()\n"
    )
    with started("script.py") as script:
        wait_for(lambda: len(finished()) >= 4)
        workers = psutil.Process(script.pid).children()
        script.kill()
        wait_for(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in workers))
    kept = finished()
    assert len(workers) >= 2 and len(kept) < SHARDS
    monkeypatch.setattr(executors, "WORKERS_FROM_BYTES", 0)
    prepare(gpt2, "--data.cache_dir=cache")
    assert finished().items() >= kept.items()
    assert stores("cache") == expected


def test_ctrl_c_among_workers_prints_one_line(expected, gpt2):
    Path("script.py").write_text(
        "import loky, signal, sys\n"
        "from datamodules.store import executors\n"
        "from metalm.cli.main import main\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.\n"
        "executors.is_worth_workers = lambda sizes: True\n"
        "loky.cpu_count = lambda: 2\n"
        "main(sys.argv[1:])\n"
    )
    settings = [f"--data.tokenizer={gpt2}", "--data.train=corpus", "--data.cache_dir=cache"]
    with started("script.py", "prepare", *settings, stderr=subprocess.PIPE, text=True) as script:
        wait_for(finished)
        os.killpg(script.pid, signal.SIGINT)
        _, said = script.communicate(timeout=120)
    assert (script.returncode, said) == (130, "Interrupted. The shards that were finished are kept.\n")


def test_dask_builds_the_same_stores_though_a_worker_is_killed(expected, gpt2, monkeypatch):
    from concurrent.futures import ThreadPoolExecutor

    from distributed import Client

    from datamodules.store.jobs import ShardJob

    # With any other host, or a dashboard, Dask looks for a route to a public address.
    local = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        "dask.json",
    ]
    worker = ["-m", "distributed.cli.dask_worker", *local, "--nthreads", "1", "--no-nanny", "--local-directory", "."]
    with (
        started("-m", "distributed.cli.dask_scheduler", *local, "--port", "0"),
        started(*worker) as victim,
        started(*worker),
        ThreadPoolExecutor(1) as killer,
    ):
        with Client(scheduler_file="dask.json", timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            address = client.scheduler.address

        def kill_midway():
            wait_for(lambda: len(finished()) >= 4 and any(Path("cache").glob(f".*-{victim.pid}-*.partial")))
            victim.kill()
            return finished()

        killed = killer.submit(kill_midway)
        monkeypatch.setattr(ShardJob, "_tokenise", None)  # Nothing may be done in this process.
        prepare(gpt2, "--data.cache_dir=cache", f"--scheduler={address}")
    assert len(killed.result()) < SHARDS
    assert finished().items() >= killed.result().items()
    assert stores("cache") == expected


def test_a_scheduler_that_does_not_answer_is_named(gpt2, monkeypatch, capsys):
    monkeypatch.setattr(executors, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as deaf, pytest.raises(SystemExit):
        deaf.bind(("127.0.0.1", 0))
        main(
            ["prepare", f"--data.tokenizer={gpt2}", "--data.train=a", f"--scheduler=127.0.0.1:{deaf.getsockname()[1]}"]
        )
    assert "No Dask scheduler answers at 127.0.0.1:" in capsys.readouterr().err
