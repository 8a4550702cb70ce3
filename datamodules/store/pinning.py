"""Cut documents as if their metadata were in other formats, so that a new arm gets an experiment's old chunks."""

from dataclasses import dataclass

import numpy as np

from datamodules.metadata.config import MetadataConfig, format_settings
from datamodules.read.shards import digest_of
from datamodules.store.arrays import Store
from datamodules.store.cutting import DocumentBlock, Policy, Tally, document_rows
from datamodules.store.tokenising import Encoder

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
