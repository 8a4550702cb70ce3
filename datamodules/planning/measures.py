"""What planning knows of a split's examples: how much of a row each one needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.examples.assembly import Assembler
from datamodules.examples.table import ExampleTable
from datamodules.planning.steps import RowMode, Shape


@dataclass(frozen=True, kw_only=True)
class Measures:
    table: ExampleTable
    mode: RowMode
    limit: Shape  # The longest input, and the longest target where that has a row of its own.
    buckets: int
    # One for each stage. Without any, every example keeps space for all its metadata, whatever is drawn.
    assemblers: Sequence[Assembler]

    def full_lengths(self, examples: np.ndarray) -> np.ndarray:
        """[examples, sequences], with all metadata."""
        sequences = [examples["full_length"], examples["target_length"]]
        return np.stack(sequences[: len(self.limit)], axis=1)

    def drawn_lengths(self, examples: np.ndarray) -> np.ndarray:
        """[examples, sequences], with the metadata that is drawn in any stage."""
        lengths = self.full_lengths(examples)
        if self.assemblers:
            lengths[:, 0] = np.max([assembler.drawn_lengths(examples) for assembler in self.assemblers], axis=0)
        return lengths

    def length_counts(self, sources: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The distinct full lengths of these sources, rounded up, as [lengths, sequences], and how many have each."""
        stores = [shard.examples for shard in self.table.shards if shard.source in sources]
        lengths = np.concatenate([store["shapes"].reshape(-1, 2) for store in stores])[:, : len(self.limit)]
        counts = np.concatenate([store["shape_counts"] for store in stores])
        distinct, which = np.unique(np.minimum(lengths, self.limit), axis=0, return_inverse=True)
        return distinct, np.bincount(which.ravel(), counts).astype(np.int64)
