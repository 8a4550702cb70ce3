"""Write one shard's part of the table of examples. A task's policy says how documents become examples.

Arrays of the store:

    table                        the rows, as bytes
    documents                    the documents of this split, as indices into the metadata store
    text_length_counts           how many examples have each number of text tokens
    shapes, shape_counts         the distinct pairs of full length and target length, rounded up, and how many have each
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np

from datamodules.metadata.config import MetadataConfig, format_settings
from datamodules.metadata.formats import Entry, Prefix
from datamodules.read.shards import digest_of
from datamodules.store.arrays import Checksum, Store, StoreWriter, stored_text
from datamodules.store.examples import ExamplesManifest, HashRange, stored_columns
from datamodules.store.metadata import GLOBAL, LOCAL
from datamodules.store.tokenising import Encoder

LongExamples = Literal["cut", "skip"]

LISTED_PLACES = 5

SHAPE_MULTIPLE = 8
_BLOCK = 8192

LongDocuments = Literal["chunk", "sentences", "first"]


class Shown(NamedTuple):
    """Which metadata each of n examples has."""

    keys: np.ndarray | bool = True  # [n, K]
    any: np.ndarray | bool = True  # [n]: whether it has a prefix that is the same for all.


EVERYTHING = Shown()


class AffixLengths(NamedTuple):
    """For n examples and K keys."""

    entries: np.ndarray  # [n, K]: the tokens that each key gets, after the cap.
    first: np.ndarray  # [n, K]: whether the key opens the prefix or the suffix.
    end: np.ndarray  # [n]: the tokens that close the prefix.
    capped: np.ndarray  # [n]: whether the cap cut anything.

    @property
    def total(self) -> np.ndarray:
        return self.entries.sum(axis=1) + self.end


class Affixes:
    """A `Prefix` in tokens. An entry is a head (separator and label, or an announcement) and a stored value.

    Heads are tokenised both as the first entry and as a later one, so any subset of keys reads naturally.
    The methods take rows of the table of examples, and read their `presence` and `value_lengths`.
    """

    def __init__(self, encoder: Encoder, config: MetadataConfig, cap: int) -> None:
        self.prefix = prefix = Prefix(config)
        self.cap = cap
        self.width = len(config.keys)
        self.in_suffix = np.array([entry.in_suffix for entry in prefix.entries], bool)
        self._order = np.argsort(self.in_suffix, kind="stable")
        self.config = config
        self._announce = config.announce
        # Indexed by the key, then by its presence (MISSING, GLOBAL or LOCAL), then by whether it is the first entry.
        self.heads = [self._heads(entry, encoder) for entry in prefix.entries]
        lengths = [len(head) for key in self.heads for presence in key for head in presence]
        self._head_lengths = np.array(lengths, np.int64).reshape(self.width, 3, 2)
        self.end = np.concatenate(
            encoder.encode_markup([prefix.constant, prefix.end]), dtype=np.int64, casting="unsafe"
        )
        self.slack = self._slack()

    def lengths(self, examples: np.ndarray, shown: Shown = EVERYTHING) -> AffixLengths:
        presence = examples["presence"]
        written = shown.keys & ((presence == GLOBAL) | ((presence == LOCAL) & self._announce))
        before = written & ~self.in_suffix
        after = written & self.in_suffix
        opens_prefix = before & (before.cumsum(axis=1) == 1)
        opens_suffix = after & (after.cumsum(axis=1) == 1)
        first = opens_prefix | opens_suffix
        heads = self._head_lengths[np.arange(self.width), presence, first.astype(np.int8)]
        entries = written * (heads + examples["value_lengths"])
        has_prefix = before.any(axis=1) | (self.prefix.is_constant & shown.any)
        end = has_prefix * min(len(self.end), self.cap)
        capped = entries.sum(axis=1) + has_prefix * len(self.end) > self.cap
        if capped.any():
            # The end of the prefix survives a cap, so that the model can tell where the text starts.
            reached = np.minimum(entries[:, self._order].cumsum(axis=1), (self.cap - end)[:, None])
            entries[:, self._order] = np.diff(reached, axis=1, prepend=0)
        return AffixLengths(entries, first, end, capped)

    def budget(self, examples: np.ndarray, shown: Shown = EVERYTHING) -> np.ndarray:
        """The tokens to set aside: enough for these keys, and for any subset of them."""
        total = self.lengths(examples, shown).total
        return np.minimum(total + self.slack * (total > 0), self.cap)

    @staticmethod
    def _heads(entry: Entry, encoder: Encoder) -> list[list[np.ndarray]]:
        by_presence = ["", entry.label.removesuffix(entry.spaces), entry.announcement]
        texts = [opener + name for name in by_presence for opener in entry.openers]
        heads = [np.array(head, np.int64) for head in encoder.encode_markup(texts)]
        return [[as_later, as_first] for as_later, as_first in zip(heads[::2], heads[1::2], strict=True)]

    def _slack(self) -> int:
        """Dropping the first key makes the next one first, and with an odd tokenizer that could be longer."""
        written = [GLOBAL, LOCAL] if self._announce else [GLOBAL]
        heads = self._head_lengths[:, written]
        slack = 0
        for group in (heads[self.in_suffix], heads[~self.in_suffix]):
            if len(group) > 1:
                as_later = group[:, :, 0]
                as_first = group[:, :, 1]
                most_gained = (as_first[1:] - as_later[1:]).max()
                least_dropped = as_first[:-1].min()
                slack += max(0, int(most_gained - least_dropped))
        return slack


class StoredMetadata(NamedTuple):
    """A shard's metadata in one format."""

    metadata: Store
    affixes: Affixes


@dataclass
class Tally:
    """What a policy drops, cuts or caps."""

    counts: Counter[str] = field(default_factory=Counter)
    places: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def report(self, name: str, text: Store, documents: Sequence[int] | np.ndarray) -> None:
        """Count these documents of a text store that has the array `place`, and list where the first few are."""
        self.counts[name] += len(documents)
        listed = documents[: LISTED_PLACES - len(self.places[name])]
        self.places[name] += [stored_text(text, "place", document) for document in listed]


class DocumentBlock(NamedTuple):
    """Some documents of a shard."""

    rows: np.ndarray  # One for each, holding all of its text.
    in_text_store: np.ndarray  # Their indices in the text store.
    affix_budget: np.ndarray  # The most tokens that prefix and suffix take in any of the formats.
    text: Store
    formats: Sequence[StoredMetadata]  # The table's own comes first.


class Policy(Protocol):
    """A frozen dataclass, whose fields are part of the store's key."""

    @property
    def affix_cap(self) -> int:
        """The most tokens that prefix and suffix may have together."""

    def examples(self, block: DocumentBlock, encoder: Encoder, tally: Tally) -> np.ndarray:
        """The rows for these documents, in their order."""


def build_examples(
    writer: StoreWriter,
    text: Store,
    formats: Sequence[StoredMetadata],
    policy: Policy,
    hashes: HashRange,
    encoder: Encoder,
) -> None:
    main_format = formats[0]
    tally = Tally(Counter(examples=0))
    coverage = np.zeros(main_format.affixes.width, np.int64)
    text_lengths = np.zeros(1, np.int64)
    shapes: Counter[tuple[int, ...]] = Counter()
    checksum = Checksum()
    shortest = 2**31 - 1
    writer.append("table", [], np.uint8)
    writer.append("documents", [], np.int64)
    for block in _blocks(text, formats, hashes):
        examples = policy.examples(block, encoder, tally)
        documents = block.rows[np.isin(block.rows["document"], examples["document"])]
        writer.append("table", examples.view(np.uint8), np.uint8)
        writer.append("documents", documents["document"], np.int64)

        tally.counts.update(
            documents=len(documents),
            examples=len(examples),
            text_tokens=int(examples["text_tokens"].sum()),
            full_tokens=int(examples["full_length"].sum()),
            capped_prefixes=int(main_format.affixes.lengths(examples).capped.sum()),
        )
        coverage += (documents["presence"] > 0).sum(axis=0)
        length_counts = np.bincount(examples["stop"] - examples["start"], minlength=len(text_lengths))
        length_counts[: len(text_lengths)] += text_lengths
        text_lengths = length_counts
        full_lengths = _rounded_up(examples["full_length"]).tolist()
        target_lengths = _rounded_up(examples["target_length"]).tolist()
        shapes.update(zip(full_lengths, target_lengths, strict=True))
        text_hashes = text["hash"][main_format.metadata["document"][examples["document"]]]
        checksum = checksum.add(text_hashes + (examples["start"] + examples["text_tokens"]).astype(np.uint64))
        shortest = int(examples["bare_length"].min(initial=shortest))

    writer.append("text_length_counts", text_lengths, np.int64)
    writer.append("shapes", list(shapes), np.int64)
    writer.append("shape_counts", list(shapes.values()), np.int64)
    writer.record(ExamplesManifest(tally.counts, tally.places, coverage.tolist(), checksum, shortest))


def document_rows(metadata: Store, documents: np.ndarray, keys: int) -> np.ndarray:
    """A row for each of these documents, with what the metadata store says of it."""
    rows = np.zeros(len(documents), stored_columns(keys))
    cells = documents[:, None] * keys + np.arange(keys)
    offsets = metadata["values_offsets"]
    rows["document"] = documents
    rows["presence"] = metadata["presence"][cells]
    rows["value_at"] = offsets[documents * keys]
    rows["value_lengths"] = offsets[cells + 1] - offsets[cells]
    rows["tag_start"] = metadata["tags_offsets"][documents]
    rows["tag_stop"] = rows["tag_start"]
    return rows


def _blocks(text: Store, formats: Sequence[StoredMetadata], hashes: HashRange) -> Iterator[DocumentBlock]:
    main_store = formats[0].metadata
    for first in range(0, main_store.length("document"), _BLOCK):
        candidates = main_store["document"][first : first + _BLOCK]
        chosen = hashes.holds(text["hash"][candidates])
        if not chosen.any():
            continue
        documents = first + np.flatnonzero(chosen)
        in_text_store = candidates[chosen]
        in_each_format = [document_rows(metadata, documents, affixes.width) for metadata, affixes in formats]
        budgets = [format.affixes.budget(rows) for format, rows in zip(formats, in_each_format, strict=True)]
        rows = in_each_format[0]
        rows["text_at"] = text["text_offsets"][in_text_store]
        rows["stop"] = text["text_offsets"][in_text_store + 1] - rows["text_at"]
        rows["bytes"] = text["text_bytes"][in_text_store]
        yield DocumentBlock(rows, in_text_store, np.max(budgets, axis=0), text, formats)


def _rounded_up(lengths: np.ndarray) -> np.ndarray:
    return -(-lengths // SHAPE_MULTIPLE) * SHAPE_MULTIPLE


class _Cuts(NamedTuple):
    """One entry for each chunk."""

    documents: np.ndarray  # Its document's index in the block.
    starts: np.ndarray
    stops: np.ndarray
    tag_budgets: np.ndarray  # The most tag tokens that it has in any format.
    tag_starts: np.ndarray  # Its own tag tokens, counted from its document's first.
    tag_stops: np.ndarray


@dataclass(frozen=True)
class CutPolicy:
    seq_len: int
    long_documents: LongDocuments = "chunk"
    min_last_chunk: int = 0
    end_every_chunk: bool = False  # As encoders expect. Otherwise EOS ends only a document.

    @property
    def affix_cap(self) -> int:
        return self.seq_len // 2

    def examples(self, block: DocumentBlock, encoder: Encoder, tally: Tally) -> np.ndarray:
        lengths = block.rows["stop"].astype(np.int64)
        budgets = self.budgets(block)
        has_tags = any(format.metadata.length("tags") for format in block.formats)
        if has_tags or self.long_documents == "sentences":
            by_document = [self._cut_one(block, index, int(budget), encoder) for index, budget in enumerate(budgets)]
            cuts = _Cuts(*map(np.concatenate, zip(*by_document, strict=True)))
        else:
            cuts = self._cut_evenly(lengths, budgets)
        cuts = self._without_dropped(cuts, lengths, tally)

        chunks = block.rows[cuts.documents]
        chunks["start"] = cuts.starts
        chunks["stop"] = cuts.stops
        chunks["text_at"] += cuts.starts
        chunks["text_tokens"] = cuts.stops - cuts.starts
        chunks["ends"] = self.end_every_chunk | (cuts.stops == lengths[cuts.documents])
        chunks["bare_length"] = 1 + chunks["text_tokens"] + chunks["ends"]
        without_tags = chunks["bare_length"] + block.affix_budget[cuts.documents]
        chunks["full_length"] = np.minimum(without_tags + cuts.tag_budgets, self.seq_len)
        _share_bytes(chunks, cuts.documents, block, encoder)
        if has_tags:
            _add_tags(chunks, cuts, self.seq_len - without_tags, block.formats[0].metadata, tally)
        return chunks

    @property
    def _eos_in_last_chunk_only(self) -> int:
        """The tokens that a document's last chunk needs beyond what `budgets` sets aside in every chunk."""
        return 0 if self.end_every_chunk else 1

    def budgets(self, block: DocumentBlock) -> np.ndarray:
        """For each document, the tokens that a chunk has left for text and tags."""
        special_tokens = 2 if self.end_every_chunk else 1  # BOS, and perhaps EOS.
        return self.seq_len - special_tokens - block.affix_budget

    def _cut_evenly(self, lengths: np.ndarray, budgets: np.ndarray) -> _Cuts:
        """What `cut_points` gives without tags, for all documents at once."""
        needed = lengths + self._eos_in_last_chunk_only
        counts = -(-needed // budgets)
        documents = np.repeat(np.arange(len(lengths)), counts)
        within = np.arange(len(documents)) - np.repeat(counts.cumsum() - counts, counts)
        # If only EOS would spill into a new chunk, move the last text token there too.
        starts = np.minimum(within * budgets[documents], lengths[documents] - 1)
        is_last = within == counts[documents] - 1
        stops = np.where(is_last, lengths[documents], np.roll(starts, -1))
        no_tags = np.zeros(len(documents), np.int64)
        return _Cuts(documents, starts, stops, tag_budgets=no_tags, tag_starts=no_tags, tag_stops=no_tags)

    def _cut_one(self, block: DocumentBlock, index: int, budget: int, encoder: Encoder) -> _Cuts:
        tokens = block.text.item("text", block.in_text_store[index])
        document = block.rows["document"][index]
        by_format = [_tags_before(format.metadata, document, len(tokens)) for format in block.formats]
        own_tags_before = by_format[0]
        most_tags_before = own_tags_before
        if len(by_format) > 1:
            most_tags_at = np.diff(by_format).max(axis=0)
            most_tags_before = np.concatenate([[0], most_tags_at.cumsum()])
        cost = np.arange(len(tokens) + 1) + most_tags_before
        cost[-1] += self._eos_in_last_chunk_only
        preferred = encoder.sentence_ends(tokens) if self.long_documents == "sentences" else None
        starts, stops = np.array(list(cut_points(cost, budget, preferred))).T
        return _Cuts(
            documents=np.full(len(starts), index),
            starts=starts,
            stops=stops,
            tag_budgets=most_tags_before[stops] - most_tags_before[starts],
            tag_starts=own_tags_before[starts],
            tag_stops=own_tags_before[stops],
        )

    def _without_dropped(self, cuts: _Cuts, lengths: np.ndarray, tally: Tally) -> _Cuts:
        sizes = cuts.stops - cuts.starts
        dropped = cuts.starts > 0
        if self.long_documents != "first":
            is_last = cuts.stops == lengths[cuts.documents]
            dropped &= is_last & (sizes < self.min_last_chunk)
        tally.counts["dropped_tokens"] += int(sizes[dropped].sum())
        return _Cuts(*(column[~dropped] for column in cuts))


def cut_points(cost: np.ndarray, budget: int, preferred: np.ndarray | None = None) -> Iterator[tuple[int, int]]:
    """Take as many tokens as fit, back to a preferred position if one is inside, and always at least one.

    `cost[i]` is how much of a row the first i text tokens take.

    >>> list(cut_points(np.array([0, 1, 2, 6, 7, 8]), budget=3))
    [(0, 2), (2, 3), (3, 5)]
    """
    start = 0
    length = len(cost) - 1
    while start < length:
        stop = max(int(cost.searchsorted(cost[start] + budget, side="right")) - 1, start + 1)
        if preferred is not None and stop < length:
            index = int(preferred.searchsorted(stop, side="right")) - 1
            if index >= 0 and preferred[index] > start:
                stop = int(preferred[index])
        yield start, stop
        start = stop


def _share_bytes(chunks: np.ndarray, documents: np.ndarray, block: DocumentBlock, encoder: Encoder) -> None:
    """Divide each document's bytes among its chunks, which all start with the whole count.

    Tokens' bytes are scaled to the text's true size, which makes whole documents exact with any tokenizer.
    """
    first_chunks = documents.searchsorted(np.arange(len(block.rows) + 1))
    was_cut = chunks["stop"][first_chunks[:-1]] < block.rows["stop"]
    stops = chunks["stop"]
    sizes = chunks["bytes"]
    for index in np.flatnonzero(was_cut).tolist():
        of_document = slice(first_chunks[index], first_chunks[index + 1])
        tokens = block.text.item("text", block.in_text_store[index])
        estimated = encoder.byte_lengths.take(tokens).cumsum()
        true_size = int(sizes[of_document.start])
        byte_stops = estimated[stops[of_document] - 1] * true_size // max(estimated[-1], 1)
        sizes[of_document] = byte_stops
        sizes[of_document][1:] -= byte_stops[:-1]


def _add_tags(chunks: np.ndarray, cuts: _Cuts, space: np.ndarray, metadata: Store, tally: Tally) -> None:
    wanted = cuts.tag_stops - cuts.tag_starts
    kept = np.minimum(wanted, space)
    tally.counts["capped_tag_tokens"] += int((wanted - kept).sum())
    chunks["tag_start"] += cuts.tag_starts
    chunks["tag_stop"] = chunks["tag_start"] + kept
    for counts, start, stop in zip(chunks["tag_counts"], chunks["tag_start"], chunks["tag_stop"], strict=True):
        counts[:] = np.bincount(metadata["tag_keys"][start:stop], minlength=len(counts))


def _tags_before(metadata: Store, document: int, length: int) -> np.ndarray:
    """For each place where a document could be cut, from 0 to `length`, the tag tokens that stay before the cut."""
    first, last = metadata["tags_offsets"][document : document + 2]
    slots = metadata["tag_slots"][first:last]
    before = slots.searchsorted(np.arange(0, 2 * length + 1, 2, dtype=slots.dtype), side="right")
    before[0] = 0
    before[-1] = len(slots)
    return before


# Cut documents as if their metadata were in other formats, so that a new arm gets an experiment's old chunks.

# The columns of the table of examples that do not depend on the table's own format.
_OF_THE_TEXT = ["text_at", "start", "stop", "second_length", "text_tokens", "bytes", "ends"]
_LENGTHS = ["bare_length", "full_length", "target_length"]


def format_digest(config: MetadataConfig) -> str:
    # Markers are left out, since a later arm may add some that the pinned formats do not write.
    return digest_of(format_settings(config) | {"special_tokens": None})


@dataclass(frozen=True)
class PinnedCuts:
    """`full_length`, by which examples are packed, is that of the pinned formats. An example may be longer."""

    policy: Policy
    formats: tuple[str, ...]  # The `format_digest` of each pinned format.

    @property
    def affix_cap(self) -> int:
        return self.policy.affix_cap

    def examples(self, block: DocumentBlock, encoder: Encoder, tally: Tally) -> np.ndarray:
        pinned = [each for each in block.formats if format_digest(each.affixes.config) in self.formats]
        documents = block.rows["document"]
        rows = [document_rows(metadata, documents, affixes.width) for metadata, affixes in pinned]
        budget = np.max([each.affixes.budget(its_rows) for each, its_rows in zip(pinned, rows, strict=True)], axis=0)
        rows[0][_OF_THE_TEXT] = block.rows[_OF_THE_TEXT]
        cut = self.policy.examples(block._replace(rows=rows[0], affix_budget=budget, formats=pinned), encoder, tally)

        in_block = documents.searchsorted(cut["document"])
        examples = block.rows[in_block]
        examples[_OF_THE_TEXT + _LENGTHS] = cut[_OF_THE_TEXT + _LENGTHS]
        metadata = block.formats[0].metadata
        if metadata.length("tags"):
            for example, document_length in zip(examples, block.rows["stop"][in_block], strict=True):
                self._add_tags(example, document_length, metadata, tally)
        return examples

    def _add_tags(self, example: np.void, document_length: int, metadata: Store, tally: Tally) -> None:
        """Each gap between text tokens has two slots for tags. At a cut, the first stays with the earlier chunk."""
        first, last = metadata["tags_offsets"][example["document"] : example["document"] + 2]
        slots = metadata["tag_slots"][first:last]
        start, stop = first + slots.searchsorted([2 * example["start"], 2 * example["stop"]], side="right")
        start = first if example["start"] == 0 else start
        stop = last if example["stop"] == document_length else stop
        kept = min(stop - start, 2 * self.affix_cap)
        tally.counts["capped_tag_tokens"] += int(stop - start - kept)
        example["tag_start"] = start
        example["tag_stop"] = start + kept
        keys = metadata["tag_keys"][start : start + kept]
        example["tag_counts"] = np.bincount(keys, minlength=len(example["tag_counts"]))
