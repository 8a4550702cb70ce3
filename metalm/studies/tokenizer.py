"""Train a small tokenizer on a corpus, for models that start from scratch."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from tqdm.auto import tqdm

from datamodules.errors import RecordError, require_at_least
from datamodules.metadata.document import read_text
from datamodules.sources import Record, read_records
from datamodules.store.corpus import Corpus

_END = "<|endoftext|>"
_MAX_CHARS = 200_000_000  # The trainer keeps its counts in memory, and more text changes little.


def train_tokenizer(corpus: Corpus, limit: int | None, size: int, folder: Path) -> None:
    """Write a byte-level BPE tokenizer of up to `size` tokens to `folder`, unless it is there."""
    from transformers import PreTrainedTokenizerFast

    require_at_least("train_tokenizer", size, 257)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if folder.exists():
            return
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=size, special_tokens=[_END], initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator(
            tqdm(_texts(corpus, limit), "Training a tokenizer", unit=" documents", delay=1), trainer
        )
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=_END, eos_token=_END, pad_token=_END)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            tokenizer.save_pretrained(f"{scratch}/whole")
            os.rename(f"{scratch}/whole", folder)


def _texts(corpus: Corpus, limit: int | None) -> Iterator[str]:
    chars = 0
    records = read_records(corpus.source, corpus.options, expected=[corpus.text_field])
    for record in itertools.islice(records, limit):
        if chars > _MAX_CHARS:
            return
        # Bad records are reported when the store is built.
        with contextlib.suppress(RecordError):
            if isinstance(record, Record):
                yield (text := read_text(record.fields, corpus.text_field))
                chars += len(text)
