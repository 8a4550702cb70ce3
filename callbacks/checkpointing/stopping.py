"""Put off a signal to stop until the run can be saved, and make all ranks save at the same step."""

import contextlib
import os
import signal
import threading
from types import FrameType
from typing import Any, NoReturn

import lightning as L
import torch
from torch import Tensor

from lightning_modules.devices import send, strategy_traits


class Stop:
    """Notes the first signal to any rank, and has all ranks act on it at one step. Every rank must make the same calls.

    It takes over from Lightning, whose handler stops between any two batches and starts a collective of its own.
    """

    def __init__(self, announce: bool) -> None:
        self.number = 0  # The signal that all ranks have agreed on.
        self._received = 0
        self._announce = announce
        self._in_flight: tuple[Tensor, torch.cuda.Event] | None = None
        self._saved_since = False
        self._handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                # A shell starts background jobs with Ctrl-C ignored, and means it.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)

    def release(self) -> None:
        self._in_flight = None
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        if self._announce and not self._received:
            hint = " Interrupt again to stop without saving." if number == signal.SIGINT else ""
            # Not through a buffered stream, which the interrupted code may be writing to.
            with contextlib.suppress(OSError):
                os.write(2, f"\n{signal.Signals(number).name}: saving at the end of this step.{hint}\n".encode())
        self._received = self._received or number

    def agree(self, trainer: L.Trainer, is_due: bool = False, at_once: bool = False) -> bool:
        """Whether to save now, because any rank has had a signal or any rank's clock says that a save `is_due`."""
        answer = [self._received, is_due]
        if trainer.world_size > 1:
            device = trainer.strategy.root_device
            flags = trainer.strategy.reduce(send(torch.tensor(answer, dtype=torch.int32), device), reduce_op="max")
            answer = flags.tolist() if at_once or device.type != "cuda" else self._previous_answer(flags)
        self.number = self.number or answer[0]
        return bool(self.number or answer[1])

    def _previous_answer(self, flags: Tensor) -> list[int]:
        """Copy the flags to the host in the background, and give those of the call before, to avoid a GPU sync."""
        answer = [0, 0]
        if self._in_flight is not None:
            earlier, arrived = self._in_flight
            arrived.synchronize()
            number, was_due = earlier.tolist()
            answer = [number, was_due and not self._saved_since]
        self._in_flight = (flags.to("cpu", non_blocking=True), torch.cuda.Event())
        self._in_flight[1].record()
        self._saved_since = False
        return answer

    def note_save(self) -> None:
        """An answer that is still on its way must not ask for the same save again."""
        self._saved_since = True


class StopScoring(L.Callback):
    """Ends `validate`, `test` or `predict` at a signal. Lightning's prediction loop would go on to the end.

    Ranks that share sharded weights leave after the same batch, or one would wait for the weights of another.
    """

    _stop: Stop | None = None

    def on_predict_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.state.fn != "fit" and trainer.world_size > 1 and strategy_traits(trainer).lends_shards:
            self._stop = Stop(announce=False)

    def on_predict_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if self._stop:
            # Lightning has noted any signal that came before the loop.
            if self._stop.agree(trainer, trainer.received_sigterm, at_once=True):
                leave(trainer, self._stop.number or signal.SIGTERM)
        elif trainer.predicting and trainer.received_sigterm:
            leave(trainer, signal.SIGTERM)

    def on_predict_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.on_predict_batch_end(trainer)
        self.on_exception()

    def on_exception(self, *_: Any, **__: Any) -> None:
        if self._stop:
            self._stop.release()
            self._stop = None

    on_validation_start = on_test_start = on_predict_start
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end
    on_validation_end = on_test_end = on_predict_end


def leave(trainer: L.Trainer, number: int) -> NoReturn:
    """End as the signal would have, but through Lightning's clean-up."""
    if trainer.local_rank > 0:
        # A node's first rank carries the status. Lightning would answer any other's by killing it too.
        raise SystemExit(0)
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + number)
