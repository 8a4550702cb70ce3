"""Make all ranks save at the same step, though each has its own signals and its own clock."""

from typing import NamedTuple

import lightning as L
import torch
from torch import Tensor

from lightning_modules.devices import send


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
