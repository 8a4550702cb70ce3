"""Account for every record of a split, and refuse prepared data that cannot be what the user meant."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from datamodules.errors import MetalmError, suggestion
from datamodules.metadata.config import MetadataConfig
from datamodules.store.builder import Origin, PreparedShard, PreparedSource, all_shards
from datamodules.store.cutting import LISTED_PLACES
from datamodules.store.metadata import MetadataManifest
from datamodules.store.text import BAD_RECORDS, TextManifest

_LISTED_FILES = 3
# For each count, the sentence that reports it.
RECORD_NOTES = {
    "bad_records": "{:,} bad records were skipped. They are in {files}.",
    "filtered_out": "{:,} records were left out by `where`, counted for each source that reads them.",
}


def reading_counts(shards: Sequence[PreparedShard]) -> Counter[str]:
    """The records that were read, the documents that they gave, and what became of the others."""
    counts: Counter[str] = Counter()
    for shard in shards:
        counts.update(shard.text.manifest(TextManifest).counts)
        counts.update(shard.metadata_manifest().counts)
    return counts


class Account:
    """What became of a split's records. A task's spec words its summary and its notes from this."""

    def __init__(self, shards: Sequence[PreparedShard], is_held_out: bool = False) -> None:
        self.shards = shards
        self.is_held_out = is_held_out
        # What was skipped in a source is reported once, and not again for the share that is held out of it.
        self.counts: Counter[str] = Counter() if is_held_out else reading_counts(shards)
        self.counts["documents"] = 0
        for shard in shards:
            self.counts.update(shard.examples_manifest.counts)

    def counts_of(self, *names: str) -> dict[str, Any]:
        return {name: self.counts[name] for name in names}

    def coverage(self) -> list[float]:
        """The share of the documents that have each metadata key."""
        documents_with_key = np.sum([shard.examples_manifest.coverage for shard in self.shards], axis=0)
        return (documents_with_key / max(self.counts["documents"], 1)).tolist()

    def sentences(self, templates: Mapping[str, str], **words: str) -> list[str]:
        """The template of each count that is not 0, filled in with that count, `files`, `places` and `words`."""
        return [
            template.format(self.counts[name], files=self._bad_files(), places=self._places(name), **words)
            for name, template in templates.items()
            if self.counts[name]
        ]

    def _bad_files(self) -> str:
        files = []
        for shard in self.shards:
            if shard.text.manifest(TextManifest).first_bad:
                files.append(str(shard.text.folder / BAD_RECORDS))
            if shard.metadata_manifest().first_bad:
                files.append(str(shard.metadata[0].folder / BAD_RECORDS))
        more = len(files) - _LISTED_FILES
        return ", ".join(files[:_LISTED_FILES]) + (f" and {more:,} more files like them" if more > 0 else "")

    def _places(self, name: str) -> str:
        places: list[str] = []
        for shard in self.shards:
            places += map(shard.job.shard.locate, shard.examples_manifest.places.get(name, ()))
        return _listed(places[:LISTED_PLACES], self.counts[name])


def _listed(places: list[str], count: int) -> str:
    """Name each file once.

    >>> _listed(["a.tsv, line 3", "a.tsv, line 9", "b.tsv, line 1"], count=4)
    'a.tsv, line 3, line 9, b.tsv, line 1 and 1 more'
    """
    short = []
    last_file = None
    for place in places:
        file, _, line = place.rpartition(", ")
        short.append(line if file == last_file else place)
        last_file = file
    return ", ".join(short) + (f" and {count - len(places):,} more" if count > len(places) else "")


def empty_filter_error(origin: Origin, shards: Sequence[PreparedShard], records: int) -> MetalmError:
    present = _keys_found(shards, 0)
    unknown = [field for field, _ in origin.where if field.partition(".")[0] not in present and field not in present]
    hint = ""
    if unknown:
        hint += f"No record has {unknown[0]!r}, only {', '.join(present)}.{suggestion(unknown[0], present)}\n"
    return MetalmError(
        f"{origin.where_setting} keeps none of the {records:,} records of {origin.setting}: "
        f"it asks for {dict(origin.where)}.\n{hint}Widen the filter, or remove it."
    )


def missing_key(sources: Sequence[PreparedSource], formats: Sequence[MetadataConfig]) -> MetalmError | None:
    """The error for a configured key that no document of any source has, if there is such a key."""
    shards = all_shards(sources)
    for index, config in enumerate(formats):
        for key in config.keys:
            if any(shard.metadata_manifest(index).coverage.get(key) for shard in shards):
                continue
            present = _keys_found(shards, index)
            hint = " has no usable value in any record" if key in present else " is in no record"
            return MetalmError(
                f"The metadata key {key!r}{hint}. The keys found are: {', '.join(present)}."
                f"{suggestion(key, set(present) - {key})}\n"
                "Change data.metadata.keys, point to the key with data.metadata.paths, or make it with metalm annotate."
            )
    return None


def refuse_spans(sources: Sequence[PreparedSource]) -> None:
    for shard in all_shards(sources):
        for store in shard.metadata:
            if first := store.manifest(MetadataManifest).first_with_spans:
                place, key = first
                raise MetalmError(
                    f"{shard.job.shard.locate(place)}: {key!r} marks spans of the text, and this task takes only "
                    "global metadata. Remove it from data.metadata.keys."
                )


def _keys_found(shards: Sequence[PreparedShard], format_index: int) -> list[str]:
    return sorted({key for shard in shards for key in shard.metadata_manifest(format_index).keys_found})
