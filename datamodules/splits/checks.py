"""Refuse prepared data that cannot be what the user meant."""

from collections.abc import Sequence

import numpy as np

from datamodules.errors import MetalmError, suggestion
from datamodules.metadata.config import MetadataConfig
from datamodules.preparation.preparer import Origin, PreparedShard
from datamodules.splits.accounts import Sources, all_shards, reading_counts
from datamodules.store.conversations import ChatCorpus
from datamodules.store.pairs import lacks_label, stored_text


def require_documents(origin: Origin, shards: Sequence[PreparedShard]) -> None:
    counts = reading_counts(shards)
    if counts["documents"]:
        return
    if counts["filtered_out"]:
        raise _empty_filter(origin, shards, counts["filtered_out"])
    if origin.corpus.paired or isinstance(origin.corpus, ChatCorpus):
        raise MetalmError(
            f"{origin.setting} has no example to use: of {counts['records']} records, {counts['bad_records']} are bad. "
            f"Check the source, and that it has {origin.corpus.text_fields}."
        )
    raise MetalmError(
        f"{origin.setting} has no text to use: of {counts['records']} records, "
        f"{counts['empty_texts']} are empty and {counts['bad_records']} are bad.\n"
        f"Check the source, and that data.text_field ({origin.corpus.text_field!r}) names the text."
    )


def _empty_filter(origin: Origin, shards: Sequence[PreparedShard], records: int) -> MetalmError:
    found = _keys_found(shards, 0)
    unknown = [field for field, _ in origin.where if field.partition(".")[0] not in found and field not in found]
    hint = ""
    if unknown:
        hint += f"No record has {unknown[0]!r}, only {', '.join(found)}.{suggestion(unknown[0], found)}\n"
    return MetalmError(
        f"{origin.where_setting} keeps none of the {records:,} records of {origin.setting}: "
        f"it asks for {dict(origin.where)}.\n{hint}Widen the filter, or remove it."
    )


def require_examples(origin: Origin, shards: Sequence[PreparedShard]) -> None:
    counts = [shard.examples[0].facts["counts"] for shard in shards]
    if any(each["examples"] for each in counts):
        return
    if any(each.get("unlabelled_examples") for each in counts):
        raise MetalmError(f"{origin.setting} has no example with a label: -1 means none. Use a split that has labels.")
    if any(each.get("chunks_without_spans") for each in counts):
        raise MetalmError(
            f"{origin.setting} has no span to hide. Check that data.span_key names a local key of its records, "
            "such as the `entity` that metalm annotate writes."
        )
    long = sum(each.get("long_examples", 0) for each in counts)
    empty = sum(each.get("empty_examples", 0) for each in counts)
    if not long and not empty:
        raise MetalmError(
            f"{origin.setting} has nothing left to train on: its few documents are all held out. "
            "Give it more, set data.validation, or set data.validation_fraction=0."
        )
    if isinstance(origin.corpus, ChatCorpus):
        raise MetalmError(
            f"{origin.setting} has no conversation left: {long:,} are too long. Raise data.seq_len. "
            "With data.long_examples=cut, a row must still hold all up to the end of the first answer."
        )
    raise MetalmError(
        f"{origin.setting} has no example left: {long:,} are too long and {empty:,} have an empty text. "
        "Allow longer rows, or set data.long_examples=cut."
    )


def missing_key(sources: Sources, formats: Sequence[MetadataConfig]) -> MetalmError | None:
    """The error for a configured key that no document of any source has, if there is such a key."""
    shards = all_shards(sources)
    for index, config in enumerate(formats):
        for key in config.keys:
            if any(shard.metadata[index].facts["coverage"].get(key) for shard in shards):
                continue
            found = _keys_found(shards, index)
            hint = " has no usable value in any record" if key in found else " is in no record"
            return MetalmError(
                f"The metadata key {key!r}{hint}. The keys found are: {', '.join(found)}."
                f"{suggestion(key, set(found) - {key})}\n"
                "Change data.metadata.keys, point to the key with data.metadata.paths, or make it with metalm annotate."
            )
    return None


def refuse_spans(sources: Sources) -> None:
    for shard in all_shards(sources):
        for store in shard.metadata:
            if store.facts["first_with_spans"]:
                place, key = store.facts["first_with_spans"]
                raise MetalmError(
                    f"{shard.task.shard.locate(place)}: {key!r} marks spans of the text, and this task takes only "
                    "global metadata. Remove it from data.metadata.keys."
                )


def require_answers(sources: Sources, label_field: str | None) -> None:
    """Refuse to score test data that can only be predicted. Without a label field, the answer is the second text."""
    for shard in all_shards(sources):
        lacks_answer = lacks_label(shard.text, slice(None)) if label_field else shard.text["has_second"] == 0
        place = first_place(shard, lacks_answer)
        if place and label_field:
            raise MetalmError(
                f"{place}: there is no label in the field {label_field!r}, so it cannot be scored. "
                "Add the labels, or use metalm predict."
            )
        if place:
            raise MetalmError(
                f"{place}: there is no target, so it cannot be scored. "
                "Add the targets, set data.test_target, or use metalm predict."
            )


def first_place(shard: PreparedShard, chosen: np.ndarray) -> str | None:
    """The place of the first example that the filter keeps and that `chosen`, a mask over the text store, picks."""
    kept = shard.metadata[0]["document"]
    found = kept[chosen[kept]]
    if not len(found):
        return None
    stored_place = stored_text(shard.text, "place", int(found[0]))
    return shard.task.shard.locate(stored_place)


def _keys_found(shards: Sequence[PreparedShard], format_index: int) -> list[str]:
    return sorted({key for shard in shards for key in shard.metadata[format_index].facts["keys_found"]})
