"""End a run, and say why, when one of its processes dies or is interrupted."""

import contextlib
import os
import re
import signal
import threading
from collections.abc import Iterator

from lightning.pytorch.strategies import Strategy

from datamodules.errors import MetalmError
from datamodules.store.executors import end_with_parent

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
def ending_with_the_first_rank(strategy: Strategy) -> Iterator[None]:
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
