"""Next-token prediction on chunks."""

import numpy as np
import torch

from datamodules.batches import IGNORE, Kind, TokenBatch
from datamodules.examples.assembly import Assembler
from datamodules.examples.table import Rows
from datamodules.objectives.rows import RowLayout
from datamodules.planning.steps import Shape


class CausalObjective:
    def __init__(self, assembler: Assembler, pad_id: int) -> None:
        self.assembler = assembler
        self._pad_id = pad_id

    def target_count(self, examples: np.ndarray) -> int:
        return self.assembler.target_count(examples)

    def collate(self, rows: Rows, shape: Shape, step_targets: int) -> TokenBatch:
        chunks = self.assembler.assemble(rows.examples)
        layout = RowLayout(rows, chunks.lengths, shape[0])
        is_text = chunks.kinds == Kind.TEXT.value
        # Shifting across chunks is safe: each starts with BOS, which is never a target.
        labels = np.roll(np.where(chunks.is_target, chunks.tokens, IGNORE), -1)
        return TokenBatch(
            input_ids=layout.place(chunks.tokens, self._pad_id),
            position_ids=layout.position_ids(),
            segment_ids=layout.segment_ids(),
            kinds=layout.place(chunks.kinds),
            labels=layout.place(labels, IGNORE),
            scored=layout.place(np.roll(is_text, -1)),
            text_bytes=layout.per_row(rows.examples["bytes"]),
            step_targets=torch.tensor(step_targets),
            info=layout.info(int(is_text.sum())),
        )
