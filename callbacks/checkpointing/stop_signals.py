"""Put off SIGTERM and Ctrl-C until the run can be saved."""

import contextlib
import os
import signal
import threading
from types import FrameType
from typing import Any, NoReturn

import lightning as L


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
