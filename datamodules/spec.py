"""The frozen settings that every task's data has. The stages learn all they need of a task from its spec's methods."""

import abc
import dataclasses
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar, get_args

from datamodules.batching.assembly import Assembler, WholeValues
from datamodules.batching.collation import Objective
from datamodules.batching.packing import RowMode, Shape, Weights
from datamodules.batching.run import StageSettings
from datamodules.description import SeenText
from datamodules.errors import MetalmError, require_at_least, require_choice, suggestion
from datamodules.metadata.config import MetadataConfig, has_constant_prefix
from datamodules.metadata.transforms import checked_where
from datamodules.read.options import ReadOptions, Source
from datamodules.store.arrays import Store
from datamodules.store.builder import Origin, PreparedSource
from datamodules.store.cache import cache_folder
from datamodules.store.checks import Account
from datamodules.store.cutting import Affixes, Policy
from datamodules.store.examples import ExampleTable, content_digest, examples_digest, metadata_digest
from datamodules.store.text import Corpus, TextUse
from datamodules.store.tokenising import Encoder
from datamodules.store.vocabulary import Vocabulary
from datamodules.upgrading import chunk_digests

SPLITS = ("train", "validation", "test")
# Checkpoints record which order of the data they follow, and a resumed run keeps it, with its hold-out and tokenizer.
ORDER = 4
_MINIMUMS = {"seq_len": 8, "batch_size": 1, "buckets": 1, "seed": 0, "num_workers": 0}

_SHARES_TOLERANCE = 1e-6

Nested = TypeVar("Nested")


@dataclass(frozen=True, kw_only=True, eq=False)
class DataSpec(abc.ABC):
    """The data modules' arguments, checked. `dataclasses.replace` gives other settings, and checks them again."""

    train: Source | None = None
    validation: Any = None
    test: Source | None = None
    mixture: Any = None
    stages: Any = None
    where: dict[str, Any] | None = None
    tokenizer: Any = None
    seq_len: int = 512
    batch_size: int = 8
    metadata: MetadataConfig = dataclasses.field(default_factory=MetadataConfig)
    add_characters: bool | None = None
    rows: RowMode = "packed"
    buckets: int = 4
    validation_fraction: float = 0.05
    max_held_out: int | None = 2000
    max_documents: int | None = None
    on_bad_record: Literal["error", "skip"] = "error"
    read: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    num_workers: int = 0
    cache_dir: Path | None = None
    seed: int = 0
    matched_with: Sequence[MetadataConfig] = ()
    # These are not arguments.
    order: int = ORDER
    controlled_keys: Sequence[str] | None = None  # The keys that `noise` or `shuffled` replaces. The default is all.
    # By split, the numbers of the documents that are not scored. The default is those that the training data has.
    unscored: Mapping[str, Sequence[int]] | None = None
    seen_by_model: SeenText | None = None  # Where a trained model is being scored.
    characters: Sequence[str] | None = None  # Those to add in place of the data's own. An experiment's arms share them.
    # An experiment's chunks and steps leave space for `matched_with` alone. Rows are widened for what needs more.
    pinned: bool = False
    scored_rows: int | None = None  # Score only about so many rows of a split, spread evenly over it.
    inherited: Sequence[str] = ()  # The settings that were taken from a trained model.

    task: ClassVar[str]  # The kind of Lightning module that takes its batches.
    variant: ClassVar[str | None] = None  # The description's `objective`, where one task has several kinds of data.
    takes_tags: ClassVar[bool] = True  # Whether the task accepts local metadata, which marks spans of the text.
    # What a trained model passes on to other data of its kind, beside the fields of its description.
    passed_on: ClassVar[tuple[str, ...]] = ()
    fixed_on_resume: ClassVar[tuple[str, ...]] = ()  # The task's own settings that a resumed run must not change.
    kept_on_resume: ClassVar[tuple[str, ...]] = ()  # The fields that a run settles when it begins, beside the order.

    def __post_init__(self) -> None:
        for name, least in _MINIMUMS.items():
            require_at_least(f"data.{name}", getattr(self, name), least)
        for name in ("max_documents", "max_held_out"):
            if getattr(self, name) is not None:
                require_at_least(f"data.{name}", getattr(self, name), 1)
        require_choice("data.rows", self.rows, get_args(RowMode))
        require_choice("data.on_bad_record", self.on_bad_record, ("error", "skip"))
        if not 0 <= self.validation_fraction < 1:
            raise MetalmError(
                f"data.validation_fraction is {self.validation_fraction}. Give a number from 0 to below 1."
            )
        if self.mixture is not None and self.train is not None:
            raise MetalmError("data.mixture stands in place of data.train. Remove one of them.")
        cache_folder(self.cache_dir)  # Refuses a URL.

        self.set_field("cache_dir", self.cache_dir and Path(self.cache_dir))
        self.set_field("metadata", _nested("data.metadata", self.metadata, MetadataConfig))
        self.set_field("read", _nested("data.read", self.read, ReadOptions))
        matched = (_nested("data.matched_with", config, MetadataConfig) for config in self.matched_with or ())
        self.set_field("matched_with", tuple(matched))
        self.set_field("where", checked_where("data.where", self.where))
        self.set_field("mixture", checked_mixture(self.mixture))
        self.set_field("stages", checked_stages(self.stages, list(self.mixture or ()), self.metadata))
        for name, source in self.validation_sets.items():
            require_name(f"data.validation.{name}", name)
            require_source(f"data.validation.{name}", source)
        for role in ("train", "test"):
            if getattr(self, role) is not None:
                require_source(f"data.{role}", getattr(self, role))
        self.stage_settings()  # Refuses a mixture whose weights are all 0.

    def set_field(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    @abc.abstractmethod
    def corpus(self, source: Source, role: str) -> Corpus:
        """How the texts are found in a source's records."""

    @abc.abstractmethod
    def policy(self, vocabulary: Vocabulary, split: str) -> Policy:
        """How documents become examples."""

    @abc.abstractmethod
    def objective(self, assembler: Assembler, vocabulary: Vocabulary) -> Objective:
        """How examples become batches."""

    @abc.abstractmethod
    def summary(self, account: Account) -> dict[str, Any]:
        """The counts that `metalm inspect` shows."""

    @abc.abstractmethod
    def notes(self, account: Account) -> list[str]:
        """What was skipped, dropped or cut, a sentence each."""

    def why_no_documents(self, corpus: Corpus, counts: Counter[str]) -> str:
        """The error message, after the name of the setting, for a source in which no record can be used."""
        return (
            f"has no example to use: of {counts['records']} records, {counts['bad_records']} are bad. "
            f"Check the source, and that it has {corpus.text_fields}."
        )

    def why_no_examples(self, counts: Counter[str]) -> str:
        """Likewise, for a source that has documents, none of which became an example."""
        return (
            "has nothing left to train on: its few documents are all held out. "
            "Give it more, set data.validation, or set data.validation_fraction=0."
        )

    def check_examples(self, sources: Sequence[PreparedSource], table: ExampleTable, vocabulary: Vocabulary) -> None:
        """Raise an error, or warn, if the prepared examples cannot be what the user meant."""
        return

    def require_answers(self, sources: Sequence[PreparedSource]) -> None:
        """Refuse to score test data that can only be predicted."""
        return

    def digests(self, table: ExampleTable, vocabulary: Vocabulary) -> dict[str, str]:
        """Hashes of a split's content, under the names that an error message shows."""
        if self.order == 1:
            return chunk_digests(table)
        return {
            "text": content_digest(table, "text", "second"),
            "metadata": metadata_digest(table),
            "chunks": examples_digest(table),
        }

    def copy_key(self, text: Store, document: int) -> bytes:
        """What two documents with the same first text must also share, for one to be a copy of the other."""
        return b""

    def for_vocabulary(self, corpus: Corpus, vocabulary: Vocabulary) -> Corpus:
        """The corpus, with what it needs of the tokenizer beside its encoder."""
        return corpus

    def assembler(
        self, table: ExampleTable, affixes: Affixes, vocabulary: Vocabulary, config: MetadataConfig
    ) -> Assembler:
        # Runs before order 4 cut or repeated a shuffled value to the length of the real one.
        whole_values = WholeValues(self.seq_len, may_grow=self.pinned) if self.order >= 4 else None
        return Assembler(table, affixes, vocabulary, config, self.seed, self.controlled_keys, whole_values)

    def encoder(self, vocabulary: Vocabulary) -> Encoder:
        return vocabulary

    def template(self, vocabulary: Vocabulary) -> Any:
        """The chat template that a prompt goes through, if the task has one."""
        return None

    @property
    def text_uses(self) -> tuple[TextUse, TextUse]:
        """What a record's first and second text are to the model, which decides whether characters are added."""
        return ("target", "ignored")

    def whole_tokens(self, vocabulary: Vocabulary) -> list[str]:
        """The special tokens that texts or metadata may spell."""
        return list(self.metadata.special_tokens)

    def inheritable(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a trained model's settings that go with this spec's own."""
        return dict(settings)

    @property
    def limit(self) -> Shape:
        """The longest shape."""
        return (self.seq_len,)

    @property
    def languages(self) -> tuple[str | None, str | None]:
        """The tokenizer's codes for inputs and for targets. None keeps its own."""
        return (None, None)

    def described(self, vocabulary: Vocabulary) -> dict[str, Any]:
        """The task's own fields of the `DataDescription`."""
        return {}

    def source(self, role: str) -> Any:
        """What is given for a role, or None."""
        return self.mixture if role == "train" and self.mixture else getattr(self, role)

    @property
    def holds_out(self) -> bool:
        """Whether the validation data is a share of the training data."""
        return self.source("validation") is None and self.validation_fraction > 0

    @property
    def validation_sets(self) -> dict[str, Source]:
        """The named sets, if `validation` is a mapping that is no Hub data set."""
        is_named = isinstance(self.validation, Mapping) and "name" not in self.validation
        if not is_named:
            return {}
        if not self.validation:
            raise MetalmError("data.validation names no set. Write it as {news: news.jsonl}, or leave it out.")
        return {str(name): source for name, source in self.validation.items()}

    def origins(self, role: str) -> list[Origin]:
        """The sources of a role. Only those of a mixture and named validation sets have names."""
        shared = tuple((self.where or {}).items())
        scored = [*self.origins("validation"), *self.origins("test")] if role == "train" and self.order > 2 else []
        excluded = tuple(origin.corpus for origin in scored)
        if role == "train" and self.mixture:
            return [
                Origin(
                    name=name,
                    setting=f"data.mixture.{name}",
                    corpus=self.corpus(entry.source, role),
                    where=(*shared, *(entry.where or {}).items()),
                    where_setting=f"data.mixture.{name}.where" if entry.where else "data.where",
                    excluded=excluded,
                )
                for name, entry in self.mixture.items()
            ]
        has_named_sets = role == "validation" and self.validation_sets
        sources = self.validation_sets if has_named_sets else {"": self.source(role)}
        return [
            Origin(
                name=name,
                setting=f"data.{role}.{name}".rstrip("."),
                corpus=self.corpus(source, role),
                where=shared,
                excluded=excluded,
            )
            for name, source in sources.items()
            if source is not None
        ]

    def stage_settings(self) -> list[StageSettings]:
        """Every run has one stage at least, and a cooldown is a second."""
        metadata = self.written_metadata
        if self.stages:
            return [
                StageSettings(
                    stage.share, self._weights(stage.weights), dataclasses.replace(metadata, **stage.metadata)
                )
                for stage in self.stages
            ]
        first = StageSettings(1 - metadata.cooldown, self._weights(None), metadata)
        without_metadata = dataclasses.replace(metadata, condition="absent")
        cooldown = StageSettings(metadata.cooldown, first.weights, without_metadata)
        return [first, cooldown] if metadata.cooldown else [first]

    @property
    def written_metadata(self) -> MetadataConfig:
        """The metadata settings in effect. Checkpoints of format 1 wrote no `prefix_start` if there were no keys."""
        is_ignored = self.order == 1 and has_constant_prefix(self.metadata)
        return dataclasses.replace(self.metadata, prefix_start="") if is_ignored else self.metadata

    def _weights(self, by_name: Mapping[str, float] | None) -> Weights:
        if not self.mixture:
            return (1.0,)
        weights = [by_name.get(name, 0.0) if by_name else entry.weight for name, entry in self.mixture.items()]
        if not any(weights):
            raise MetalmError("data.mixture gives no source a weight above 0. Give one a weight.")
        return tuple(weight / sum(weights) for weight in weights)

    def fixed_settings(self) -> dict[str, Any]:
        """What must not change when a run is resumed, as JSON values that are named for the error message."""
        settings = {f"data.{name}": getattr(self, name) for name in ("seq_len", "rows", "buckets", "seed")}
        settings |= {f"data.metadata.{name}": value for name, value in self.metadata.to_dict().items()}
        settings["data.mixture"] = self.mixture and {name: entry.weight for name, entry in self.mixture.items()}
        settings["data.stages"] = self.stages and [dataclasses.asdict(stage) for stage in self.stages]
        return json.loads(json.dumps(settings)) | {f"data.{name}": getattr(self, name) for name in self.fixed_on_resume}

    def refuse_training_on_metadata(self, reason: str) -> None:
        if any(stage.metadata.train_on for stage in self.stage_settings()):
            raise MetalmError(f"{reason} Remove data.metadata.train_on.")


@dataclass(frozen=True)
class WeightedSource:
    source: Source
    weight: float = 1.0
    where: dict[str, Any] | None = None


@dataclass(frozen=True)
class Stage:
    share: float
    weights: dict[str, float] | None = None  # Without any, those of the mixture.
    metadata: Mapping[str, Any] = field(default_factory=dict)  # Changes to `data.metadata`.


def checked_mixture(mixture: Mapping[str, Any] | None) -> dict[str, WeightedSource] | None:
    """The sources by name, in sorted order, so that the order in which they are written changes no batch."""
    if mixture is None:
        return None
    if not isinstance(mixture, Mapping) or not mixture:
        raise MetalmError("data.mixture names no source. Write it as {web: {source: web.jsonl, weight: 3}}.")
    entries = {str(name): entry for name, entry in mixture.items()}
    checked = {}
    for name, entry in sorted(entries.items()):
        setting = f"data.mixture.{name}"
        require_name(setting, name)
        values = _values(setting, entry, WeightedSource)
        require_source(f"{setting}.source", values.get("source"))
        weight = _weight(f"{setting}.weight", values.get("weight", 1.0))
        where = checked_where(f"{setting}.where", values.get("where"))
        checked[name] = WeightedSource(values["source"], weight, where)
    return checked


def checked_stages(
    stages: Sequence[Any] | None, sources: Collection[str], metadata: MetadataConfig
) -> tuple[Stage, ...] | None:
    if stages is None:
        return None
    if not isinstance(stages, list | tuple) or not stages:
        raise MetalmError("data.stages lists no stage. Write it as [{share: 0.9}, {share: 0.1, metadata: ...}].")
    if metadata.cooldown:
        raise MetalmError(
            "data.metadata.cooldown is shorthand for a last stage, so it cannot go with data.stages. "
            f"Add the stage {{share: {metadata.cooldown}, metadata: {{probability: 0}}}} instead."
        )
    checked = tuple(_stage(f"data.stages[{number}]", stage, sources, metadata) for number, stage in enumerate(stages))
    total = math.fsum(stage.share for stage in checked)
    if abs(total - 1) > _SHARES_TOLERANCE:
        raise MetalmError(f"The shares of data.stages add up to {total:.7g}. Make them add up to 1.")
    return checked


def require_source(setting: str, source: object) -> None:
    if source is None:
        raise MetalmError(f"{setting} is missing. Give files, a glob or a data set.")
    if type(source) is dict and "name" not in source:
        raise MetalmError(
            f"{setting} is a dict with the keys {list(source)[:5]}. "
            "Give files, a glob, a list of records, or a Hub data set as {name: ...}."
        )


def require_name(setting: str, name: str) -> None:
    """Names become parts of the names of logged figures."""
    if not re.fullmatch(r"\w[\w +-]*", name):
        raise MetalmError(f"{setting!r} has a name that cannot be logged. Use letters, digits, spaces and + - _")


def _stage(setting: str, stage: object, sources: Collection[str], metadata: MetadataConfig) -> Stage:
    values = _values(setting, stage, Stage)
    share = values.get("share")
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share <= 1:
        raise MetalmError(f"{setting}.share is {share!r}. Give the stage's share of the run, above 0 and up to 1.")
    weights = values.get("weights")
    if weights is not None:
        weights = _stage_weights(f"{setting}.weights", weights, sources)
    changes = _values(f"{setting}.metadata", values.get("metadata") or {}, MetadataConfig)
    try:
        changed = dataclasses.replace(metadata, **changes)
    except (MetalmError, TypeError) as error:
        raise MetalmError(f"{setting}: {error}") from error
    for name in ("special_tokens", "cooldown"):
        if getattr(changed, name) != getattr(metadata, name):
            raise MetalmError(f"{setting}.metadata.{name} holds for the whole run. Set it in data.metadata.")
    plain = changed.to_dict()
    return Stage(share, weights, {name: plain[name] for name in changes})


def _stage_weights(setting: str, weights: object, sources: Collection[str]) -> dict[str, float]:
    if not sources:
        raise MetalmError(f"{setting} has no sources to weigh. Name them in data.mixture, in place of data.train.")
    if not isinstance(weights, Mapping):
        raise MetalmError(f"{setting} is {weights!r}. Give a weight for each source by its name.")
    for name in map(str, weights):
        if name not in sources:
            raise MetalmError(
                f"{setting} names {name!r}, and data.mixture has only {', '.join(sources)}.{suggestion(name, sources)}"
            )
    checked = {str(name): _weight(f"{setting}.{name}", weight) for name, weight in weights.items()}
    if not any(checked.values()):
        raise MetalmError(f"{setting} gives no source a weight above 0. Give one, or leave `weights` out.")
    return checked


def _weight(setting: str, weight: object) -> float:
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise MetalmError(f"{setting} is {weight!r}. Give a number of at least 0.")
    return float(weight)


def _nested(setting: str, value: object, cls: type[Nested]) -> Nested:
    """An instance of a dataclass, from one, from a mapping of its arguments, or from None."""
    return value if isinstance(value, cls) else cls(**_values(setting, value or {}, cls))


def _values(setting: str, value: object, cls: type) -> dict[str, Any]:
    """The fields of a dataclass, from one or from a mapping."""
    names = [each.name for each in dataclasses.fields(cls)]
    if isinstance(value, cls):
        return {name: getattr(value, name) for name in names}
    if not isinstance(value, Mapping):
        raise MetalmError(f"{setting} is {value!r:.60}. Give a mapping with keys such as {', '.join(names[:3])}.")
    for name in value:
        if name not in names:
            raise MetalmError(f"There is no setting {setting}.{name}.{suggestion(str(name), names)}")
    return dict(value)
