"""The spec of conversations."""

import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

from datamodules.chat.choosing import TEMPLATE_FILE, chat_template, reads_the_clock, today
from datamodules.chat.exported import with_prefix
from datamodules.chat.template import ChatTemplate
from datamodules.errors import MetalmError, require_choice
from datamodules.examples.affixes import Affixes
from datamodules.examples.assembly import Assembler
from datamodules.examples.conversations import ChatAssembler, TurnPolicy
from datamodules.examples.fitting import LongExamples
from datamodules.examples.table import ExampleTable
from datamodules.metadata.config import MetadataConfig, trained_format
from datamodules.metadata.formats import is_custom
from datamodules.objectives.causal import CausalObjective
from datamodules.objectives.objective import Objective
from datamodules.sources import Source
from datamodules.specs.base import DataSpec
from datamodules.store.character_corpus import TextUse
from datamodules.store.conversations import ChatCorpus
from datamodules.store.corpus import Corpus
from datamodules.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True, eq=False)
class ChatSpec(DataSpec):
    messages_field: str | None = None
    chat_template: str | None = None
    long_examples: LongExamples = "cut"
    seq_len: int = 1024
    # This is not an argument. It is the day on which the run began, which a template writes for today's date.
    date: str = dataclasses.field(default_factory=today)

    task: ClassVar[str] = "causal_lm"
    takes_tags: ClassVar[bool] = False
    kept_on_resume: ClassVar[tuple[str, ...]] = ("date",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("data.long_examples", self.long_examples, get_args(LongExamples))
        self._set("chat_template", self.chat_template and str(self.chat_template))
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
        if reads_the_clock(template.source):
            warnings.warn(
                "The chat template writes today's date, and this run began before metalm recorded its first date. "
                "To resume with the same tokens, keep data.cache_dir.",
                stacklevel=1,
            )
        # Only the tokens that the template can write, so that adding a marker tokenises nothing again.
        written = template.source + "".join(template.variables.values())
        controls = {index: text for index, text in template.controls.texts.items() if text in written}
        return dataclasses.replace(
            corpus, template=template.source, variables=template.variables, control_tokens=controls
        )

    def policy(self, vocabulary: Vocabulary, split: str) -> TurnPolicy:
        return TurnPolicy(self.seq_len, self.long_examples)

    def assembler(
        self, table: ExampleTable, affixes: Affixes, vocabulary: Vocabulary, config: MetadataConfig
    ) -> Assembler:
        template = self.template(vocabulary)
        return ChatAssembler(table, affixes, vocabulary, config, self.seed, self.controlled_keys, template)

    def objective(self, assembler: Assembler, vocabulary: Vocabulary, classes: dict[str, int]) -> Objective:
        return CausalObjective(assembler, vocabulary.pad_id)

    def described(self, vocabulary: Vocabulary) -> dict[str, Any]:
        template = self.template(vocabulary)
        custom_formats = [key for key in self.metadata.keys if is_custom(key)]
        stages = [stage.metadata for stage in self.stages or ()]
        config = trained_format({"metadata": self.written_metadata.to_dict(), "stage_metadata": stages})
        exported = with_prefix(template, config, custom_formats)
        return {
            "objective": "chat",
            "end_of_turn_id": template.end_of_turn_id,
            "tokenizer_files": vocabulary.files | {TEMPLATE_FILE: exported},
        }

    def fixed_settings(self) -> dict[str, Any]:
        return super().fixed_settings() | {"data.long_examples": self.long_examples}
