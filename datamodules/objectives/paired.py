"""Classification, and text to text. The first text and its metadata are assembled as a chunk is."""

import numpy as np
import torch

from datamodules.batches import IGNORE, ClassificationBatch, Kind, Seq2SeqBatch
from datamodules.examples.assembly import Assembler
from datamodules.examples.table import Rows
from datamodules.objectives.framing import Frame, Framed
from datamodules.objectives.rows import RowLayout
from datamodules.objectives.slots import Slots
from datamodules.planning.steps import Shape
from datamodules.store.pairs import labels_in, stored_text


class ClassificationObjective:
    """`classes` gives the description's index of each label in the data. It is None for regression."""

    def __init__(
        self,
        assembler: Assembler,
        frame: Frame,
        pad_id: int,
        packed: bool,
        classes: dict[str, int] | None,
        multi_label: bool = False,
    ) -> None:
        self.assembler = assembler
        self._frame = frame
        self._pad_id = pad_id
        self._classes = classes
        self._multi_label = multi_label
        stores = [shard.examples for shard in assembler.table.shards]
        shortest = min(store.facts["shortest"] for store in stores if store.facts["counts"]["examples"])
        self._shortest = max(shortest, 1) if packed else None

    def target_count(self, examples: np.ndarray) -> int:
        return len(examples)

    def collate(self, rows: Rows, shape: Shape, step_targets: int) -> ClassificationBatch:
        texts = [first_texts(self.assembler, rows.examples)]
        if self._frame.texts == 2:
            texts.append(second_texts(self.assembler, rows.examples))
        framed = self._frame.around(texts)
        layout = RowLayout(rows, framed.lengths, shape[0])
        most_in_a_row = shape[0] // self._shortest if self._shortest else 1
        slots = Slots(rows.sizes, most_in_a_row)
        labels = self._label_sets(rows.examples) if self._multi_label else self._labels(rows.examples)
        lengths = slots.place(framed.lengths)
        ends = lengths.cumsum(dim=1)
        return ClassificationBatch(
            input_ids=layout.place(framed.tokens, self._pad_id),
            token_type_ids=layout.place(framed.types),
            position_ids=layout.position_ids(),
            segment_ids=layout.segment_ids(),
            kinds=layout.place(framed.kinds),
            starts=(ends - lengths) * slots.used,
            ends=(ends - 1) * slots.used,
            labels=slots.place(labels),
            scored=slots.used,
            step_targets=torch.tensor(step_targets),
            info=layout.info(int(rows.examples["text_tokens"].sum())),
        )

    def _labels(self, examples: np.ndarray) -> np.ndarray:
        # A missing or unknown label becomes 0. That happens only in prediction, which reads no labels.
        labels = np.zeros(len(examples), np.float32 if self._classes is None else np.int64)
        for index, (store, document) in enumerate(self.assembler.table.documents(examples)):
            stored = store["label"][document]
            if np.isnan(stored):
                continue
            if self._classes is None:
                labels[index] = stored
            else:
                labels[index] = self._classes.get(store.facts["labels"][int(stored)], 0)
        return labels

    def _label_sets(self, examples: np.ndarray) -> np.ndarray:
        classes = self._classes or {}
        applies = np.zeros((len(examples), max(classes.values(), default=0) + 1), np.float32)
        for index, (store, document) in enumerate(self.assembler.table.documents(examples)):
            stored = store["label"][document]
            labels = [] if np.isnan(stored) else labels_in(store.facts["labels"][int(stored)], multi_label=True)
            applies[index, [classes[label] for label in labels if label in classes]] = 1
        return applies


class TextToTextObjective:
    def __init__(self, assembler: Assembler, frame: Frame, target_frame: Frame, pad_id: int) -> None:
        self.assembler = assembler
        self._frame = frame
        self._target_frame = target_frame
        self._pad_id = pad_id

    def target_count(self, examples: np.ndarray) -> int:
        return int(examples["target_length"].sum())

    def collate(self, rows: Rows, shape: Shape, step_targets: int) -> Seq2SeqBatch:
        inputs = self._frame.around([first_texts(self.assembler, rows.examples)])
        targets = self._target_frame.around([second_texts(self.assembler, rows.examples)])
        targets = targets.shortened(rows.examples["target_length"].astype(np.int64))  # A truncated one has no EOS.
        documents = self.assembler.table.documents(rows.examples)
        references = tuple(stored_text(store, "reference", document) for store, document in documents)
        return seq2seq_batch(rows, shape, step_targets, inputs, targets, references, self._pad_id)


def seq2seq_batch(
    rows: Rows,
    shape: Shape,
    step_targets: int,
    inputs: Framed,
    targets: Framed,
    references: tuple[str, ...],
    pad_id: int,
) -> Seq2SeqBatch:
    source = RowLayout(rows, inputs.lengths, shape[0])
    target = RowLayout(rows, targets.lengths, shape[1])
    info = source.info(int(rows.examples["text_tokens"].sum()))
    of_targets = target.info(0)
    return Seq2SeqBatch(
        input_ids=source.place(inputs.tokens, pad_id),
        kinds=source.place(inputs.kinds),
        target_ids=target.place(targets.tokens, pad_id),
        target_kinds=target.place(targets.kinds),
        labels=target.place(targets.tokens, IGNORE),
        references=references,
        longest=(int(inputs.lengths.max(initial=0)), int(targets.lengths.max(initial=0))),
        step_targets=torch.tensor(step_targets),
        info=info._replace(padding=info.padding + of_targets.padding, positions=info.positions + of_targets.positions),
    )


def first_texts(assembler: Assembler, examples: np.ndarray) -> Framed:
    chunks = assembler.assemble(examples)
    inside = chunks.kinds != Kind.BOS.value  # The frame has the tokenizer's own start.
    return Framed(chunks.tokens[inside], chunks.kinds[inside], np.empty(0), chunks.lengths - 1)


def second_texts(assembler: Assembler, examples: np.ndarray) -> Framed:
    lengths = examples["second_length"].astype(np.int64)
    documents = zip(assembler.table.documents(examples), lengths.tolist(), strict=True)
    texts = [store.item("second", document)[:length] for (store, document), length in documents]
    tokens = np.concatenate([np.empty(0, np.int64), *texts], dtype=np.int64)
    return Framed(tokens, np.full(len(tokens), Kind.TEXT, np.uint8), np.empty(0), lengths)
