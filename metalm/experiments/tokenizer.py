"""Train a small tokenizer on a corpus, for models that start from scratch."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from tqdm.auto import tqdm

from datamodules.errors import MetalmError, RecordError, require_at_least
from datamodules.files import atomic_write, explaining_disks, locked
from datamodules.metadata.dates import AmbiguousDate
from datamodules.metadata.transforms import passes_filter
from datamodules.read.reader import read_records
from datamodules.read.records import Record
from datamodules.read.shards import digest_of, list_shards
from datamodules.spec import DataSpec
from datamodules.store.builder import Origin
from metalm.run_config import RunConfig

_END = "<|endoftext|>"
_MAX_CHARACTERS = 200_000_000  # The trainer keeps its counts in memory, and more text changes little.


def tokenizer_for(spec: DataSpec, size: int, configs: Sequence[RunConfig], root: str, has_runs: bool = False) -> Path:
    """The folder, in `root`, of a tokenizer for the training text and the models of these configs.

    An experiment's earlier runs keep theirs, wherever the text has been moved to.
    """
    if "://" in root:
        raise MetalmError("train_tokenizer needs a local trainer.default_root_dir.")
    settings = [config.config.model.init_args for config in configs]
    if any(model.get("name_or_path") and model.get("pretrained", True) for model in settings):
        raise MetalmError(
            "A pretrained model needs its own tokenizer. Remove train_tokenizer, or set model.pretrained=false."
        )
    trained = [path for path in Path(root).glob(f"tokenizer-{size}-*") if path.is_dir()]
    if has_runs and len(trained) == 1:
        return trained[0]
    sources = []
    with tempfile.TemporaryDirectory() as downloads:
        for origin in spec.origins("train"):
            source, excluded = origin.corpus.source, origin.excluded_sources
            shards = list_shards(source, spec.read, "train", Path(downloads), spec.max_documents, excluded)
            shard_digests = [shard.digest for shard in shards]
            sources.append([shard_digests, origin.where])
    corpus = spec.origins("train")[0].corpus
    folder = Path(root, f"tokenizer-{size}-{digest_of([sources, corpus.settings(), spec.max_documents])[:8]}")
    train_tokenizer(_texts(spec), size, folder)
    return folder


def train_tokenizer(texts: Iterable[str], size: int, folder: Path) -> None:
    """Write a byte-level BPE tokenizer of up to `size` tokens to `folder`, unless it is there."""
    from transformers import PreTrainedTokenizerFast

    require_at_least("train_tokenizer", size, 257)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(folder):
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
            tqdm(texts, "Training a tokenizer", unit=" documents", delay=1, disable=None), trainer
        )
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=_END, eos_token=_END, pad_token=_END)
        with explaining_disks(str(folder)), atomic_write(folder) as partial:
            tokenizer.save_pretrained(partial)


def _texts(spec: DataSpec) -> Iterator[str]:
    """Each source of a mixture has the same share of the limit."""
    origins = spec.origins("train")
    for origin in origins:
        characters = 0
        for text in _source_texts(origin, spec):
            if characters > _MAX_CHARACTERS / len(origins):
                break
            yield text
            characters += len(text)


def _source_texts(origin: Origin, spec: DataSpec) -> Iterator[str]:
    corpus = origin.corpus
    records = read_records(corpus.source, corpus.options, expected=corpus.text_fields, excluded=origin.excluded_sources)
    for record in itertools.islice(records, spec.max_documents):
        # Bad records are reported when the store is built.
        with contextlib.suppress(RecordError, AmbiguousDate):
            if isinstance(record, Record) and passes_filter(record.fields, origin.where, spec.metadata):
                yield corpus.texts(record.fields).first
