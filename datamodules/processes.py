"""Start child processes safely, and end them when their parent dies."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator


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
