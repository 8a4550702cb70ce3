"""Read batches back into chunks, without the code that made them."""

import random
from typing import NamedTuple

from datamodules.batches import IGNORE, Kind
from metalm import MetadataConfig, MetadataDataModule
from tests import tiny


class Chunk(NamedTuple):
    index: int
    tokens: list
    kinds: list
    targets: list  # For each token, whether the position before it is trained to predict it.

    def of(self, *kinds):
        return [token for token, kind in zip(self.tokens, self.kinds, strict=True) if kind in kinds]

    def text(self, *kinds):
        return tiny.tokenizer().decode(self.of(*kinds) if kinds else self.tokens)


def chunks_of(batch):
    found, indices = [], iter(batch.info.examples.tolist())
    for row in range(len(batch.input_ids)):
        for segment in range(1, int(batch.segment_ids[row].max()) + 1):
            inside = batch.segment_ids[row] == segment
            tokens, labels = batch.input_ids[row][inside].tolist(), batch.labels[row][inside].tolist()
            assert batch.position_ids[row][inside].tolist() == list(range(len(tokens)))
            assert all(label in (IGNORE, token) for label, token in zip(labels, [*tokens[1:], IGNORE], strict=True))
            targets = [False, *(label != IGNORE for label in labels[:-1])]
            found.append(Chunk(next(indices), tokens, batch.kinds[row][inside].tolist(), targets))
        assert (batch.labels[row][batch.segment_ids[row] == 0] == IGNORE).all()
    return found


def epoch_chunks(data, epoch=0):
    """An epoch's chunks, in the order of the corpus."""
    return sorted(chunk for batch in epoch_batches(data, epoch) for chunk in chunks_of(batch))


def epoch_batches(data, epoch=0):
    loader = data.train_dataloader()
    loader.set_epoch(epoch)
    return list(loader)


def split_loader(data, split):
    return {"train": data.train_dataloader, "validation": data.val_dataloader, "test": data.predict_dataloader}[split]()


def documents_of(chunks):
    """Each document's trained text tokens. EOS ends one."""
    documents = [[]]
    for chunk in chunks:
        pairs = zip(chunk.tokens, chunk.kinds, chunk.targets, strict=True)
        documents[-1] += [token for token, kind, target in pairs if kind == Kind.TEXT and target]
        if chunk.kinds[-1] == Kind.EOS:
            documents.append([])
    return documents[:-1]


def data_module(records, keys=(), metadata=None, **options):
    defaults = {"tokenizer": tiny.tokenizer(), "seq_len": 64, "batch_size": 2, "validation_fraction": 0}
    config = MetadataConfig(keys=list(keys), **metadata or {})
    return MetadataDataModule(records, metadata=config, **defaults | options)


def span(key, start, end, value, **more):
    return {"key": key, "type": "local", "char_start_idx": start, "char_end_idx": end, "value": value, **more}


def tagged_records(count=12, seed=0):
    """`tiny.records`, with html and entity spans at random places."""
    rng, records = random.Random(seed), tiny.records(count, seed)
    for record in records:
        edges = [sorted(rng.choices(range(len(record["text"]) + 1), k=2)) for _ in range(4)]
        record["metadata"] = [span("html", *edge, rng.choice(["b", "em", "code"])) for edge in edges[:2]]
        record["metadata"] += [span("entity", *edge, rng.choice(tiny.WORDS)) for edge in edges[2:]]
    return records
