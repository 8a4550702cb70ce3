"""Rows in which texts that begin alike share the tokens of their beginning."""

from typing import NamedTuple

import torch
from torch import Tensor


class BranchingBatch(NamedTuple):
    """Rows of prefix trees, each written depth first. A token sees its ancestors alone. Tensors are [rows, length]."""

    input_ids: Tensor
    position_ids: Tensor  # A token's depth in its tree.
    branch_ends: Tensor  # The column after a token's last descendant.
    labels: Tensor


def sees_ancestors(branch_ends: Tensor) -> Tensor:
    """Whether each token attends to each other, as [rows, 1, length, length].

    >>> sees_ancestors(torch.tensor([[3, 2, 3]]))[0, 0].int().tolist()
    [[1, 0, 0], [1, 1, 0], [1, 0, 1]]
    """
    columns = torch.arange(branch_ends.shape[1], device=branch_ends.device)
    queries = columns[:, None]
    return (columns <= queries) & (queries < branch_ends[:, None, None, :])


def trial_tree(device: torch.device) -> tuple[BranchingBatch, Tensor]:
    """A stem of 3 tokens with branches of 25 and 4, and the columns of the path through the second branch."""
    stem = torch.arange(3)
    depths = torch.cat([stem, torch.arange(3, 28), torch.arange(3, 7)])
    ends = torch.tensor([32] * 3 + [28] * 25 + [32] * 4)
    tokens = torch.arange(32) % 9 + 2
    batch = BranchingBatch(
        input_ids=tokens[None].to(device),
        position_ids=depths[None].to(device),
        branch_ends=ends[None].to(device),
        labels=tokens[None].to(device),
    )
    return batch, torch.cat([stem, torch.arange(28, 32)]).to(device)
