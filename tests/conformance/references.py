"""transformers' own loss for a batch of ours: each example alone, unpadded, through the model's `labels` argument."""

import torch

from datamodules.batches import IGNORE, Kind


def summed_loss(model, task, batch):
    total = 0
    for inputs, labels, count in _EXAMPLES[task](batch, model):
        if count:
            total = total + model(**{name: row[None] for name, row in inputs.items()}, labels=labels[None]).loss * count
    return total


def _chunks(batch):
    for row, segments in enumerate(batch.segment_ids):
        for segment in range(1, int(segments.max()) + 1):
            yield row, segment, segments == segment


def _causal(batch, model):
    for row, _, inside in _chunks(batch):
        labels = batch.labels[row, inside].roll(1)  # transformers does the shift itself.
        yield {"input_ids": batch.input_ids[row, inside]}, labels, int((labels[1:] != IGNORE).sum())


def _masked(batch, model):
    for row, _, inside in _chunks(batch):
        labels = torch.full_like(batch.input_ids[row], IGNORE)
        labels[batch.columns[row, batch.scored[row]]] = batch.labels[row, batch.scored[row]]
        yield {"input_ids": batch.input_ids[row, inside]}, labels[inside], int((labels[inside] != IGNORE).sum())


def _text_to_text(batch, model):
    for row in range(len(batch.references)):
        labels = batch.labels[row, batch.labels[row] != IGNORE]
        yield {"input_ids": batch.input_ids[row, batch.kinds[row] != Kind.PADDING]}, labels, len(labels)


def _classification(batch, model):
    for row, segment, inside in _chunks(batch):
        yield {"input_ids": batch.input_ids[row, inside]}, batch.labels[row, segment - 1], 1


_EXAMPLES = {
    "causal_lm": _causal,
    "masked_lm": _masked,
    "text_to_text": _text_to_text,
    "classification": _classification,
}
