"""Digests of a split's content, by which a checkpoint or an experiment knows its data, wherever the files are."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from datamodules.examples.table import ExampleTable, ShardStores, stored_columns
from datamodules.store.checksum import joined

_BLOCK = 1 << 20


def digests(table: ExampleTable, paired: bool) -> dict[str, str]:
    """Digests made from the checksums that each shard keeps, under the names that an error message shows."""

    def digest_of(*names: str) -> str:
        by_shard = [shard.metadata.facts["checksums"] for shard in table.shards]
        return _short([joined(checksums[name] for checksums in by_shard) for name in names])

    found = {"text": digest_of("text", "second"), "metadata": digest_of("presence", "values", "tags")}
    examples = _short(joined(shard.examples.facts["checksum"] for shard in table.shards))
    if paired:
        return found | {"labels": digest_of("labels"), "examples": examples}
    return found | {"chunks": examples}


def format_1_digests(table: ExampleTable, paired: bool, token_type: Any) -> dict[str, str]:
    """The digests in checkpoints and results of format 1: SHA-256 of the arrays of one store for the whole source."""
    shards = table.shards

    def of_metadata(name: str) -> str:
        return _sha256(shard.metadata[name] for shard in shards)

    text = _sha256(
        (shard.text["hash"][shard.metadata["document"]] >> np.uint64(32)).astype(np.uint32) for shard in shards
    )
    rows = _sha256(_format_1_rows(table, paired))
    if not paired:
        metadata = "".join(of_metadata(name)[:16] for name in ("presence", "values", "tags", "tag_slots"))
        return {"text": text, "metadata": metadata, "chunks": rows}
    seconds = (
        shard.text.item("second", document).astype(token_type)
        for shard in shards
        for document in shard.metadata["document"]
    )
    names = list(dict.fromkeys(name for shard in shards for name in label_names(shard)))
    labels = _sha256(_format_1_labels(shard, names) for shard in shards)
    return {
        "text": text + _sha256(seconds),
        "labels": labels + "\t".join(names[:100]),
        "metadata": of_metadata("presence") + of_metadata("values"),
        "examples": rows,
    }


def label_names(shard: ShardStores) -> list[str]:
    """The labels of a shard's documents, in the order of their first use."""
    return [shard.text.facts["labels"][index] for index in shard.metadata.facts["labels"]]


def _format_1_labels(shard: ShardStores, names: list[str]) -> np.ndarray:
    labels = shard.text["label"][shard.metadata["document"]]
    if names:
        place = {name: index for index, name in enumerate(names)}
        indices = np.array([place.get(name, 0) for name in shard.text.facts["labels"]], np.float64)
        labelled = ~np.isnan(labels)
        labels[labelled] = indices[labels[labelled].astype(np.int64)]
    return labels


def _format_1_rows(table: ExampleTable, paired: bool) -> Iterator[np.ndarray]:
    tags_before = 0
    for shard in table.shards:
        all_rows = shard.examples["table"].view(stored_columns(table.keys))
        for first in range(0, len(all_rows), _BLOCK):
            rows = all_rows[first : first + _BLOCK]
            affixes = rows["full_length"] - rows["bare_length"]
            columns = [
                rows["document"].astype(np.int64) + shard.first_number,
                rows["start"],
                rows["stop"],
                rows["tag_start"] + tags_before,
                rows["tag_stop"] + tags_before,
                rows["bytes"],
                rows["ends"],
                1 + affixes + rows["stop"] if paired else rows["full_length"],
                rows["tag_counts"],
            ]
            yield np.column_stack(columns).astype(np.int64)
        tags_before += shard.metadata.length("tags")


def _sha256(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).ravel().data)
    return digest.hexdigest()


def _short(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
