"""Lay token sequences out in batches, so that a beginning which several share is computed once.

A position holds a token and predicts the next one. Two sequences share it if both of those tokens agree, so a
position never has more than one label.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from datamodules.batches import IGNORE, BatchInfo, Kind, TokenBatch
from datamodules.batching.packing import pack
from lightning_modules.attention.packed import BranchingBatch

_SHORTEST_PACKED_ROW = 128
_SHORTEST_ROW = 16
# A request joins a tree only if it shares this much of its length, since a tree needs a mask and packs less tightly.
_LEAST_SHARE = 0.25


class Request(NamedTuple):
    """Tokens, of which those from `first_target` on are scored."""

    tokens: np.ndarray
    first_target: int


@dataclass
class Tree:
    """Requests in sorted order. Each shares its first positions with the one before it."""

    row_length: int
    requests: list[int] = field(default_factory=list)
    shared: list[int] = field(default_factory=list)  # For each request, how many positions it shares.
    size: int = 0  # The positions that the tree takes in a row.


class PlannedBatch(NamedTuple):
    rows: list[list[Tree]]
    row_length: int
    branches: bool


class Targets(NamedTuple):
    """For each scored token of a batch, its request and its place in the flattened batch."""

    requests: np.ndarray
    places: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What the model and the device allow."""

    seq_len: int
    batch_tokens: int
    packs: bool  # A row may hold several trees.
    branches: bool  # A tree may hold several requests.
    fixed_shapes: bool = False
    devices: int = 1  # Those that share the rows of one batch.

    def row_length(self, positions: int) -> int:
        """A power of two, so that there are few shapes. A packed row leaves space for branches and neighbours."""
        wanted = max(2 * positions, _SHORTEST_PACKED_ROW) if self.packs else max(positions, _SHORTEST_ROW)
        power_of_two = 1 << (wanted - 1).bit_length()
        return min(power_of_two, self.seq_len)


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens two sequences begin with alike.

    >>> common_length(np.array([1, 2, 3]), np.array([1, 2, 4, 5]))
    2
    """
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


def plan_batches(requests: Sequence[Request], layout: Layout) -> list[PlannedBatch]:
    """The longest rows come first, so that a lack of memory shows at once."""
    trees_by_shape = defaultdict(list)
    for tree in _grow_trees(requests, layout):
        branches = len(tree.requests) > 1
        trees_by_shape[tree.row_length, branches].append(tree)
    batches = []
    for (row_length, branches), trees in sorted(trees_by_shape.items(), reverse=True):
        rows = _fill_rows(trees, row_length) if layout.packs else [[tree] for tree in trees]
        batch_size = max(1, layout.batch_tokens // row_length) * layout.devices
        if layout.fixed_shapes:
            rows += [[] for _ in range(-len(rows) % batch_size)]
        for first in range(0, len(rows), batch_size):
            batches.append(PlannedBatch(rows[first : first + batch_size], row_length, branches))
    return batches


def _grow_trees(requests: Sequence[Request], layout: Layout) -> list[Tree]:
    trees: list[Tree] = []
    previous = None
    for index in sorted(range(len(requests)), key=lambda index: requests[index].tokens.tobytes()):
        tokens = requests[index].tokens
        positions = len(tokens) - 1
        shared = common_length(previous, tokens) - 1 if layout.branches and previous is not None else 0
        if shared < _LEAST_SHARE * positions or trees[-1].size + positions - shared > trees[-1].row_length:
            trees.append(Tree(layout.row_length(positions)))
            shared = 0
        trees[-1].requests.append(index)
        trees[-1].shared.append(shared)
        trees[-1].size += positions - shared
        previous = tokens
    return trees


def _fill_rows(trees: list[Tree], row_length: int) -> list[list[Tree]]:
    row_numbers = pack(np.array([tree.size for tree in trees]), row_length)
    rows: list[list[Tree]] = [[] for _ in range(row_numbers.max() + 1)]
    for tree, row in zip(trees, row_numbers.tolist(), strict=True):
        rows[row].append(tree)
    return rows


def collate(
    planned: PlannedBatch, requests: Sequence[Request], pad_id: int
) -> tuple[TokenBatch | BranchingBatch, Targets]:
    """The tensors of a batch, and where to find each request's losses."""
    shape = (len(planned.rows), planned.row_length)
    columns = np.arange(planned.row_length)
    input_ids = np.full(shape, pad_id)
    position_ids = np.zeros(shape, np.int64)
    segment_ids = np.zeros(shape, np.int64)
    branch_ends = np.tile(columns + 1, (len(planned.rows), 1))
    labels = np.full(shape, IGNORE)
    members = []
    no_columns = columns[:0]
    places = []
    for row, trees in enumerate(planned.rows):
        path = no_columns  # The columns of the request at hand.
        stop = 0
        for segment, tree in enumerate(trees, 1):
            segment_ids[row, stop : stop + tree.size] = segment
            for index, shared in zip(tree.requests, tree.shared, strict=True):
                tokens, first_target = requests[index]
                start = stop
                stop += len(tokens) - 1 - shared
                path = np.concatenate([path[:shared], columns[start:stop]])
                input_ids[row, start:stop] = tokens[shared:-1]
                position_ids[row, start:stop] = columns[shared : len(path)]
                branch_ends[row, path] = stop
                scored_columns = path[first_target - 1 :]
                labels[row, scored_columns] = tokens[first_target:]
                members.append(index)
                places.append(scored_columns + row * planned.row_length)
    counts = list(map(len, places))
    targets = Targets(np.repeat(np.array(members, np.int64), counts), np.concatenate([no_columns, *places]))
    if planned.branches:
        return BranchingBatch(*map(torch.from_numpy, (input_ids, position_ids, branch_ends, labels))), targets

    filled = segment_ids > 0
    info = BatchInfo(
        text_tokens=len(targets.places),
        padding=int((~filled).sum()),
        positions=filled.size,
        examples=np.array(members, np.int64),
        lengths=np.array([tree.size for trees in planned.rows for tree in trees], np.int64),
        row_lengths=filled.sum(axis=1),
    )
    batch = TokenBatch(
        input_ids=torch.from_numpy(input_ids),
        position_ids=torch.from_numpy(position_ids),
        segment_ids=torch.from_numpy(segment_ids),
        kinds=torch.from_numpy(np.where(filled, Kind.TEXT.value, Kind.PADDING.value)),
        labels=torch.from_numpy(labels),
        scored=torch.from_numpy(labels != IGNORE),
        text_bytes=torch.zeros(len(planned.rows), dtype=torch.int64),
        step_targets=torch.tensor(len(targets.places)),
        info=info,
    )
    return batch, targets
