"""The data module for conversations, its spec, and how a conversation is put together with its metadata."""

import dataclasses
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from datamodules.base import DataModule
from datamodules.batches import Kind
from datamodules.batching.assembly import Assembled, Assembler, Occurrence
from datamodules.batching.collation import Objective
from datamodules.batching.packing import RowMode
from datamodules.description import DataDescription, Usage
from datamodules.errors import MetalmError, require_choice
from datamodules.metadata.config import MetadataConfig, trained_format
from datamodules.metadata.formats import is_custom
from datamodules.read.options import ReadOptions, Source, ValidationSource
from datamodules.spec import DataSpec
from datamodules.store.arrays import stored_text
from datamodules.store.checks import RECORD_NOTES, Account
from datamodules.store.cutting import Affixes, LongExamples
from datamodules.store.examples import ExampleTable
from datamodules.store.metadata import GLOBAL
from datamodules.store.text import Corpus, TextUse
from datamodules.store.vocabulary import Vocabulary
from datamodules.tasks.card import opening_code, usage_of, writing_code
from datamodules.tasks.causal import CausalObjective, MetadataDataModule
from datamodules.tasks.chat.cutting import ChatCorpus, Example, TurnPolicy, stored_examples, with_slack
from datamodules.tasks.chat.prefix import (
    chat_template,
    chat_tokens,
    opening,
    reads_the_clock,
    template_files,
    today,
)
from datamodules.tasks.chat.template import ChatTemplate

_MOST_CHARACTERS_PER_TOKEN = 64

_CARD_NOTE = (
    "The chat template itself takes `metadata`, a dict with a value for any of the keys. It refuses a value that it "
    "cannot write as training did, such as one to be hashed, and this code writes those too. Write dates as 2021-04-03."
)
_CARD_CODE = """def training_tokens(metadata, messages, **options):
    tokens, bare = (
        tokenizer.apply_chat_template(messages, written_metadata=texts, return_dict=True, **options)["input_ids"]
        for texts in (written(metadata), {{}})
    )
    if len(tokens) - len(bare) > {cap}:
        raise ValueError("Training cut metadata of over {cap} tokens. Shorten it.")
    return tokens
"""
_CARD_CODE_WITHOUT_METADATA = """def training_tokens(metadata, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]
"""

_NOTES = {
    "cut_examples": "{:,} conversations were too long, and were cut at a turn: {places}.",
    "long_examples": "{:,} conversations were too long, and were skipped: {places}.",
    "dropped_tokens": "{:,} of the assistant's tokens were dropped with those.",
    "shortened_by_template": "In {:,} conversations the chat template leaves out a part of the assistant's turns, such "
    "as reasoning: {places}. To train on it, give another in data.chat_template.",
    **RECORD_NOTES,
    "capped_prefixes": "{:,} conversations had their metadata capped at half of data.seq_len.",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class ChatSpec(DataSpec):
    messages_field: str | None = None
    chat_template: str | None = None
    long_examples: LongExamples = "cut"
    seq_len: int = 1024
    # This is not an argument. It is the day on which the run began, which a template writes for today's date.
    date: str = dataclasses.field(default_factory=today)

    task = "causal_lm"
    variant = "chat"
    takes_tags = False
    fixed_on_resume = ("long_examples",)
    kept_on_resume = ("date",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("data.long_examples", self.long_examples, get_args(LongExamples))
        self.set_field("chat_template", self.chat_template and str(self.chat_template))
        if any(stage.metadata.suffix_keys for stage in self.stage_settings()):
            raise MetalmError("A conversation's metadata goes before it. Remove data.metadata.suffix_keys.")

    def template(self, vocabulary: Vocabulary) -> ChatTemplate:
        """Runs before order 3 recorded no date."""
        return chat_template(vocabulary, self.chat_template, self.date if self.order >= 3 else None)

    def corpus(self, source: Source, role: str) -> ChatCorpus:
        return ChatCorpus(source=source, role=role, options=self.read, messages_field=self.messages_field)

    @property
    def text_uses(self) -> tuple[TextUse, TextUse]:
        return ("conversation", "ignored")

    def for_vocabulary(self, corpus: Corpus, vocabulary: Vocabulary) -> Corpus:
        assert isinstance(corpus, ChatCorpus)
        template = self.template(vocabulary)
        if template.end_of_turn_id is None and self.order >= 3:
            raise MetalmError(
                "The chat template ends the assistant's turn with no special token, so generation cannot tell where "
                "to stop. Give another in data.chat_template, or list its end marker in data.metadata.special_tokens."
            )
        if any(map(reads_the_clock, template.sources.values())):
            warnings.warn(
                "The chat template writes today's date, and this run began before metalm recorded its first date. "
                "To resume with the same tokens, keep data.cache_dir.",
                stacklevel=1,
            )
        return dataclasses.replace(
            corpus, templates=template.sources, variables=template.variables, control_tokens=template.controls.texts
        )

    def policy(self, vocabulary: Vocabulary, split: str) -> TurnPolicy:
        return TurnPolicy(self.seq_len, self.long_examples)

    def assembler(
        self, table: ExampleTable, affixes: Affixes, vocabulary: Vocabulary, config: MetadataConfig
    ) -> Assembler:
        template = self.template(vocabulary)
        return ChatAssembler(table, affixes, vocabulary, config, self.seed, self.controlled_keys, template)

    def objective(self, assembler: Assembler, vocabulary: Vocabulary) -> Objective:
        return CausalObjective(assembler, vocabulary.pad_id)

    def described(self, vocabulary: Vocabulary) -> dict[str, Any]:
        template = self.template(vocabulary)
        custom_formats = [key for key in self.metadata.keys if is_custom(key)]
        stages = [stage.metadata for stage in self.stages or ()]
        config = trained_format({"metadata": self.written_metadata.to_dict(), "stage_metadata": stages})
        return {
            "end_of_turn_id": template.end_of_turn_id,
            "end_of_call_id": template.end_of_call_id,
            "tokenizer_files": template.controls.tokenizer_files(vocabulary.files)
            | template_files(template, config, custom_formats),
        }

    def digests(self, table: ExampleTable, vocabulary: Vocabulary) -> dict[str, str]:
        """Earlier releases trained on the whole rendering. Where that has changed, they must not seem to resume."""
        digests = super().digests(table, vocabulary)
        has_changed = table.total("rebuilt") or self.template(vocabulary).controls.are_normalised
        return digests | {"chunks": digests["chunks"] + "+turns"} if has_changed else digests

    def summary(self, account: Account) -> dict[str, Any]:
        return {"conversations": account.counts["documents"]} | account.counts_of("examples", "text_tokens", *_NOTES)

    def notes(self, account: Account) -> list[str]:
        return account.sentences(_NOTES)

    def why_no_examples(self, counts: Counter[str]) -> str:
        if not counts["long_examples"]:
            return super().why_no_examples(counts)
        return (
            f"has no conversation left: {counts['long_examples']:,} are too long. Raise data.seq_len. "
            "With data.long_examples=cut, a row must still hold all up to the end of the first answer."
        )

    @staticmethod
    def usage(data: DataDescription, vocabulary: Vocabulary) -> Usage:
        config = trained_format(vars(data))
        if config.keys:
            code = writing_code(config, data.custom_formats) + _CARD_CODE.format(cap=data.seq_len // 2)
        else:
            code = opening_code(config) + _CARD_CODE_WITHOUT_METADATA
        usage = usage_of(data, "on the assistant's turns of conversations", code)
        question = "What can you tell me?"
        record = {"messages": [{"role": "user", "content": question}]}
        return dataclasses.replace(
            usage,
            note=_CARD_NOTE if config.keys else "",
            text=question,
            arguments=f"{record['messages']}, add_generation_prompt=True",
            prompts=[
                chat_tokens(values, record, chat_template(vocabulary), config, data.seq_len)
                for values in usage.metadata
            ],
        )


class ChatDataModule(MetadataDataModule):
    """Conversations with metadata, for a causal language model. The loss is on the assistant's turns.

    A record has OpenAI's `messages`, ShareGPT's `conversations`, Alpaca's `instruction` with `output`, or `prompt` with
    `completion`. Its text tokens are all that the model must write after each generation prompt.

    Batches are those of `MetadataDataModule`.

    Example:
        ```python
        model = metalm.CausalLM("HuggingFaceTB/SmolLM2-135M-Instruct")
        metalm.Trainer(max_steps=100).fit(model, metalm.ChatDataModule("chats.jsonl", seq_len=128))
        ```

    Args:
        messages_field: The field, or dotted path, that holds the turns, if it has another name.
        chat_template: Jinja, or a file of it. The default is the tokenizer's, or a plain one if it has none.
        long_examples: `cut` a conversation after the last assistant turn that fits, or `skip` it. Either is reported.
        matched_with: Cut and order the text so that it is the same under each of these metadata settings.
        rows: `packed`, one example padded to `max_length` or to the `longest`, or a few fixed `buckets`.
    """

    spec_class = ChatSpec

    def __init__(
        self,
        train: Source | None = None,
        validation: ValidationSource | None = None,
        test: Source | None = None,
        *,
        messages_field: str | None = None,
        chat_template: str | None = None,
        long_examples: LongExamples = "cut",
        matched_with: list[MetadataConfig] | None = None,
        mixture: dict[str, Any] | None = None,
        stages: list[dict[str, Any]] | None = None,
        where: dict[str, Any] | None = None,
        tokenizer: Any = None,
        seq_len: int = 1024,
        batch_size: int = 8,
        metadata: MetadataConfig | None = None,
        add_characters: bool | None = None,
        rows: RowMode = "packed",
        buckets: int = 4,
        validation_fraction: float = 0.05,
        max_held_out: int | None = 2000,
        max_documents: int | None = None,
        on_bad_record: Literal["error", "skip"] = "error",
        read: ReadOptions | None = None,
        num_workers: int = 0,
        cache_dir: str | Path | None = None,
        seed: int = 0,
    ) -> None:
        DataModule.__init__(self, locals())


class _Part(NamedTuple):
    """A stretch of an example. Each array has an entry for each token."""

    tokens: np.ndarray
    kinds: np.ndarray
    is_target: np.ndarray


_EMPTY = _Part(np.empty(0, np.int64), np.empty(0, np.uint8), np.empty(0, bool))


class ChatAssembler(Assembler):
    """The template's tokens, with the prefix after BOS or else before them all. The assistant's turns are the text."""

    def __init__(
        self,
        table: ExampleTable,
        affixes: Affixes,
        vocabulary: Vocabulary,
        config: MetadataConfig,
        seed: int,
        controlled_keys: Sequence[str] | None,
        template: ChatTemplate,
    ) -> None:
        super().__init__(table, affixes, vocabulary, config, seed, controlled_keys)
        self._template = template

    def drawn_lengths(self, examples: np.ndarray) -> np.ndarray:
        return examples["bare_length"] + with_slack(self.affixes.budget(examples, self.drawn(examples)))

    def target_count(self, examples: np.ndarray) -> int:
        if self.trained.any():
            return int(self.assemble(examples).is_target.sum())
        return int(examples["text_tokens"].sum())

    def assemble(self, examples: np.ndarray) -> Assembled:
        shown = self.shown(examples)
        budgets = with_slack(self.affixes.budget(examples, shown)).tolist()
        written = np.asarray(shown.keys) & (examples["presence"] == GLOBAL)
        parts = [_EMPTY]
        lengths = np.zeros(len(examples), np.int64)
        for index, (row, (store, document)) in enumerate(zip(examples, self.table.documents(examples), strict=True)):
            example = stored_examples(store, document)[int(row["start"])].within(int(row["bare_length"]))
            budget = budgets[index]
            first = self._opening(example, row, written[index], budget) if budget else _EMPTY
            rest = _turns(example, after=example.lead_tokens if budget else 0)
            parts += [first, rest]
            lengths[index] = len(first.tokens) + len(rest.tokens)
        tokens, kinds, is_target = map(np.concatenate, zip(*parts, strict=True))
        starts = lengths.cumsum() - lengths
        is_target[starts] = False  # Nothing predicts an example's first token.
        if self._template.bos:
            kinds[starts] = Kind.BOS
        return Assembled(tokens, kinds, is_target, lengths)

    def _texts(self, row: np.void, written: np.ndarray) -> dict[str, str]:
        store = self.table.shards[row["shard"]].metadata
        first = int(row["document"]) * len(written)
        longest = self.affixes.cap * _MOST_CHARACTERS_PER_TOKEN
        indices = np.flatnonzero(written).tolist()
        return {
            self.config.keys[index]: stored_text(store, "value_texts", first + index)[:longest] for index in indices
        }

    def _opening(self, example: Example, row: np.void, written: np.ndarray, budget: int) -> _Part:
        """The example's lead, with the prefix of the keys that are `written`."""
        uncapped = opening(self._template, self.affixes.prefix, self._texts(row, written), example)
        tokens, in_prefix, keys, in_value = uncapped.within(example.lead_tokens + budget)
        number, start, epoch = (int(row[name]) for name in ("number", "start", "epoch"))
        for key, control in enumerate(self.controls):
            if control and (replaced := in_value & (keys == key)).any():
                occurrence = Occurrence(key, local=False, number=number, start=start, epoch=epoch)
                tokens[replaced] = control.tokens(int(replaced.sum()), occurrence)
        kinds = np.where(in_prefix, Kind.PREFIX.value, Kind.CONTEXT.value).astype(np.uint8)
        return _Part(tokens, kinds, is_target=np.isin(keys, np.flatnonzero(self.trained)))


def _turns(example: Example, after: int) -> _Part:
    """The example without its first `after` tokens."""
    kinds = np.full(len(example.ids), Kind.CONTEXT.value, np.uint8)
    for turn in example.turns:
        kinds[turn.start : turn.stop] = Kind.TEXT.value
    return _Part(example.ids[after:], kinds[after:], is_target=kinds[after:] == Kind.TEXT.value)
