"""One split, prepared: a table of examples for each format of its metadata, over all its sources."""

import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from datamodules.encoder import Encoder
from datamodules.examples.affixes import Affixes
from datamodules.examples.assembly import Assembled, Assembler
from datamodules.examples.digests import digests, format_1_digests
from datamodules.examples.table import ExampleTable, ShardStores
from datamodules.metadata.config import MetadataConfig, format_settings
from datamodules.preparation.preparer import Origin, PreparedShard
from datamodules.sources import Record
from datamodules.specs.base import DataSpec
from datamodules.splits import accounts
from datamodules.vocabulary import Vocabulary

# A document's number has its place in its source in the low bits, and a hash of the source's name above them.
_PLACE_BITS = 36
_NAME_BITS = 26


class Documents(NamedTuple):
    """The documents of a split, in order."""

    source: np.ndarray  # An index into the split's `source_names`.
    number: np.ndarray  # As in the table of examples.
    record: np.ndarray  # Its place among its source's records, from 0.
    hash: np.ndarray  # 64 bits, of its text.


class Split:
    """`sources` has each origin's shards, prepared for each of `formats`. The first format is the spec's own."""

    def __init__(
        self,
        name: str,
        spec: DataSpec,
        vocabulary: Vocabulary,
        origins: Sequence[Origin],
        sources: Sequence[Sequence[PreparedShard]],
        formats: Sequence[MetadataConfig],
    ) -> None:
        self.name = name
        self.spec = spec
        self.origins = origins
        self.sources = sources
        self.source_names = [origin.name for origin in origins]
        self.is_held_out = name == "validation" and spec.holds_out
        self._vocabulary = vocabulary
        self._formats = [format_settings(config) for config in formats]
        self._tables = [self._table(index, len(config.keys)) for index, config in enumerate(formats)]
        self.table = self._tables[0]

    def __len__(self) -> int:
        return len(self.table)

    def assembler(self, config: MetadataConfig, weights: Sequence[float] | None = None) -> Assembler:
        """For the spec's metadata settings, or for a stage's."""
        table = self._tables[self._formats.index(format_settings(config))]
        table = table if weights is None else table.weighted(weights)
        task = self.sources[0][0].task
        assert isinstance(task.encoder, Encoder)
        affixes = Affixes(task.encoder, config, task.policy.affix_cap)  # As they were when the rows were measured.
        return self.spec.assembler(table, affixes, self._vocabulary, config)

    def assemble(self, indices: Any) -> Assembled:
        """These examples, end to end, with the draws of the first epoch."""
        return self._own_assembler.assemble(self.table[indices])

    @functools.cached_property
    def _own_assembler(self) -> Assembler:
        return self.assembler(self.spec.written_metadata)

    def documents(self) -> Documents:
        parts = []
        first_records = (first for shards in self.sources for first in _first_records(shards))
        for shard, first_record in zip(self.table.shards, first_records, strict=True):
            in_metadata_store = shard.examples["documents"]
            in_text_store = shard.metadata["document"][in_metadata_store]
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
        origins = [origin for origin, shards in zip(self.origins, self.sources, strict=True) for _ in shards]
        tasks = [shard.task for shard in accounts.all_shards(self.sources)]
        for origin, task, stores in zip(origins, tasks, self.table.shards, strict=True):
            in_text_store = stores.metadata["document"][stores.examples["documents"]]
            wanted = set(stores.text["record"][in_text_store].tolist())
            last_wanted = max(wanted, default=-1)
            records = origin.corpus.records(task.shard, [*task.other_fields, *fields])
            for number, record in enumerate(itertools.islice(records, last_wanted + 1)):
                if number in wanted and isinstance(record, Record):
                    place = task.shard.stored_place(record.place)
                    yield Record(task.shard.locate(place), record.fields)

    @property
    def record_count(self) -> int:
        """How many records were read, whether or not they gave a document."""
        return sum(shard.text.facts["counts"].get("records", 0) for shard in self.table.shards)

    def digests(self) -> dict[str, str]:
        """Hashes of the content, named for an error message. They survive moving the source, or sharding it anew."""
        if self.spec.order == 1:
            return format_1_digests(self.table, self.spec.paired, self._vocabulary.dtype)
        found = digests(self.table, self.spec.paired)
        for table in self._tables[1:]:
            found["metadata"] += digests(table, self.spec.paired)["metadata"]
        return found

    def summary(self) -> dict[str, Any]:
        """Counts for `metalm inspect`."""
        return accounts.summary(self.spec, self.sources, self.is_held_out)

    def notes(self) -> list[str]:
        """What was skipped, dropped or cut, a sentence each."""
        return accounts.notes(self.spec, self.sources, self.is_held_out)

    def _table(self, format_index: int, keys: int) -> ExampleTable:
        stores = []
        for source, (name, shards) in enumerate(zip(self.source_names, self.sources, strict=True)):
            name_hash = zlib.crc32(name.encode()) % 2**_NAME_BITS
            number = name_hash << _PLACE_BITS
            for shard in shards:
                metadata = shard.metadata[format_index]
                stores.append(ShardStores(shard.text, metadata, shard.examples[format_index], source, number))
                number += metadata.length("document")
        return ExampleTable(stores, keys)


def _first_records(shards: Sequence[PreparedShard]) -> list[int]:
    """For each shard, how many of its source's records come before it."""
    counts = [shard.text.facts["counts"].get("records", 0) for shard in shards]
    return np.cumsum([0, *counts[:-1]]).tolist()
