"""Prepare a batch's results for being read on the host."""

import torch
from torch import Tensor

from lightning_modules.devices import needs_fixed_shapes


def readable(rows: Tensor) -> Tensor:
    """The same values, whole on each device of an XLA mesh.

    Reading a tensor that is split over the mesh compiles a graph each time. A sum across the split is never split.
    """
    if not needs_fixed_shapes(rows.device):
        return rows
    places = torch.arange(len(rows), device=rows.device)
    trailing_axes = [1] * (rows.ndim - 1)
    diagonal = (places[:, None] == places).view(len(rows), len(rows), *trailing_axes)
    return torch.where(diagonal, rows[None], torch.zeros_like(rows[None])).sum(dim=1)
