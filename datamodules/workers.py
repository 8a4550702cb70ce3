"""Make batches in worker processes, or pin them, through torch's DataLoader."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from datamodules.errors import MetalmError
from datamodules.processes import signals_blocked


def made_by_workers(maker: Any, requests: Iterable[Any], workers: int, pin_for: str) -> Iterator[Any]:
    """`maker[request]` for each request, in order. `pin_for` is the type of device to pin them for, if any."""
    batches: DataLoader[Any] = DataLoader(
        maker,
        batch_size=None,
        sampler=requests,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=bool(pin_for),
        # torch 2.6 pins only for CUDA unless it is told, and later ones warn if they are.
        pin_memory_device=pin_for if torch.__version__ < "2.7" else "",
        worker_init_fn=_leave_signals_to_the_parent,
        generator=torch.Generator(),  # Otherwise each epoch takes a number from the stream that dropout uses.
    )
    try:
        yield from _start(batches) if workers else batches
    except MetalmError as error:
        # torch puts the worker's traceback before the message.
        raise MetalmError(str(error).rpartition("MetalmError: ")[2].strip()) from None
    except (ConnectionError, EOFError) as error:
        # Fetching a batch's memory from a worker that has just died, before torch has noticed.
        raise RuntimeError("DataLoader worker stopped answering.") from error


def _unchanged(batch: Any) -> Any:
    return batch


def _start(batches: DataLoader[Any]) -> Iterator[Any]:
    with signals_blocked(signal.SIGINT, signal.SIGTERM):
        return iter(batches)


def _leave_signals_to_the_parent(worker: int) -> None:
    # Ctrl-C and a scheduler's SIGTERM reach a whole job, and the parent needs its workers until it has saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        threading.Thread(target=_end_when_the_parent_says, daemon=True).start()
    else:  # macOS cannot tell who sent a signal.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _end_when_the_parent_says() -> None:
    parent = multiprocessing.parent_process()
    while parent is not None and signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
        pass
    os._exit(0)
