"""Account for every record of a split: counts for `metalm inspect`, and a sentence for what was left out or cut."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from datamodules.examples.fitting import LISTED_PLACES
from datamodules.preparation.preparer import PreparedShard
from datamodules.specs.base import DataSpec
from datamodules.specs.chat import ChatSpec
from datamodules.specs.paired import PairedSpec
from datamodules.store.corpus import BAD_RECORDS

Sources = Sequence[Sequence[PreparedShard]]

_LISTED_FILES = 3
_LISTED_CHARACTERS = 20
# For each count, the sentence that reports it.
_RECORD_NOTES = {
    "bad_records": "{:,} bad records were skipped. They are in {files}.",
    "filtered_out": "{:,} records were left out by `where`, counted for each source that reads them.",
}
_DOCUMENT_NOTES = {
    "empty_texts": "{:,} empty texts were skipped.",
    **_RECORD_NOTES,
    "dropped_tokens": "{:,} text tokens were dropped by data.long_documents or data.min_last_chunk.",
    "chunks_without_spans": "{:,} chunks were skipped, since they have no span to hide.",
    "capped_prefixes": "{:,} chunks had their metadata capped at half of data.seq_len.",
    "capped_tag_tokens": "{:,} tag tokens were cut, where they left no room for text.",
}
_EXAMPLE_NOTES = {
    "long_examples": "{:,} examples were too long, and were {fate}: {places}.",
    "empty_examples": "{:,} examples with an empty text were skipped: {places}.",
    "unlabelled_examples": "{:,} examples have the label -1, which means none, and were skipped: {places}.",
    **_RECORD_NOTES,
    "capped_prefixes": "{:,} examples had their metadata capped at half of the row.",
}
_CONVERSATION_NOTES = {
    "cut_examples": "{:,} conversations were too long, and were cut at a turn: {places}.",
    "long_examples": "{:,} conversations were too long, and were skipped: {places}.",
    "dropped_tokens": "{:,} of the assistant's tokens were dropped with those.",
    "shortened_by_template": "In {:,} conversations the chat template leaves out a part of the assistant's turns, such "
    "as reasoning: {places}. To train on it, give another in data.chat_template.",
    **_RECORD_NOTES,
    "capped_prefixes": "{:,} conversations had their metadata capped at half of data.seq_len.",
}


def all_shards(sources: Sources) -> list[PreparedShard]:
    return [shard for shards in sources for shard in shards]


def reading_counts(shards: Sequence[PreparedShard]) -> Counter[str]:
    """The records that were read, the documents that they gave, and what became of the others."""
    counts: Counter[str] = Counter()
    for shard in shards:
        counts.update(shard.text.facts["counts"])
        counts.update(shard.metadata[0].facts["counts"])
    return counts


def summary(spec: DataSpec, sources: Sources, is_held_out: bool) -> dict[str, Any]:
    shards = all_shards(sources)
    counts = _counts(shards, is_held_out)
    if spec.paired:
        found: dict[str, Any] = {name: counts[name] for name in ("examples", "text_tokens", *_EXAMPLE_NOTES)}
        found["unknown_characters"] = " ".join(unknown_characters(shards))
    elif isinstance(spec, ChatSpec):
        found = {"conversations": counts["examples"]}
        found |= {name: counts[name] for name in ("text_tokens", *_CONVERSATION_NOTES)}
    else:
        found = {"documents": counts["documents"], "chunks": counts["examples"]}
        found |= {name: counts[name] for name in ("text_tokens", *_DOCUMENT_NOTES)}
    documents_with_key = np.sum([shard.examples[0].facts["coverage"] for shard in shards], axis=0)
    coverage = documents_with_key / max(counts["documents"], 1)
    return found | {"coverage": dict(zip(spec.metadata.keys, coverage.tolist(), strict=True))}


def notes(spec: DataSpec, sources: Sources, is_held_out: bool) -> list[str]:
    shards = all_shards(sources)
    counts = _counts(shards, is_held_out)
    fate = "cut" if isinstance(spec, PairedSpec) and spec.long_examples == "cut" else "skipped"
    if isinstance(spec, ChatSpec):
        sentences = _CONVERSATION_NOTES
    elif spec.paired:
        sentences = _EXAMPLE_NOTES
    else:
        sentences = _DOCUMENT_NOTES
    found = [
        note.format(counts[name], files=_bad_files(shards), fate=fate, places=_places(shards, name, counts[name]))
        for name, note in sentences.items()
        if counts[name]
    ]
    if spec.paired and not is_held_out and (characters := unknown_characters(shards)):
        examples = sum(shard.text.facts["with_unknown"] for shard in shards)
        found.append(
            f"{examples:,} examples have characters that the tokenizer lacks: {' '.join(map(repr, characters))}. "
            "data.add_characters adds those of the training data, when a model is trained."
        )
    return found


def unknown_characters(shards: Sequence[PreparedShard]) -> list[str]:
    """Some of the characters that the tokenizer cannot represent."""
    found = (character for shard in shards for character in shard.text.facts["unknown_characters"])
    return list(dict.fromkeys(found))[:_LISTED_CHARACTERS]


def _counts(shards: Sequence[PreparedShard], is_held_out: bool) -> Counter[str]:
    # What was skipped in a source is reported once, and not again for the share that is held out of it.
    counts = Counter() if is_held_out else reading_counts(shards)
    counts["documents"] = 0
    for shard in shards:
        counts.update(shard.examples[0].facts["counts"])
    return counts


def _bad_files(shards: Sequence[PreparedShard]) -> str:
    stores = (store for shard in shards for store in (shard.text, shard.metadata[0]))
    files = [str(store.folder / BAD_RECORDS) for store in stores if store.facts["first_bad"]]
    more = len(files) - _LISTED_FILES
    return ", ".join(files[:_LISTED_FILES]) + (f" and {more:,} more files like them" if more > 0 else "")


def _places(shards: Sequence[PreparedShard], name: str, count: int) -> str:
    places = []
    for shard in shards:
        stored_places = shard.examples[0].facts["places"].get(name, ())
        places += [shard.task.shard.locate(place) for place in stored_places]
    return _listed(places[:LISTED_PLACES], count)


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
