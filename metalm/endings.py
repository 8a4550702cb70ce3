"""How a process ends: with a status that a scheduler understands, and one message for a mistake or a death."""

import contextlib
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING

from datamodules.errors import MetalmError, printable
from datamodules.files import disk_fault, explaining_disks
from datamodules.store.executors import end_with_parent

if TYPE_CHECKING:
    from lightning.pytorch.strategies import Strategy

_BUCKET_CLIENTS = ("aiobotocore", "aiohttp", "azure", "botocore", "gcsfs")


@contextlib.contextmanager
def as_a_command() -> Iterator[None]:
    """Exit with 2 for a mistake, 130 for Ctrl-C and 143 for SIGTERM, after clearing up."""
    try:
        with _exiting_at_sigterm(), _quiet_threads(), explaining_disks("the disk"):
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
def _exiting_at_sigterm() -> Iterator[None]:
    """Turn SIGTERM into SystemExit. By default it ends the process at once, leaving partial files and workers."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    command_pid = os.getpid()

    def exit_now(number: int, frame: FrameType | None) -> None:
        # During a run Lightning installs its own handler, which calls this one. Its loops then stop between batches.
        if signal.getsignal(number) is not exit_now:
            return
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() != command_pid:  # A forked process has nothing of its own to clear up.
            signal.raise_signal(number)
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, exit_now)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextlib.contextmanager
def _quiet_threads() -> Iterator[None]:
    """TensorBoard's writer prints a traceback for a full disk, besides handing the error to the main thread."""
    usual = threading.excepthook

    def report(failure: threading.ExceptHookArgs) -> None:
        if disk_fault(failure.exc_value) is None:
            usual(failure)

    threading.excepthook = report
    try:
        yield
    finally:
        threading.excepthook = usual


_PID_VARIABLE = "METALM_FIRST_RANK_PID"
# Taken out of the environment, so that this process's own children do not mistake it for theirs.
_STARTED_BY = os.environ.pop(_PID_VARIABLE, None)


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
    done = threading.Event()
    cluster = getattr(strategy, "cluster_environment", None)
    if _STARTED_BY and os.environ.get("LOCAL_RANK", "0") != "0":
        end_with_parent(int(_STARTED_BY), done, "metalm: the first rank has died, so this one ends too.\n")
    elif cluster and not cluster.creates_processes_externally:
        os.environ[_PID_VARIABLE] = str(os.getpid())
    try:
        yield
    finally:
        done.set()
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
