"""Find the scored documents that are trained on too. Copies are found by a hash of the text, so near copies are not."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from datamodules.errors import MetalmError
from datamodules.examples.table import ShardStores
from datamodules.splits.split import Split


class Scored(NamedTuple):
    by_source: list[np.ndarray]  # The indices of each source's examples that are scored.
    notes: list[str]


def without(split: Split, numbers: Sequence[int] | np.ndarray) -> Scored:
    """All of a split but the documents with these numbers."""
    ranges = map(split.table.source_range, range(len(split.origins)))
    by_source = [np.arange(indices.start, indices.stop) for indices in ranges]
    if len(numbers):
        by_source = [indices[~np.isin(split.table[indices]["number"], numbers)] for indices in by_source]
    return Scored(by_source, [])


def without_copies(split: Split, train: Split) -> Scored:
    """All of a split but the documents that `train` has. A source that is named for both is scored whole."""
    documents = split.documents()
    is_copy = np.isin(documents.number, trained_copies(split, train))
    notes = []
    for source, origin in enumerate(split.origins):
        in_source = documents.source == source
        copies = np.count_nonzero(is_copy & in_source)
        if not copies:
            continue
        if not split.is_held_out and _is_trained_on(split, source, train):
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
    return without(split, documents.number[is_copy])._replace(notes=notes)


def trained_copies(scored: Split, train: Split) -> np.ndarray:
    """The numbers of the documents of `scored` that `train` has. Of a pair, both texts must be the same.

    Each is looked up in each shard's sorted hashes, so the training data is not read through.
    """
    documents = scored.documents()
    is_copy = np.zeros(len(documents.number), bool)
    seconds = _second_texts(scored) if scored.spec.paired else None
    for shard in train.table.shards:
        for index, trained in _same_hashes(documents.hash, shard):
            if seconds is None or any(shard.text.item("second", each).tobytes() == seconds[index] for each in trained):
                is_copy[index] = True
    return documents.number[is_copy]


def _is_trained_on(scored: Split, source: int, train: Split) -> bool:
    """Whether one of the scored split's sources is, with its filter, a source of the training data."""

    def content(split: Split, number: int) -> tuple[list[str], str]:
        return [shard.task.shard.digest for shard in split.sources[number]], repr(split.origins[number].where)

    return any(content(scored, source) == content(train, number) for number in range(len(train.sources)))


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


def _second_texts(split: Split) -> list[bytes]:
    return [
        shard.text.item("second", document).tobytes()
        for shard in split.table.shards
        for document in shard.metadata["document"][shard.examples["documents"]]
    ]
