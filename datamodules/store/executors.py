"""Run jobs in this process, on all local cores or on a Dask cluster, and end workers when their parent dies."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

import loky
from tqdm.auto import tqdm

from datamodules.errors import MetalmError, missing_extra
from datamodules.redaction import without_secrets

# Starting workers takes about as long as preparing this much.
WORKERS_FROM_BYTES = 16 << 20
_CONNECT_SECONDS = 30


def is_worth_workers(sizes: Sequence[int]) -> bool:
    may_have_children = not multiprocessing.current_process().daemon
    return len(sizes) > 1 and sum(sizes) >= WORKERS_FROM_BYTES and loky.cpu_count() > 1 and may_have_children


@contextlib.contextmanager
def local_executor(jobs: int) -> Iterator[Executor]:
    """loky's workers are new interpreters that do not run the caller's script, so they need no `__main__` guard."""
    cores = loky.cpu_count()
    workers = min(cores, jobs)
    threads = {"RAYON_NUM_THREADS": str(cores // workers), "OMP_NUM_THREADS": "1"}
    pool = loky.ProcessPoolExecutor(workers, initializer=_set_up_worker, initargs=(os.getpid(),), env=threads)
    try:
        yield pool
    except concurrent.futures.BrokenExecutor as error:
        raise MetalmError(
            "A process that prepares the data was killed, perhaps for lack of memory. Finished shards are kept.\n"
            "Run it again, or on fewer cores by setting LOKY_MAX_CPU_COUNT."
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def dask_client(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise missing_extra("--scheduler needs Dask", "dask") from None
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise MetalmError(
            f"No Dask scheduler answers at {without_secrets(address)}. Give its address, as tcp://HOST:PORT."
        ) from error


@contextlib.contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    with dask_client(address) as client:
        from distributed import KilledWorker

        try:
            yield client.get_executor(pure=False)
        except KilledWorker as error:
            raise MetalmError(
                "Several Dask workers died on one shard, perhaps for lack of memory. Finished shards are kept.\n"
                "Give each worker more memory, and run it again."
            ) from error


def run_all(executor: Executor, jobs: Sequence[Callable[[], None]], activity: str) -> None:
    """At an error, jobs that have begun are finished, so that their work is kept. The first job's error is raised."""
    with signals_blocked(signal.SIGINT):  # Workers start here.
        futures = [executor.submit(job) for job in jobs]
    finished = concurrent.futures.as_completed(futures)
    for future in tqdm(finished, activity, len(futures), unit=" shards", delay=2, leave=False, disable=None):
        if future.exception() is not None:
            break
    # Ctrl-C cancels nothing, and leaves that to the executor's end: loky fails to kill a pool with cancelled jobs.
    begun = [future for future in futures if not future.cancel()]
    concurrent.futures.wait(begun)
    for future in begun:
        future.result()


def _set_up_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the workers too, but only the parent handles it.
    # tqdm's own lock is a semaphore, which Python reports as leaked if a worker is killed.
    tqdm.set_lock(threading.RLock())
    end_with_parent(parent, threading.Event())  # An orphaned worker would go on holding its locks.


@contextlib.contextmanager
def signals_blocked(*numbers: int) -> Iterator[None]:
    """Processes that start here inherit the block, so that none of these signals reaches one before it is ready."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def end_with_parent(parent: int, done: threading.Event, message: str = "") -> None:
    """Until `done` is set, end this process with `message` on stderr if the process `parent` dies."""

    def watch() -> None:
        while not done.wait(0.2):
            if os.getppid() != parent:
                with contextlib.suppress(OSError):
                    os.write(2, message.encode())
                os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
