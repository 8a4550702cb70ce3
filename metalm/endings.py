"""How a process ends: with a status that a scheduler understands, and one message for a mistake or a death.

Under SLURM, work that can carry on from where it stopped also puts its job back in the queue.
"""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING

from datamodules.errors import MetalmError, printable
from datamodules.files import disk_fault, explaining_disks
from datamodules.store.executors import exit_at_once, watch_parent

if TYPE_CHECKING:
    from lightning.pytorch.strategies import Strategy

STOPPED = 128 + signal.SIGTERM
_BUCKET_CLIENTS = ("aiobotocore", "aiohttp", "azure", "botocore", "gcsfs")
_SLURM_SECONDS = 20
_PID_VARIABLE = "METALM_FIRST_RANK_PID"
# Taken out of the environment, so that this process's own children do not mistake it for theirs.
_STARTED_BY = os.environ.pop(_PID_VARIABLE, None)
_requeuer = threading.Lock()  # The outermost `requeuing` holds it, so that all has been saved before SLURM is asked.


@contextlib.contextmanager
def as_a_command() -> Iterator[None]:
    """Exit with 2 for a mistake, 130 for Ctrl-C and 143 for SIGTERM or SIGUSR1, after clearing up."""
    try:
        with exiting_at_signals(), _quiet_threads(), explaining_disks("the disk"):
            yield
    except MetalmError as error:
        print(f"metalm: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if type(error).__module__.partition(".")[0] not in _BUCKET_CLIENTS:
            raise
        print(printable(f"metalm: {error}\nCheck the network and your credentials."), file=sys.stderr)
        sys.exit(2)


@contextlib.contextmanager
def exiting_at_signals() -> Iterator[None]:
    """Turn SIGTERM into SystemExit, and SIGUSR1 into SIGTERM. A handler of the user's stays.

    By default either ends the process at once, and leaves partial files and workers.
    """
    command_pid = os.getpid()
    signalled = threading.Event()

    def exit_now(number: int, frame: FrameType | None) -> None:
        signalled.set()
        # During a run Lightning installs its own handler, which calls this one. Its loops then stop between batches.
        if signal.getsignal(number) is not exit_now:
            return
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() != command_pid:  # A forked process has nothing of its own to clear up.
            signal.raise_signal(number)
        raise SystemExit(STOPPED)

    handlers = {signal.SIGTERM: exit_now, signal.SIGUSR1: lambda *_: signal.raise_signal(signal.SIGTERM)}
    with contextlib.ExitStack() as stack:
        for number, handler in handlers.items():
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        try:
            yield
        except Exception as error:
            if not signalled.is_set():
                raise
            raise SystemExit(STOPPED) from error  # The same signal has ended another rank or a worker first.


@contextlib.contextmanager
def requeuing(can_carry_on: bool = True, is_a_rank: bool = True) -> Iterator[None]:
    """If a signal stops this work, put the SLURM job back in the queue. Of a run's ranks, the first does so.

    Work that cannot carry on is not requeued, since it would start again and be stopped at the same place for ever.
    """
    job = _slurm_job()
    is_later_rank = is_a_rank and any(int(os.environ.get(name, 0)) for name in ("SLURM_PROCID", "RANK", "LOCAL_RANK"))
    is_outermost = _requeuer.acquire(blocking=False)
    try:
        with exiting_at_signals():
            yield
    except SystemExit as ending:
        if ending.code == STOPPED and job and is_outermost and not is_later_rank:
            unnamed = f"Job {job} is not requeued, since only a run with a trainer.run_name and checkpoints carries on."
            print(_requeue(job) if can_carry_on else unnamed, file=sys.stderr)
        raise
    finally:
        if is_outermost:
            _requeuer.release()


def _slurm_job() -> str | None:
    """The id by which scontrol knows this job. A shell's allocation has none, by Lightning's rule for telling one."""
    if os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive"):
        return None
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def _requeue(job: str) -> str:
    """Say what became of the job. `scancel` sends SIGTERM too, and scontrol would bring such a job back to life."""
    ask = functools.partial(subprocess.run, capture_output=True, text=True, timeout=_SLURM_SECONDS)
    state = ""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        state = ask(["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T %r"]).stdout
    # A job that SLURM is ending shows as COMPLETING, whatever the cause. It requeues a preempted one by itself.
    if state.startswith(("CANCELLED", "COMPLETING")) and "TimeLimit" not in state:
        return f"Job {job} has been cancelled or requeued already, so it is left as it is."
    try:
        ask(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.SubprocessError) as error:
        cause = str(getattr(error, "stderr", None) or error).strip()
        return printable(f"Job {job} could not be requeued: {cause}. Submit it again, and it carries on.")
    return f"Job {job} is requeued."


@contextlib.contextmanager
def _quiet_threads() -> Iterator[None]:
    """TensorBoard's writer prints a traceback for a full disk, besides handing the error to the main thread."""
    earlier_hook = threading.excepthook

    def report(failure: threading.ExceptHookArgs) -> None:
        if disk_fault(failure.exc_value) is None:
            earlier_hook(failure)

    threading.excepthook = report
    try:
        yield
    finally:
        threading.excepthook = earlier_hook


@contextlib.contextmanager
def explaining_deaths() -> Iterator[None]:
    """Reword torch's errors about a dead data worker or rank. A worker's death can surface anywhere in a run."""
    try:
        yield
    except RuntimeError as error:
        text = str(error).strip()
        if text.startswith("DataLoader worker"):
            raise MetalmError(
                f"A data worker died: {text}\n"
                "Most often host memory ran out. Lower data.num_workers, then resume the run."
            ) from error
        if re.search("gloo|NCCL", text) and re.search("(closed|reset) by peer|Broken pipe|remote process exited", text):
            raise MetalmError(
                "Another rank has died, so this one ends too.\nIts own output says why. Mend that, then resume the run."
            ) from error
        raise


@contextlib.contextmanager
def ending_with_the_first_rank(strategy: "Strategy") -> Iterator[None]:
    """End this rank if the first rank, which started it, dies. It would wait in a collective, holding its device.

    Lightning only has the first rank watch the others.
    """
    stop_watching = None
    cluster = getattr(strategy, "cluster_environment", None)
    if _STARTED_BY and os.environ.get("LOCAL_RANK", "0") != "0":
        end = functools.partial(exit_at_once, "metalm: the first rank has died, so this one ends too.\n")
        stop_watching = watch_parent(int(_STARTED_BY), end)
    elif cluster and not cluster.creates_processes_externally:
        os.environ[_PID_VARIABLE] = str(os.getpid())
    try:
        yield
    finally:
        if stop_watching:
            stop_watching()
        os.environ.pop(_PID_VARIABLE, None)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C raise KeyboardInterrupt, as a notebook expects. Lightning exits instead, and ignores later ones."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as error:
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        if on_interrupt is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, on_interrupt)
        raise KeyboardInterrupt from None
