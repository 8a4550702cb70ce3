"""Give each row of a batch a fixed number of places for what it holds a varying number of."""

import numpy as np
import torch
from torch import Tensor


class Slots:
    """Row i uses the first `counts[i]` of its `width` slots.

    >>> Slots(np.array([2, 0, 1]), width=2).place(np.array([7, 8, 9]), empty=-1).tolist()
    [[7, 8], [-1, -1], [9, -1]]
    """

    def __init__(self, counts: np.ndarray, width: int) -> None:
        self._used = np.arange(width) < counts[:, None]
        self.used = torch.from_numpy(self._used)

    def place(self, values: np.ndarray, empty: int = 0) -> Tensor:
        slots = np.full((*self._used.shape, *values.shape[1:]), empty, values.dtype)
        slots[self._used] = values
        return torch.from_numpy(slots)
