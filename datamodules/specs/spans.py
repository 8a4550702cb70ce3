"""The spec of span corruption."""

from dataclasses import dataclass
from typing import Any, ClassVar

from datamodules.additions import sentinels
from datamodules.errors import MetalmError, require_at_least, require_choice
from datamodules.examples.assembly import Assembler
from datamodules.examples.spans import Corruption, SpanPolicy
from datamodules.objectives.framing import Frame
from datamodules.objectives.objective import Objective
from datamodules.objectives.spans import SpanObjective
from datamodules.planning.steps import RowMode, Shape
from datamodules.sources import Source
from datamodules.specs.documents import CausalSpec
from datamodules.store.corpus import Corpus
from datamodules.store.span_corpus import SpanCorpus
from datamodules.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True, eq=False)
class SpanCorruptionSpec(CausalSpec):
    noise_density: float = 0.15
    mean_span_length: float = 3.0
    span_key: str | None = None
    rows: RowMode = "buckets"

    task: ClassVar[str] = "text_to_text"
    takes_tags: ClassVar[bool] = False
    passed_on: ClassVar[tuple[str, ...]] = ("text_field", "noise_density", "mean_span_length", "span_key")

    def __post_init__(self) -> None:
        require_choice("data.rows", self.rows, ("buckets", "max_length", "longest"))
        require_at_least("data.mean_span_length", self.mean_span_length, 1)
        if isinstance(self.noise_density, str) or not 0 < self.noise_density <= 0.9:
            raise MetalmError(f"data.noise_density is {self.noise_density!r}. Give a number above 0, up to 0.9.")
        super().__post_init__()
        self._refuse_training_on_metadata("Metadata is never hidden, so it cannot be trained on.")
        if self.span_key in self.metadata.keys:
            raise MetalmError(
                f"data.span_key is {self.span_key!r}, whose values would give the spans away. "
                "Remove it from data.metadata.keys."
            )

    @property
    def corruption(self) -> Corruption:
        return Corruption(self.noise_density, self.mean_span_length, self.span_key is not None, self.seq_len)

    @property
    def limit(self) -> Shape:
        return (self.seq_len, self.corruption.target_len)

    def corpus(self, source: Source, role: str) -> Corpus:
        key = self.span_key
        if key is None:
            return super().corpus(source, role)
        path = self.metadata.paths.get(key)
        return SpanCorpus(source=source, role=role, options=self.read, text_field=self.text_field, key=key, path=path)

    def policy(self, vocabulary: Vocabulary, split: str) -> SpanPolicy:
        frame, target_frame = _frames(vocabulary)
        return SpanPolicy(
            self.seq_len,
            self.long_documents,
            self.min_last_chunk,
            end_every_chunk=True,
            corruption=self.corruption,
            sentinels=len(_sentinel_ids(vocabulary)),
            special_tokens=frame.size,
            target_special_tokens=target_frame.size,
        )

    def objective(self, assembler: Assembler, vocabulary: Vocabulary, classes: dict[str, int]) -> Objective:
        policy = self.policy(vocabulary, "train")
        ids = _sentinel_ids(vocabulary)
        return SpanObjective(assembler, policy, _frames(vocabulary), ids, vocabulary.pad_id, self.seed)

    def described(self, vocabulary: Vocabulary) -> dict[str, Any]:
        return {
            "objective": "span_corruption",
            "target_len": self.corruption.target_len,
            "allowed_special": list(sentinels(vocabulary.tokenizer)),
        }

    def fixed_settings(self) -> dict[str, Any]:
        own = {f"data.{name}": getattr(self, name) for name in ("noise_density", "mean_span_length", "span_key")}
        return super().fixed_settings() | own


def _frames(vocabulary: Vocabulary) -> tuple[Frame, Frame]:
    tokenizer = vocabulary.tokenizer
    input_frame = Frame(tokenizer("a"), texts=1, end=vocabulary.eos_id)
    target_frame = Frame(tokenizer(text_target="a"), texts=1, end=vocabulary.eos_id)
    return input_frame, target_frame


def _sentinel_ids(vocabulary: Vocabulary) -> list[int]:
    ids = list(sentinels(vocabulary.tokenizer).values())
    if not ids or vocabulary.eos_id is None:
        raise MetalmError(
            "The tokenizer has no EOS token, or no sentinels. Use one that has, such as T5's, or list "
            "<extra_id_0>, <extra_id_1> and so on in data.metadata.special_tokens."
        )
    return ids
