"""The work on one shard. A job is idempotent, and commits each store by a rename, so it may run anywhere, or twice."""

import contextlib
import dataclasses
import functools
import gc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from datamodules.errors import MetalmError, log
from datamodules.metadata.config import MetadataConfig
from datamodules.metadata.formats import MetadataFormat, register_format
from datamodules.metadata.transforms import Where
from datamodules.read.options import ReadOptions
from datamodules.read.shards import Shard, digest_of, divide
from datamodules.store.arrays import Store, StoreWriter, building, find_store
from datamodules.store.cache import writing
from datamodules.store.cutting import Affixes, Policy, StoredMetadata, build_examples
from datamodules.store.examples import HashRange
from datamodules.store.metadata import MetadataManifest, MetadataWriter, TokenisedBlock
from datamodules.store.text import BadRecords, Corpus, StoredText, TextWriter, document_blocks
from datamodules.store.tokenising import Encoder, TextTokenizer, TokenizersDisagree

FindStore = Callable[[Path], Store | None]


class IndexManifest(NamedTuple):
    divisions: Sequence[Sequence[Any]]  # Each part's digest, size and `Part`.


class _EncoderManifest(NamedTuple):
    arguments: list[Any]


@dataclass(frozen=True, kw_only=True)
class IndexJob:
    """Read a listed shard through, and store the digests of its parts. The key covers its files' sizes and times."""

    cache: Path
    key: str
    shard: Shard
    options: ReadOptions
    expected: list[str]
    split_large: bool

    @property
    def folders(self) -> list[Path]:
        return [self.cache / f"{self.key}-index"]

    def is_finished(self, find: FindStore) -> bool:
        return find(self.folders[0]) is not None

    def run(self) -> None:
        (folder,) = self.folders
        with writing(self.cache, self.key):
            if find_store(folder) is None:
                with self.shard.unchanged():
                    divisions = divide(self.shard, self.options, self.expected, self.split_large)
                with building(folder, self.shard.names[0]) as writer:
                    writer.record(IndexManifest(divisions))


class MetadataPlan(NamedTuple):
    """One format of a source's metadata."""

    key: str  # A digest of everything that its store depends on, except the shard.
    config: MetadataConfig
    date_orders: Mapping[str, str]
    has_examples: bool  # False for a format that is only in `matched_with`: the cuts just leave space for it.


@dataclass(frozen=True, kw_only=True)
class ShardJob:
    """Tokenise a shard, write its metadata in each format, and cut it into examples. Finished stores are kept."""

    cache: Path
    key: str  # A digest of the shard's content, how it is read, and the tokenizer.
    shard: Shard
    corpus: Corpus
    encoder: Encoder | Path  # Another process gets the folder of `save_encoder`.
    plans: tuple[MetadataPlan, ...]
    custom_formats: Mapping[str, MetadataFormat]
    where: Where
    limit: int | None
    stop_at_bad_records: bool
    policy: Policy
    hashes: HashRange
    siblings: tuple["ShardJob", ...] = ()  # Jobs with the same key, which share this one's pass over the records.

    @functools.cached_property
    def text_folder(self) -> Path:
        return self.cache / f"{self.key}-text"

    @functools.cached_property
    def metadata_folders(self) -> list[Path]:
        return [self.cache / f"{self.key}-metadata-{plan.key}" for plan in self.plans]

    @functools.cached_property
    def examples_folders(self) -> dict[int, Path]:
        """By the index of the plan."""
        shared = [sorted(plan.key for plan in self.plans), repr(self.policy), self.hashes]
        return {
            index: self.cache / f"{self.key}-examples-{digest_of([plan.key, shared])}"
            for index, plan in enumerate(self.plans)
            if plan.has_examples
        }

    @property
    def folders(self) -> list[Path]:
        return [self.text_folder, *self.metadata_folders, *self.examples_folders.values()]

    @property
    def other_fields(self) -> list[str]:
        """The fields that are looked up beside the texts."""
        filtered = [field for field, _ in self.where]
        names = [plan.config.paths.get(key, key) for plan in self.plans for key in (*plan.config.keys, *filtered)]
        return list(dict.fromkeys(names))

    def is_finished(self, find: FindStore) -> bool:
        """Whether all its stores are there, and each was made from those that are beside it now."""
        return (
            find(self.text_folder) is not None
            and all(_is_made_from(folder, [self.text_folder], find) for folder in self.metadata_folders)
            and all(_is_made_from(folder, self._cut_from, find) for folder in self.examples_folders.values())
        )

    @property
    def _cut_from(self) -> list[Path]:
        return [self.text_folder, *sorted(self.metadata_folders)]

    def run(self) -> None:
        encoder = self.encoder if isinstance(self.encoder, Encoder) else _load_encoder(self.encoder)
        for key, metadata_format in self.custom_formats.items():
            register_format(key, metadata_format)
        with writing(self.cache, self.key), _without_garbage_collection():
            try:
                self._tokenise(TextTokenizer(encoder, allow_fast=True, shard_bytes=self.shard.size))
            except TokenizersDisagree as cause:
                log.warning("%s: fastokens is not used, because it is unlike transformers: %s.", self._name, cause)
                self._tokenise(TextTokenizer(encoder, allow_fast=False))
            for job in (self, *self.siblings):
                job._cut(encoder)

    @property
    def _name(self) -> str:
        return self.shard.names[0]

    def _tokenise(self, tokenizer: TextTokenizer) -> None:
        """One pass over the records serves the text, and every format and filter that is missing."""
        stored = find_store(self.text_folder)
        missing = {
            folder: (plan, job.where)
            for job in (self, *self.siblings)
            for plan, folder in zip(job.plans, job.metadata_folders, strict=True)
            if not _is_made_from(folder, [self.text_folder], find_store)
        }
        if stored and not missing:
            return
        with contextlib.ExitStack() as stack:
            writers: dict[StoreWriter, MetadataWriter] = {}
            for folder, (plan, where) in missing.items():
                writer = stack.enter_context(building(folder, self._name))
                bad = BadRecords(self.shard, writer.folder, self.stop_at_bad_records)
                writers[writer] = MetadataWriter(
                    writer,
                    tokenizer,
                    self.shard,
                    bad,
                    config=plan.config,
                    where=where,
                    date_orders=plan.date_orders,
                    keeps_texts=self.corpus.keeps_value_texts,
                )
            if stored:
                text = StoredText(stored, self._name)
                self._read(text, BadRecords(self.shard, None, stop=False), list(writers.values()))
            else:
                self._build_text(tokenizer, list(writers.values()))
            text_digest = Store(self.text_folder).digest
            for writer, metadata_writer in writers.items():
                metadata_writer.finish()
                writer.made_from = [text_digest]

    def _build_text(self, tokenizer: TextTokenizer, writers: list[MetadataWriter]) -> None:
        with building(self.text_folder, self._name) as store:
            bad = BadRecords(self.shard, store.folder, self.stop_at_bad_records)
            text = self.corpus.writer_class()(self.corpus, store, tokenizer, self.shard, bad)
            text.finish(self._read(text, bad, writers))

    def _read(self, text: TextWriter | StoredText, bad: BadRecords, writers: list[MetadataWriter]) -> Counter[str]:
        counts: Counter[str] = Counter()
        fields = dict.fromkeys(field for job in (self, *self.siblings) for field in job.other_fields)
        in_a_worker = isinstance(self.encoder, Path)
        disable = True if in_a_worker else None  # With None, tqdm shows the bar only on a terminal.
        with (
            self.shard.unchanged(),
            tqdm(desc="Preparing", unit=" documents", delay=2, leave=False, disable=disable) as bar,
        ):
            records = self.corpus.records(self.shard, list(fields))
            for block in document_blocks(self.corpus, records, self.limit, bad, counts):
                tokenised = TokenisedBlock(text.tokenise(block))
                for writer in writers:
                    writer.write(tokenised)
                bar.update(len(block))
        return counts

    def _cut(self, encoder: Encoder) -> None:
        text = Store(self.text_folder)
        formats = [
            StoredMetadata(Store(folder), Affixes(encoder, plan.config, self.policy.affix_cap))
            for plan, folder in zip(self.plans, self.metadata_folders, strict=True)
        ]
        text_checksums = {tuple(format.metadata.manifest(MetadataManifest).checksums["text"]) for format in formats}
        if len(text_checksums) > 1:
            raise MetalmError(
                f"{self._name}: the matched metadata settings skip different bad records. Mend or remove those records."
            )
        for index, folder in self.examples_folders.items():
            if not _is_made_from(folder, self._cut_from, find_store):
                with building(folder, self._name) as writer:
                    writer.made_from = [Store(source).digest for source in self._cut_from]
                    own_first = [formats[index], *formats[:index], *formats[index + 1 :]]
                    build_examples(writer, text, own_first, self.policy, self.hashes, encoder)

    def portable(self, saved_encoder: Path) -> "ShardJob":
        siblings = tuple(job.portable(saved_encoder) for job in self.siblings)
        return dataclasses.replace(self, encoder=saved_encoder, siblings=siblings)


def _is_made_from(folder: Path, sources: list[Path], find: FindStore) -> bool:
    store = find(folder)
    return store is not None and store.made_from == [source and source.digest for source in map(find, sources)]


def save_encoder(encoder: Encoder, cache: Path, key: str) -> Path:
    """A tokenizer may have megabytes, which are better written once than sent with each job."""
    folder = cache / f"{key}-tokenizer"
    with writing(cache, key):
        if find_store(folder) is None:
            with building(folder, "(tokenizers)") as writer:
                arguments = [
                    encoder.definition,
                    encoder.markers,
                    encoder.size,
                    encoder.unknown_id,
                    encoder.target_definition,
                ]
                writer.record(_EncoderManifest(arguments))
    return folder


@functools.lru_cache(maxsize=2)
def _load_encoder(folder: Path) -> Encoder:
    store = find_store(folder)
    if store is None:
        raise MetalmError(f"A worker cannot see {folder}. Set data.cache_dir to a folder that all workers share.")
    return Encoder(*store.manifest(_EncoderManifest).arguments)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Spans are many small objects without cycles, and each collection would walk them all for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
