"""What classification and text to text share: each record is one example, with up to two texts and a label."""

import abc
import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

import numpy as np

from datamodules.batches import Kind
from datamodules.batching.assembly import Assembler
from datamodules.batching.collation import Frame, Framed
from datamodules.errors import MetalmError, require_choice
from datamodules.read.options import Source
from datamodules.spec import DataSpec
from datamodules.store.arrays import Store, stored_text
from datamodules.store.builder import PreparedShard, PreparedSource, all_shards
from datamodules.store.checks import RECORD_NOTES, Account
from datamodules.store.cutting import LongExamples
from datamodules.store.examples import ExampleTable, content_digest
from datamodules.store.vocabulary import Vocabulary
from datamodules.tasks.pairs.corpus import (
    Fields,
    InheritedFieldsCorpus,
    PairedCorpus,
    Template,
)
from datamodules.tasks.pairs.cutting import LISTED_CHARACTERS, FitPolicy, PairManifest, lacks_label
from datamodules.upgrading import pair_digests

_NOTES = {
    "long_examples": "{:,} examples were too long, and were {fate}: {places}.",
    "empty_examples": "{:,} examples with an empty text were skipped: {places}.",
    "unlabelled_examples": "{:,} examples have the label -1, which means none, and were skipped: {places}.",
    **RECORD_NOTES,
    "capped_prefixes": "{:,} examples had their metadata capped at half of the row.",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class PairedSpec(DataSpec):
    long_examples: LongExamples = "cut"

    takes_tags = False
    fixed_on_resume: ClassVar[tuple[str, ...]] = ("long_examples",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.set_field("read", dataclasses.replace(self.read, documents=self.read.documents or "line"))
        require_choice("data.long_examples", self.long_examples, get_args(LongExamples))
        self.refuse_training_on_metadata("In this task metadata is only ever input.")
        self.fields()  # Refuses a broken template or an unknown GLUE task.

    @abc.abstractmethod
    def fields(self) -> Fields:
        """Where a record has the parts of an example."""

    @abc.abstractmethod
    def frame(self, vocabulary: Vocabulary) -> Frame:
        """The special tokens of an input row."""

    def _default_names(self) -> dict[str, str]:
        """For the fields that are those of a model's training data, the names that other data may have instead."""
        fields = self.fields()
        names: dict[str, str] = {}
        if {"input_template", "text_field", "glue_task"}.intersection(self.inherited):
            names |= _only_field_as("text", fields.first)
        if "target_template" in self.inherited:
            names |= _only_field_as("label", fields.second or ())
        if "label_field" in self.inherited and fields.label:
            names[fields.label] = "label"
        return names

    def aligned(self, role: str) -> Source | None:
        """The file of targets, a line for each line of the role's source, if there is one."""
        return None

    def corpus(self, source: Source, role: str) -> PairedCorpus:
        default_names = self._default_names()
        make = functools.partial(InheritedFieldsCorpus, default_names=default_names) if default_names else PairedCorpus
        corpus = make(source=source, role=role, options=self.read, fields=self.fields(), aligned=self.aligned(role))
        return corpus.with_columns()

    def policy(self, vocabulary: Vocabulary, split: str) -> FitPolicy:
        if vocabulary.eos_id is None:
            raise MetalmError("The tokenizer has no EOS or SEP token to end a text with. Set its eos_token.")
        special_tokens = self.frame(vocabulary).size
        return FitPolicy(
            seq_len=self.seq_len,
            special_tokens=special_tokens,
            long_examples=self.long_examples,
            # Scoring keeps empty texts so that every line counts, unless their rows would have no token at all.
            skip_empty=split == "train" or not special_tokens,
        )

    def summary(self, account: Account) -> dict[str, Any]:
        counts = account.counts_of("examples", "text_tokens", *_NOTES)
        return counts | {"unknown_characters": " ".join(_unknown_characters(account.shards))}

    def notes(self, account: Account) -> list[str]:
        notes = account.sentences(_NOTES, fate="cut" if self.long_examples == "cut" else "skipped")
        if not account.is_held_out and (characters := _unknown_characters(account.shards)):
            examples = sum(shard.text.manifest(PairManifest).with_unknown for shard in account.shards)
            notes.append(
                f"{examples:,} examples have characters that the tokenizer lacks: {' '.join(map(repr, characters))}. "
                "data.add_characters adds those of the training data, when a model is trained."
            )
        return notes

    def why_no_examples(self, counts: Counter[str]) -> str:
        if counts["unlabelled_examples"]:
            return "has no example with a label: -1 means none. Use a split that has labels."
        if not counts["long_examples"] and not counts["empty_examples"]:
            return super().why_no_examples(counts)
        return (
            f"has no example left: {counts['long_examples']:,} are too long and {counts['empty_examples']:,} have an "
            "empty text. Allow longer rows, or set data.long_examples=cut."
        )

    def require_answers(self, sources: Sequence[PreparedSource]) -> None:
        """Without a label field, the answer is the second text."""
        label_field = self.fields().label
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

    def digests(self, table: ExampleTable, vocabulary: Vocabulary) -> dict[str, str]:
        if self.order == 1:
            labels = [shard.text.manifest(PairManifest).labels for shard in table.shards]
            return pair_digests(table, labels, vocabulary.dtype)
        digests = super().digests(table, vocabulary)
        examples = digests.pop("chunks")
        return digests | {"labels": content_digest(table, "labels"), "examples": examples}

    def copy_key(self, text: Store, document: int) -> bytes:
        return text.item("second", document).tobytes()


def _unknown_characters(shards: Sequence[PreparedShard]) -> list[str]:
    """Some of the characters that the tokenizer cannot represent."""
    characters = (character for shard in shards for character in shard.text.manifest(PairManifest).unknown_characters)
    return list(dict.fromkeys(characters))[:LISTED_CHARACTERS]


def _only_field_as(alias: str, template: Template) -> dict[str, str]:
    names = {name for _, name in template if name}
    return dict.fromkeys(names - {alias}, alias) if len(names) == 1 else {}


def second_texts(assembler: Assembler, examples: np.ndarray) -> Framed:
    lengths = examples["second_length"].astype(np.int64)
    documents = zip(assembler.table.documents(examples), lengths.tolist(), strict=True)
    texts = [store.item("second", document)[:length] for (store, document), length in documents]
    tokens = np.concatenate([np.empty(0, np.int64), *texts], dtype=np.int64)
    return Framed(tokens, np.full(len(tokens), Kind.TEXT, np.uint8), np.empty(0), lengths)


def first_place(shard: PreparedShard, chosen: np.ndarray) -> str | None:
    """The place of the first example that the filter keeps and that `chosen`, a mask over the text store, picks."""
    kept = shard.metadata[0]["document"]
    matching = kept[chosen[kept]]
    if not len(matching):
        return None
    stored_place = stored_text(shard.text, "place", int(matching[0]))
    return shard.job.shard.locate(stored_place)
