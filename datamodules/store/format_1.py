"""The digests in checkpoints and results of format 1: SHA-256 of the arrays of one store for the whole source."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

from datamodules.store.examples import ExampleTable, ShardStores, stored_columns
from datamodules.store.metadata import MetadataManifest

_BLOCK = 1 << 20


def chunk_digests(table: ExampleTable) -> dict[str, str]:
    metadata = "".join(_metadata_digest(table, name)[:16] for name in ("presence", "values", "tags", "tag_slots"))
    rows = _rows(table, length_of=lambda rows: rows["full_length"])
    return {"text": _text_digest(table), "metadata": metadata, "chunks": _sha256(rows)}


def pair_digests(table: ExampleTable, stored_labels: Sequence[list[str]], token_type: DTypeLike) -> dict[str, str]:
    """`stored_labels` has, for each shard, the labels that its array `label` indexes."""
    shards = list(zip(table.shards, stored_labels, strict=True))
    seconds = (
        shard.text.item("second", document).astype(token_type)
        for shard in table.shards
        for document in shard.metadata["document"]
    )
    in_use = (stored[index] for shard, stored in shards for index in shard.metadata.manifest(MetadataManifest).labels)
    names = list(dict.fromkeys(in_use))
    labels = _sha256(_labels(shard, stored, names) for shard, stored in shards)
    rows = _rows(table, length_of=lambda rows: 1 + rows["full_length"] - rows["bare_length"] + rows["stop"])
    return {
        "text": _text_digest(table) + _sha256(seconds),
        "labels": labels + "\t".join(names[:100]),
        "metadata": _metadata_digest(table, "presence") + _metadata_digest(table, "values"),
        "examples": _sha256(rows),
    }


def _text_digest(table: ExampleTable) -> str:
    by_shard = (shard.text["hash"][shard.metadata["document"]] for shard in table.shards)
    return _sha256((hashes >> np.uint64(32)).astype(np.uint32) for hashes in by_shard)


def _metadata_digest(table: ExampleTable, array: str) -> str:
    return _sha256(shard.metadata[array] for shard in table.shards)


def _labels(shard: ShardStores, stored: list[str], names: list[str]) -> np.ndarray:
    labels = shard.text["label"][shard.metadata["document"]]
    if names:
        place = {name: index for index, name in enumerate(names)}
        indices = np.array([place.get(name, 0) for name in stored], np.float64)
        labelled = ~np.isnan(labels)
        labels[labelled] = indices[labels[labelled].astype(np.int64)]
    return labels


def _rows(table: ExampleTable, length_of: Callable[[np.ndarray], np.ndarray]) -> Iterator[np.ndarray]:
    tags_before = 0
    for shard in table.shards:
        all_rows = shard.examples["table"].view(stored_columns(table.keys))
        for first in range(0, len(all_rows), _BLOCK):
            rows = all_rows[first : first + _BLOCK]
            columns = [
                rows["document"].astype(np.int64) + shard.first_number,
                rows["start"],
                rows["stop"],
                rows["tag_start"] + tags_before,
                rows["tag_stop"] + tags_before,
                rows["bytes"],
                rows["ends"],
                length_of(rows),
                rows["tag_counts"],
            ]
            yield np.column_stack(columns).astype(np.int64)
        tags_before += shard.metadata.length("tags")


def _sha256(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).ravel().data)
    return digest.hexdigest()
