"""`prepare` gives a split: it has the stores built, holds documents out, and checks the result.

Two other passes over the stores follow it here: for scored documents that are trained on too, and for the characters
that a tokenizer lacks.
"""

import dataclasses
import functools
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from datamodules.batching.assembly import Assembled, Assembler
from datamodules.errors import MetalmError, log
from datamodules.metadata.config import MetadataConfig, format_settings
from datamodules.read.records import Record
from datamodules.spec import SPLITS, DataSpec
from datamodules.store.builder import Origin, PreparedShard, PreparedSource, Recipe, StoreBuilder, all_shards
from datamodules.store.cache import cache_folder, local_folder
from datamodules.store.characters import CharacterCorpus, CharacterManifest
from datamodules.store.checks import Account, empty_filter_error, missing_key, reading_counts, refuse_spans
from datamodules.store.cutting import Affixes, PinnedCuts, Policy, format_digest
from datamodules.store.examples import (
    ExampleTable,
    HashRange,
    Indices,
    ShardStores,
    capped_edge,
    count_below,
    holdout_edge,
    is_far_from_share,
    metadata_digest,
    nominal_edge,
)
from datamodules.store.text import TextManifest
from datamodules.store.tokenising import Encoder
from datamodules.store.vocabulary import Vocabulary, lacking_characters, layout_in, may_lack_characters

# A document's number has its place in its source in the low bits, and a hash of the source's name above them.
_PLACE_BITS = 36
_NAME_BITS = 26
_LENGTH_CLASSES = 4


class Documents(NamedTuple):
    """The documents of a split, in order."""

    source: np.ndarray  # An index into the split's `source_names`.
    number: np.ndarray  # As in the table of examples.
    record: np.ndarray  # Its place among its source's records, from 0.
    hash: np.ndarray  # 64 bits, of its text.


class Split:
    """The examples of `train`, `validation` or `test`. Stages that write metadata differently have a table each."""

    def __init__(self, name: str, spec: DataSpec, vocabulary: Vocabulary, sources: Sequence[PreparedSource]) -> None:
        self.name = name
        self.spec = spec
        self.sources = sources
        self.source_names = [source.origin.name for source in sources]
        self.is_held_out = name == "validation" and spec.holds_out
        self._vocabulary = vocabulary
        formats = _formats(spec, "train" if self.is_held_out else name)
        self._formats = [format_settings(config) for config in formats]
        self._tables = [self._table(index, len(config.keys)) for index, config in enumerate(formats)]
        self.table = self._tables[0]

    def __len__(self) -> int:
        return len(self.table)

    def assembler(self, config: MetadataConfig, weights: Sequence[float] | None = None) -> Assembler:
        """For the spec's metadata settings, or for a stage's."""
        table = self._tables[self._formats.index(format_settings(config))]
        table = table if weights is None else table.weighted(weights)
        job = self.sources[0].shards[0].job
        assert isinstance(job.encoder, Encoder)
        affixes = Affixes(job.encoder, config, job.policy.affix_cap)  # As they were when the rows were measured.
        return self.spec.assembler(table, affixes, self._vocabulary, config)

    def assemble(self, indices: Indices) -> Assembled:
        """These examples, end to end, with the draws of the first epoch."""
        return self._first_assembler.assemble(self.table[indices])

    @functools.cached_property
    def _first_assembler(self) -> Assembler:
        return self.assembler(self.spec.written_metadata)

    def documents(self) -> Documents:
        parts = []
        first_records = (first for source in self.sources for first in _first_records(source.shards))
        for shard, first_record in zip(self.table.shards, first_records, strict=True):
            in_metadata_store = shard.examples["documents"]
            in_text_store = shard.in_text_store
            part = Documents(
                source=np.full(len(in_metadata_store), shard.source),
                number=shard.first_number + in_metadata_store,
                record=first_record + shard.text["record"][in_text_store],
                hash=shard.text["hash"][in_text_store],
            )
            parts.append(part)
        return Documents(*map(np.concatenate, zip(*parts, strict=True)))

    def records(self, fields: Sequence[str] = ()) -> Iterator[Record]:
        """Read the record of each document again. `fields` are those that the caller will look up."""
        jobs = [(source.origin.corpus, shard.job) for source in self.sources for shard in source.shards]
        for (corpus, job), stores in zip(jobs, self.table.shards, strict=True):
            wanted = set(stores.text["record"][stores.in_text_store].tolist())
            last_wanted = max(wanted, default=-1)
            records = corpus.records(job.shard, [*job.other_fields, *fields])
            for number, record in enumerate(itertools.islice(records, last_wanted + 1)):
                if number in wanted and isinstance(record, Record):
                    place = job.shard.stored_place(record.place)
                    yield Record(job.shard.locate(place), record.fields)

    @property
    def record_count(self) -> int:
        """How many records were read, whether or not they gave a document."""
        return sum(shard.text.manifest(TextManifest).records for shard in self.table.shards)

    def digests(self) -> dict[str, str]:
        """Hashes of the content, named for an error message. They survive moving the source, or sharding it anew."""
        digests = self.spec.digests(self.table, self._vocabulary)
        if self.spec.order > 1:
            digests["metadata"] += "".join(map(metadata_digest, self._tables[1:]))
        return digests

    def summary(self) -> dict[str, Any]:
        """Counts for `metalm inspect`."""
        account = Account(all_shards(self.sources), self.is_held_out)
        coverage = dict(zip(self.spec.metadata.keys, account.coverage(), strict=True))
        return self.spec.summary(account) | {"coverage": coverage}

    def notes(self) -> list[str]:
        """What was skipped, dropped or cut, a sentence each."""
        return self.spec.notes(Account(all_shards(self.sources), self.is_held_out))

    def _table(self, format_index: int, keys: int) -> ExampleTable:
        stores = []
        for source, (origin, shards) in enumerate(self.sources):
            name_hash = zlib.crc32(origin.name.encode()) % 2**_NAME_BITS
            number = name_hash << _PLACE_BITS
            for shard in shards:
                metadata = shard.metadata[format_index]
                stores.append(ShardStores(shard.text, metadata, shard.examples[format_index], source, number))
                number += metadata.length("document")
        return ExampleTable(stores, keys)


def _first_records(shards: Sequence[PreparedShard]) -> list[int]:
    """For each shard, how many of its source's records come before it."""
    counts = [shard.text.manifest(TextManifest).records for shard in shards]
    return np.cumsum([0, *counts[:-1]]).tolist()


def prepare(
    spec: DataSpec, role: str, vocabulary: Vocabulary | None = None, builder: StoreBuilder | None = None
) -> Split | None:
    """The split `train`, `validation` or `test`, or None if the spec has no such split.

    The default `vocabulary` is that of `spec.tokenizer`, as it would be for training. A `Pipeline` passes the model's,
    and one `builder` for all splits, so that each source is listed once.
    """
    vocabulary = vocabulary or _training_vocabulary(spec)
    builder = builder or StoreBuilder(cache_folder(spec.cache_dir), spec.encoder(vocabulary))
    is_held_out = role == "validation" and spec.holds_out
    source_role = "train" if is_held_out else role
    if spec.source(source_role) is None:
        return None
    if is_held_out and spec.seen_by_model and not spec.seen_by_model.held_out:
        raise MetalmError("The model held nothing out, so it may have seen these documents. Set data.validation.")
    sources = built_sources(spec, source_role, vocabulary, builder)
    if source_role == "train" and spec.holds_out:
        hold_out = choose_hold_out(spec, sources)
        if is_held_out:
            _report_hold_out(spec, sources, hold_out.edge)
        ranges = hold_out.scored if is_held_out else hold_out.trained
        sources = builder.recut(sources, _policy(spec, role, vocabulary), ranges)
    split = Split(role, spec, vocabulary, sources)
    if not is_held_out:
        for origin, shards in sources:
            counts = Account(shards).counts
            if not counts["examples"]:
                raise MetalmError(f"{origin.setting} {spec.why_no_examples(counts)}")
        spec.check_examples(sources, split.table, vocabulary)
    return split if len(split) else None


def built_sources(spec: DataSpec, role: str, vocabulary: Vocabulary, builder: StoreBuilder) -> list[PreparedSource]:
    """A role's sources, tokenised and checked, before any document is held out."""
    if role in builder.built:
        return builder.built[role]
    recipe = _recipe(spec, role, vocabulary)
    sources = builder.build(_origins(spec, role, vocabulary), recipe)
    for origin, shards in sources:
        counts = reading_counts(shards)
        if not counts["documents"] and counts["filtered_out"]:
            raise empty_filter_error(origin, shards, counts["filtered_out"])
        if not counts["documents"]:
            raise MetalmError(f"{origin.setting} {spec.why_no_documents(origin.corpus, counts)}")
    if error := missing_key(sources, _distinct([*recipe.formats, *recipe.matched])):
        if "metadata" in spec.inherited:
            # The keys are the model's, not the user's. Records may lack them, as they may in training.
            log.info(f"data.{role} has no values for some of the model's metadata keys, so it is used without them.")
        elif role == "train" or spec.source("train") is None:
            raise error
        else:
            # A small validation set may lack a rare key, if the training data has it.
            built_sources(spec, "train", vocabulary, builder)
    if not spec.takes_tags:
        refuse_spans(sources)
    builder.built[role] = sources
    return sources


def prepare_part(spec: DataSpec, vocabulary: Vocabulary, builder: StoreBuilder, part: int, parts: int) -> None:
    """Build the share of all roles' shards that falls to one member of a job array."""
    for role in SPLITS:
        builder.build_part(_origins(spec, role, vocabulary), _recipe(spec, role, vocabulary), part, parts)


def _origins(spec: DataSpec, role: str, vocabulary: Vocabulary) -> list[Origin]:
    return [
        dataclasses.replace(origin, corpus=spec.for_vocabulary(origin.corpus, vocabulary))
        for origin in spec.origins(role)
    ]


def _recipe(spec: DataSpec, role: str, vocabulary: Vocabulary) -> Recipe:
    held_out = spec.validation_fraction if role == "train" and spec.holds_out else 0
    return Recipe(
        formats=_formats(spec, role),
        matched=spec.matched_with,
        policy=_policy(spec, role, vocabulary),
        # The exact edge of the hold-out is known only once all shards are read. If it differs, they are cut again.
        hashes=HashRange(low=nominal_edge(held_out)),
        max_documents=spec.max_documents,
        stop_at_bad_records=spec.on_bad_record == "error",
    )


def _policy(spec: DataSpec, role: str, vocabulary: Vocabulary) -> Policy:
    policy = spec.policy(vocabulary, role)
    if not has_unpinned_format(spec):
        return policy
    return PinnedCuts(policy, tuple(sorted(set(map(format_digest, spec.matched_with)))))


def has_unpinned_format(spec: DataSpec) -> bool:
    """Whether this is the data of an arm that writes metadata in a way that its experiment left no space for."""
    pinned = set(map(format_digest, spec.matched_with))
    return spec.pinned and any(format_digest(config) not in pinned for config in _formats(spec, "train"))


def _formats(spec: DataSpec, role: str) -> list[MetadataConfig]:
    """The ways in which a role's metadata is written. The first is the spec's own."""
    in_stages = [stage.metadata for stage in spec.stage_settings()] if role == "train" else []
    return _distinct([spec.written_metadata, *in_stages])


def _distinct(configs: Sequence[MetadataConfig]) -> list[MetadataConfig]:
    """The first of each format."""
    formats = [format_settings(config) for config in configs]
    return [config for index, config in enumerate(configs) if formats.index(formats[index]) == index]


class HoldOut(NamedTuple):
    edge: int  # Documents with a hash below this are held out, unless that gives more than `max_held_out`.
    scored: list[HashRange]  # For each source.
    trained: list[HashRange]


def choose_hold_out(spec: DataSpec, sources: Sequence[PreparedSource]) -> HoldOut:
    """Divide the training sources by a hash of each text, so that copies of a text are never on both sides."""
    by_source = [_sorted_hashes(source.shards) for source in sources]
    seen = spec.seen_by_model
    fraction = min(spec.validation_fraction, seen.held_out) if seen else spec.validation_fraction
    edge = holdout_edge([hashes for by_shard in by_source for hashes in by_shard], fraction)
    cap = spec.max_held_out if spec.order > 1 else None
    edges = [capped_edge(by_shard, edge, cap) if cap else edge for by_shard in by_source]
    if seen and seen.held_out_by_source:
        unseen = [nominal_edge(seen.unseen_share(source.origin.name)) for source in sources]
        edges = list(map(min, edges, unseen))
    # A run of order 2 also keeps out of training what `max_held_out` leaves unscored.
    trained = [HashRange(low=capped if spec.order > 2 else edge) for capped in edges]
    return HoldOut(edge, [HashRange(high=capped) for capped in edges], trained)


def _sorted_hashes(shards: Sequence[PreparedShard]) -> list[np.ndarray]:
    return [shard.metadata[0]["sorted_hash"] for shard in shards]


def _report_hold_out(spec: DataSpec, sources: Sequence[PreparedSource], edge: int) -> None:
    fraction = spec.validation_fraction
    for origin, shards in sources:
        hashes = _sorted_hashes(shards)
        held = count_below(hashes, edge)
        documents = sum(map(len, hashes))
        if not held and origin.name:
            log.info(f"{origin.setting}: none of its {documents:,} documents is held out, so it is not validated.")
        elif is_far_from_share(held, documents, fraction):
            log.info(
                f"{origin.setting}: {held:,} of {documents:,} documents are held out, which is far from "
                f"data.validation_fraction ({fraction:g}), because all copies of a text go to one "
                "side. Remove the copies, or set data.validation."
            )


class ScoredExamples(NamedTuple):
    by_source: list[np.ndarray]  # The indices of each source's examples that are scored.
    notes: list[str]


def without_documents(split: Split, numbers: Sequence[int] | np.ndarray) -> ScoredExamples:
    """All of a split but the documents with these numbers."""
    ranges = map(split.table.source_range, range(len(split.sources)))
    by_source = [np.arange(indices.start, indices.stop) for indices in ranges]
    if len(numbers):
        by_source = [indices[~np.isin(split.table[indices]["number"], numbers)] for indices in by_source]
    return ScoredExamples(by_source, [])


def thinned(split: Split, scored: ScoredExamples, rows: int) -> ScoredExamples:
    """Evenly spaced examples of each source, which together fill about so many rows."""
    all_rows: float = sum(map(len, scored.by_source))
    if split.spec.rows == "packed":
        all_rows *= split.table.total("full_tokens") / len(split) / split.spec.seq_len
    share = min(rows / all_rows, 1)
    by_source = []
    for indices in scored.by_source:
        # Full chunks and short last ones often alternate, and a stride through the file could meet only one sort.
        lengths = split.table[indices]["text_tokens"] * _LENGTH_CLASSES // split.spec.seq_len
        ordered = indices[np.argsort(lengths, kind="stable")]
        count = math.ceil(share * len(indices))
        by_source.append(np.sort(ordered[(2 * np.arange(count) + 1) * len(indices) // max(2 * count, 1)]))
    return scored._replace(by_source=by_source)


def without_copies(split: Split, train: Split) -> ScoredExamples:
    """All of a split but the documents that `train` has. A source that is named for both is scored whole."""
    documents = split.documents()
    is_copy = np.isin(documents.number, trained_copies(split, train))
    notes = []
    for source, (origin, _) in enumerate(split.sources):
        in_source = documents.source == source
        copies = np.count_nonzero(is_copy & in_source)
        if not copies:
            continue
        if not split.is_held_out and _is_trained_on(split.sources[source], train):
            is_copy[in_source] = False
            notes.append(f"{origin.setting} is the training data itself, so its score says nothing of other text.")
        elif not split.is_held_out and copies == in_source.sum():
            raise MetalmError(
                f"Every document of {origin.setting} is in the training data too. Give text that is not trained on, "
                "or, to score the training text on purpose, the same source for both. "
                "If the model was not trained on data.train, leave that out."
            )
        else:
            notes.append(
                f"{copies:,} of the {in_source.sum():,} documents of {origin.setting} are trained on too, "
                "so they are not scored."
            )
    return without_documents(split, documents.number[is_copy])._replace(notes=notes)


def trained_copies(scored: Split, train: Split) -> np.ndarray:
    """The numbers of the documents of `scored` that `train` has. Near copies are not found.

    Each is looked up in each shard's sorted hashes, so the training data is not read through.
    """
    documents = scored.documents()
    is_copy = np.zeros(len(documents.number), bool)
    by_shard = [shard.in_text_store for shard in scored.table.shards]
    shard_of = np.repeat(np.arange(len(by_shard)), [len(indices) for indices in by_shard])
    in_text_store = np.concatenate(by_shard)
    copy_key = scored.spec.copy_key
    for shard in train.table.shards:
        for index, trained in _same_hashes(documents.hash, shard):
            key = copy_key(scored.table.shards[shard_of[index]].text, in_text_store[index])
            is_copy[index] |= any(copy_key(shard.text, document) == key for document in trained)
    return documents.number[is_copy]


def _is_trained_on(scored: PreparedSource, train: Split) -> bool:
    """Whether one of the scored split's sources is, with its filter, a source of the training data."""

    def content(source: PreparedSource) -> tuple[list[str], str]:
        return [shard.job.shard.digest for shard in source.shards], repr(source.origin.where)

    return content(scored) in map(content, train.sources)


def _same_hashes(hashes: np.ndarray, shard: ShardStores) -> Iterator[tuple[int, np.ndarray]]:
    """Each index into `hashes` that the shard has examples for, with the indices of those in its text store."""
    in_split = shard.examples["documents"]
    tops = (hashes >> np.uint64(32)).astype(np.uint32)
    starts = shard.metadata["sorted_hash"].searchsorted(tops, side="left")
    stops = shard.metadata["sorted_hash"].searchsorted(tops, side="right")
    for index in np.flatnonzero(starts < stops).tolist():
        candidates = shard.metadata["hash_order"][starts[index] : stops[index]]
        is_in_split = in_split.searchsorted(candidates, side="left") < in_split.searchsorted(candidates, side="right")
        in_text_store = shard.metadata["document"][candidates[is_in_split]]
        same = in_text_store[shard.text["hash"][in_text_store] == hashes[index]]
        if len(same):
            yield index, same


def _training_vocabulary(spec: DataSpec) -> Vocabulary:
    loaded = Vocabulary(local_folder(spec.tokenizer), spec.metadata.special_tokens, spec.languages)
    return loaded.extended(spec.whole_tokens(loaded), characters_to_add(spec, loaded))


def characters_to_add(
    spec: DataSpec, vocabulary: Vocabulary, executor: Executor | None = None, part: tuple[int, int] | None = None
) -> list[str]:
    """As `data.add_characters` asks. Nothing is read for a tokenizer that can write any text."""
    is_asked_for = spec.order >= 3 if spec.add_characters is None else spec.add_characters
    if not is_asked_for or spec.source("train") is None or not may_lack_characters(vocabulary):
        return []
    # Before order 3, neither metadata nor line breaks counted.
    in_use = [stage.metadata for stage in spec.stage_settings()] if spec.order >= 3 else [MetadataConfig()]
    formats = list({repr(format_settings(config)): config for config in in_use}.values())
    if spec.text_uses == ("ignored", "ignored") and not any(config.keys or config.prefix_start for config in formats):
        return []
    whole_tokens = spec.whole_tokens(vocabulary)
    origins = [_scanning(origin, spec, formats, whole_tokens) for origin in spec.origins("train")]
    recipe = dataclasses.replace(_recipe(spec, "train", vocabulary), formats=formats, matched=(), hashes=HashRange())
    builder = StoreBuilder(cache_folder(spec.cache_dir), vocabulary, executor)
    if part is not None:
        # A job of an array needs every shard's characters. It reads its own share first, while the others read theirs.
        builder.build_part(origins, recipe, *part)
    shards = all_shards(builder.build(origins, recipe))
    characters = {character for shard in shards for character in shard.text.manifest(CharacterManifest).characters}
    for text in (text for config in formats for text in _fixed_texts(config)):
        for token in whole_tokens:
            text = text.replace(token, "")
        characters.update(text, layout_in(text))
    return [each for each in lacking_characters(vocabulary, characters) if spec.order >= 3 or not each.isspace()]


def _scanning(origin: Origin, spec: DataSpec, formats: list[MetadataConfig], whole_tokens: list[str]) -> Origin:
    scanned = origin.corpus
    corpus = CharacterCorpus(
        source=scanned.source,
        role=scanned.role,
        options=scanned.options,
        aligned=scanned.aligned,
        # A shard's job carries this corpus, which must not bring all of the source along.
        scanned=scanned if scanned.aligned else dataclasses.replace(scanned, source=[]),
        uses=spec.text_uses,
        formats=formats,
        where=origin.where,
        whole_tokens=whole_tokens,
    )
    return dataclasses.replace(origin, corpus=corpus)


def _fixed_texts(config: MetadataConfig) -> list[str]:
    """What a format writes between the labels and values of records."""
    texts = [config.prefix_start, config.prefix_end] if config.keys or config.prefix_start else []
    if len(config.keys) > 1:
        texts.append(config.separator)
    if config.suffix_keys:
        texts.append(config.suffix_start)
    if config.announce:
        texts += [config.announce_markers.get(key, key) for key in config.keys]
    return texts
