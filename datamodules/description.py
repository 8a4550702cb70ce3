"""All that a Lightning module knows about its data. It is kept in checkpoints and exports."""

import dataclasses
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from datamodules.store.vocabulary import Vocabulary, decode_layout, tokenizer_from, write_files

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# By a description's objective, or else its task: the spec whose `usage` tells a model card of such data.
_SPECS = {
    "causal_lm": "causal:CausalSpec",
    "chat": "chat.module:ChatSpec",
    "masked_lm": "masked:MaskedSpec",
    "span_corruption": "spans.module:SpanCorruptionSpec",
    "text_to_text": "pairs.text_to_text:TextToTextSpec",
    "classification": "pairs.classification:ClassificationSpec",
}


@dataclass(frozen=True)
class Usage:
    """What a model card says of the data."""

    purpose: str  # It completes "It was trained ...".
    note: str  # On the tokens of training.
    code: str  # Python that defines `training_tokens`.
    prefix: str  # An example, or empty for a model that reads no metadata.
    metadata: list[dict[str, Any]]  # Values to steer the model with.
    text: str = "The"  # The example input.
    arguments: str = '"The"'  # That input, as the arguments of `training_tokens` after the metadata.
    prompts: list[list[int]] = field(default_factory=list)  # Its tokens under each `metadata`, for a causal model.
    takes_tags: bool = False


@dataclass(frozen=True, kw_only=True)
class DataDescription:
    task: str
    tokenizer_files: dict[str, str] = field(repr=False)  # By file name, so that no Hub is needed to rebuild it.
    vocab_size: int
    added_tokens: dict[str, int]
    bos_id: int | None
    eos_id: int | None
    pad_id: int
    seq_len: int
    packed: bool
    metadata: dict[str, Any]
    custom_formats: list[str] = field(default_factory=list)  # Keys whose format is the user's code.
    held_out: float = 0.0  # The share of the training source that was kept for validation.
    held_out_by_source: dict[str, float] = field(default_factory=dict)  # Less, where `max_held_out` cut it short.
    training_text: str = ""  # A digest of the training sources' texts.
    label_names: list[str] = field(default_factory=list)  # A batch's labels are indices into these.
    labels_are_sorted: bool = False  # Neither the user, the model nor the data put them in this order.
    regression: bool = False
    multi_label: bool = False
    metrics: list[str] = field(default_factory=list)  # A classifier's, beside the loss.
    target_len: int | None = None
    target_language: str | None = None
    input_template: str | None = None
    objective: str | None = None  # Where a task has several kinds of data: `chat` or `span_corruption`.
    end_of_turn_id: int | None = None
    end_of_call_id: int | None = None
    allowed_special: list[str] = field(default_factory=list)  # The special tokens that inputs and outputs may have.
    adds_characters: bool = False  # The tokenizer's model may then have more pieces than the network has rows.
    new_characters: list[int] = field(default_factory=list)  # The first and the stop id of those that this data added.
    settings: dict[str, Any] = field(default_factory=dict)  # The data's other settings that later use must repeat.
    stage_metadata: list[dict[str, Any]] = field(default_factory=list)  # What each stage changed in `metadata`.
    # These two are for the model card. For each global key: its commonest values as written, with their shares.
    common_values: dict[str, dict[str, float]] = field(default_factory=dict, compare=False)
    outcome: dict[str, Any] = field(default_factory=dict, compare=False)  # The run's length, devices and scores.

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def write_tokenizer(self, folder: Path) -> None:
        from datamodules.tasks.chat.prefix import files_to_export

        write_files(files_to_export(self), folder)

    def usage(self) -> Usage:
        name = _SPECS.get(self.objective or "", _SPECS[self.task])
        vocabulary = Vocabulary(self.load_tokenizer(), [*self.metadata["special_tokens"], *self.allowed_special])
        return pkgutil.resolve_name(f"datamodules.tasks.{name}").usage(self, vocabulary)

    def load_tokenizer(self) -> "PreTrainedTokenizerBase":
        return tokenizer_from(self.tokenizer_files)

    def load_decoder(self) -> "PreTrainedTokenizerBase":
        """The tokenizer, for turning outputs into text. One with language codes cannot save how it decodes layout."""
        tokenizer = self.load_tokenizer()
        if self.adds_characters:
            decode_layout(tokenizer)
        return tokenizer


class SeenText(NamedTuple):
    """What a model's description tells of the text that it was trained on."""

    digest: str
    held_out: float
    held_out_by_source: Mapping[str, float]

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "SeenText":
        return cls(stored["training_text"], stored["held_out"], stored["held_out_by_source"])

    def unseen_share(self, source: str) -> float:
        """The share of a source, by its name, that is safe to hold out and score."""
        shares = self.held_out_by_source
        return shares.get(source, min(shares.values(), default=self.held_out))


@dataclass(frozen=True, kw_only=True)
class ModelDefaults:
    """What a model offers to a data module, before a run sets either of them up."""

    stage: str = "fit"
    tokenizer: Any = None  # A tokenizer or its name.
    has_added_characters: bool = False  # Then no other tokenizer gives the ids that the model has learnt.
    labels: Sequence[str] = ()
    trained_on: Mapping[str, Any] | None = None  # A `DataDescription`, as a checkpoint or an export stores it.
    data_state: Mapping[str, Any] | None = None  # The data module's part of the checkpoint that is about to be loaded.


@runtime_checkable
class DescribedData(Protocol):
    """A data module, as a Lightning module sees it."""

    def describe(self) -> DataDescription: ...

    def total_steps(self) -> int:
        """The optimizer steps of the whole run."""


@runtime_checkable
class TakesDefaults(Protocol):
    """A data module that may leave its tokenizer, its classes and its settings to the model."""

    def use_defaults(self, defaults: ModelDefaults) -> None:
        """Take what the model offers, wherever the user has set nothing."""


def match_label(label: str, names: list[str]) -> int | None:
    """Find a label among names: as it is, then whatever its case, then as an index if no name is a number.

    >>> [match_label(label, ["NEGATIVE", "POSITIVE"]) for label in ("positive", "0", "2")]
    [1, 0, None]
    """
    if names.count(label) == 1:
        return names.index(label)
    folded = [name.casefold() for name in names]
    if folded.count(label.casefold()) == 1:
        return folded.index(label.casefold())
    if any(name.isdecimal() for name in names):
        return None
    indices = {str(index): index for index in range(len(names))}
    return indices.get(label)
