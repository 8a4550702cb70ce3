"""Put off a signal to stop until the run can be saved, and make all ranks save at the same step."""

import contextlib
import os
import signal
import threading
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import lightning as L
import torch
from torch import Tensor

from lightning_modules.devices import send


class StopSignals:
    """Notes the first signal. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.received = 0
        self._before: dict[int, Any] = {}

    def listen(self, announce: bool) -> None:
        """Take over from Lightning, whose handler stops between any two batches and starts a collective of its own."""
        self.received = 0
        self._announce = announce
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGTERM, signal.SIGINT):
            # A shell starts background jobs with Ctrl-C ignored, and means it.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._before[number] = signal.signal(number, self._note)

    def release(self) -> None:
        while self._before:
            signal.signal(*self._before.popitem())

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        if self._announce and not self.received:
            hint = " Interrupt again to stop without saving." if number == signal.SIGINT else ""
            # Not through a buffered stream, which the interrupted code may be writing to.
            with contextlib.suppress(OSError):
                os.write(2, f"\n{signal.Signals(number).name}: saving at the end of this step.{hint}\n".encode())
        self.received = self.received or number


class StopPredicting(L.Callback):
    """Lightning notes a SIGTERM, but its prediction loop would go on to the end."""

    def on_predict_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if trainer.received_sigterm:
            leave(trainer, signal.SIGTERM)


def leave(trainer: L.Trainer, number: int) -> NoReturn:
    """End as the signal would have, but through Lightning's clean-up."""
    if trainer.local_rank > 0:
        # A node's first rank carries the status. Lightning would answer any other's by killing it too.
        raise SystemExit(0)
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + number)


class Answer(NamedTuple):
    signal: int  # One that any rank has received, or 0.
    due: bool  # Whether any rank's clock says that it is time to save.


class Agreement:
    """Every rank must make the same calls."""

    def __init__(self) -> None:
        self._on_its_way: tuple[Tensor, torch.cuda.Event] | None = None
        self._saved_since = False

    def settle(self, trainer: L.Trainer, signal: int, due: bool = False) -> Answer:
        """The answer as of now."""
        self._on_its_way = None
        if trainer.world_size == 1:
            return Answer(signal, due)
        signal, anywhere = _over_ranks(trainer, signal, due).tolist()
        return Answer(signal, bool(anywhere))

    def poll(self, trainer: L.Trainer, signal: int, due: bool) -> Answer:
        """On several GPUs, the answer to the call before. Waiting for this one would empty the GPUs' queues."""
        if trainer.world_size == 1 or trainer.strategy.root_device.type != "cuda":
            return self.settle(trainer, signal, due)
        answer = Answer(0, False)
        if self._on_its_way is not None:
            earlier, arrived = self._on_its_way
            arrived.synchronize()
            earlier_signal, was_due = earlier.tolist()
            answer = Answer(earlier_signal, bool(was_due) and not self._saved_since)
        copy = _over_ranks(trainer, signal, due).to("cpu", non_blocking=True)
        copied = torch.cuda.Event()
        copied.record()
        self._on_its_way = (copy, copied)
        self._saved_since = False
        return answer

    def note_save(self) -> None:
        """An answer that is still on its way must not ask for the same save again."""
        self._saved_since = True


def _over_ranks(trainer: L.Trainer, signal: int, due: bool) -> Tensor:
    own = send(torch.tensor([signal, due], dtype=torch.int32), trainer.strategy.root_device)
    return trainer.strategy.reduce(own, reduce_op="max")
