"""How a command's process ends: with a status that a scheduler understands, and one message for a mistake."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType

from datamodules.errors import MetalmError, printable
from metalm.storage import disk_fault, explaining_disks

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
