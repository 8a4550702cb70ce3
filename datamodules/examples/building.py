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
from typing import NamedTuple, Protocol

import numpy as np

from datamodules.encoder import Encoder
from datamodules.examples.affixes import Affixes
from datamodules.examples.holdout import HashRange
from datamodules.examples.table import stored_columns
from datamodules.store.arrays import Store, StoreWriter
from datamodules.store.checksum import Checksum

SHAPE_MULTIPLE = 8
_BLOCK = 8192


class Format(NamedTuple):
    """A shard's metadata in one format."""

    metadata: Store
    affixes: Affixes


@dataclass
class Tally:
    """What a policy drops, cuts or caps."""

    counts: Counter[str] = field(default_factory=Counter)
    places: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


class Block(NamedTuple):
    """Some documents of a shard."""

    rows: np.ndarray  # One for each, holding all of its text.
    in_text_store: np.ndarray  # Their indices in the text store.
    affix_budget: np.ndarray  # The most tokens that prefix and suffix take in any of the formats.
    text: Store
    formats: Sequence[Format]  # The table's own comes first.


class Policy(Protocol):
    """A frozen dataclass, whose fields are part of the store's key."""

    @property
    def affix_cap(self) -> int:
        """The most tokens that prefix and suffix may have together."""

    def examples(self, block: Block, encoder: Encoder, tally: Tally) -> np.ndarray:
        """The rows for these documents, in their order."""


def build_examples(
    writer: StoreWriter, text: Store, formats: Sequence[Format], policy: Policy, hashes: HashRange, encoder: Encoder
) -> None:
    own = formats[0]
    tally = Tally(Counter(examples=0))
    coverage = np.zeros(own.affixes.width, np.int64)
    text_lengths = np.zeros(1, np.int64)
    shapes: Counter[tuple[int, ...]] = Counter()
    checksum = Checksum()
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
            capped_prefixes=int(own.affixes.lengths(examples).capped.sum()),
        )
        coverage += (documents["presence"] > 0).sum(axis=0)
        found = np.bincount(examples["stop"] - examples["start"], minlength=len(text_lengths))
        found[: len(text_lengths)] += text_lengths
        text_lengths = found
        full_lengths = _rounded_up(examples["full_length"]).tolist()
        target_lengths = _rounded_up(examples["target_length"]).tolist()
        shapes.update(zip(full_lengths, target_lengths, strict=True))
        text_hashes = text["hash"][own.metadata["document"][examples["document"]]]
        checksum = checksum.add(text_hashes + (examples["start"] + examples["text_tokens"]).astype(np.uint64))
        shortest = int(examples["bare_length"].min(initial=2**31 - 1))
        writer.facts["shortest"] = min(shortest, writer.facts.get("shortest", shortest))

    writer.append("text_length_counts", text_lengths, np.int64)
    writer.append("shapes", list(shapes), np.int64)
    writer.append("shape_counts", list(shapes.values()), np.int64)
    writer.facts |= {
        "counts": tally.counts,
        "places": tally.places,
        "coverage": coverage.tolist(),
        "checksum": checksum,
    }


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


def _blocks(text: Store, formats: Sequence[Format], hashes: HashRange) -> Iterator[Block]:
    own = formats[0].metadata
    for first in range(0, own.length("document"), _BLOCK):
        candidates = own["document"][first : first + _BLOCK]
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
        yield Block(rows, in_text_store, np.max(budgets, axis=0), text, formats)


def _rounded_up(lengths: np.ndarray) -> np.ndarray:
    return -(-lengths // SHAPE_MULTIPLE) * SHAPE_MULTIPLE
