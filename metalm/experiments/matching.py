"""Each arm's data. All arms of a setting cut and order the text alike, and are scored on the same tokens."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.base import DataModule
from datamodules.errors import MetalmError
from datamodules.metadata.config import MetadataConfig, format_settings
from datamodules.spec import ORDER
from datamodules.split import Split, trained_copies
from datamodules.tasks.causal import DocumentSpec, MetadataDataModule
from datamodules.tasks.pairs.classification import ClassificationDataModule, ClassificationSpec
from datamodules.upgrading import recorded_formats
from metalm.evaluation.breakdowns import always_shown
from metalm.experiments.folders import Record, RunFolder
from metalm.run_config import RunConfig

# All arms are scored with the baseline's values of these, which would be unfair to an arm trained with other values.
_SCORED_ALIKE = ("spec_class", "chat_template", "pair_field", "label_field", "labels", "multi_label", "glue_task")


def build_data(config: RunConfig, tokenizer: str | None = None) -> DataModule:
    data = config.build("data")
    if not isinstance(data, MetadataDataModule | ClassificationDataModule):
        raise MetalmError("An experiment trains on documents, conversations or classes. Change data.class_path.")
    if isinstance(data.spec, ClassificationSpec) and data.spec.fields().numeric:
        raise MetalmError("An experiment compares log losses, and a regression has none. Use data with classes.")
    if data.spec.source("train") is None:
        raise MetalmError("An experiment needs training and validation data. Set data.train and data.validation.")
    return data.replace(tokenizer=tokenizer) if tokenizer else data


@dataclass(frozen=True, kw_only=True)
class Pins:
    """What a setting's first run settles for all later ones, whichever arms come and go. Each run records it."""

    order: int  # The version of the data order.
    kept: Mapping[str, Any]  # What any resumed run keeps, such as the date in a chat template.
    formats: Sequence[Mapping[str, Any]]  # The metadata that chunks and rows leave space for.
    characters: Sequence[str]  # Those that are added to the tokenizer.

    def applied_to(self, data: DataModule) -> DataModule:
        """The same initial weights need the same vocabulary, so a later arm's markers come after the pinned ones."""
        markers = list(dict.fromkeys([*self.formats[0]["special_tokens"], *data.metadata.special_tokens]))
        return data.replace(
            metadata=dataclasses.replace(data.metadata, special_tokens=markers),
            matched_with=self.formats,
            pinned=True,
            order=self.order,
            characters=self.characters,
            **{name: self.kept[name] for name in data.spec.kept_on_resume if name in self.kept},
        )


def find_pins(arms: Sequence[DataModule], earlier: Sequence[RunFolder]) -> Pins:
    """Those of the earlier runs, or else those that give all these arms space. `arms` has the baseline first."""
    records = [run.record() or {} for run in earlier]
    names = [each.name for each in dataclasses.fields(Pins)]
    for record in records:
        if "formats" in record:
            return Pins(**{name: record[name] for name in names})
    spec = arms[0].spec
    kept: Record = next((record["kept"] for record in records if "kept" in record), {})
    configs = [config for data in arms for config in _formats(data)]
    # Folders of formats 1 and 2 pinned no formats. Once a second seed has begun, their records name all their arms.
    if len({run.name.rpartition("/")[2] for run, record in zip(earlier, records, strict=True) if record}) > 1:
        configs = [config for record in records if record for config in recorded_formats(record)]
    configs += [config for data in arms for config in data.matched_with]
    markers = sorted({marker for config in configs for marker in config.special_tokens})
    formats = {json.dumps(format_settings(config) | {"special_tokens": markers}): None for config in configs}
    pins = Pins(
        order=min((record.get("order", 1) for record in records), default=ORDER),
        kept={name: kept.get(name, getattr(spec, name)) for name in spec.kept_on_resume},
        formats=list(map(json.loads, formats)),
        characters=(),
    )
    lacking = (pins.applied_to(data).replace(characters=None).lacking_characters() for data in arms)
    return dataclasses.replace(pins, characters=sorted(set().union(*lacking)))


def _formats(data: DataModule) -> list[MetadataConfig]:
    return [data.metadata, *(stage.metadata for stage in data.spec.stage_settings())]


def keeping_its_hold_out(data: DataModule, arm: str, earlier: Sequence[RunFolder]) -> DataModule:
    """A validation set that is given later does not put the documents that were held out back into training."""
    runs = [run for run in earlier if run.arm == arm] or earlier
    share = runs[0].held_out() if runs and not data.spec.holds_out else 0.0
    return data.replace(validation=None, validation_fraction=share) if share else data


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """How one arm is scored."""

    data: Mapping[str, DataModule]  # By condition.
    intended: str  # The condition that the arm is meant to be used under.
    views: Mapping[str, str]  # Its condition in each table of losses.

    @property
    def as_intended(self) -> DataModule:
        return self.data[self.intended]


def match_scoring(arms: Mapping[str, DataModule], baseline: str, names_a_condition: bool) -> dict[str, Scoring]:
    """`arms` has each arm's pinned data with `evaluation` applied, which may name a condition for them all."""
    if len({data.vocabulary.text_digest for data in arms.values()}) > 1:
        raise MetalmError("The arms have different tokenizers, so their losses do not compare. Set data.tokenizer.")
    for name in _SCORED_ALIKE:
        if len({repr(getattr(data, name, None)) for data in arms.values()}) > 1:
            setting = "class_path" if name == "spec_class" else name
            raise MetalmError(f"The arms are scored on the same tokens, so give them one data.{setting}.")
    # Every document's loss is stored. The report leaves out those that are trained on, which depends on the arms.
    changes: dict[str, Any] = {"seed": 0, "stages": None, "unscored": {}}
    changes["seq_len"] = min(data.seq_len for data in arms.values())
    specs = [data.spec for data in arms.values() if isinstance(data.spec, DocumentSpec)]
    if len({(spec.long_documents, spec.min_last_chunk) for spec in specs}) > 1:
        changes |= {"long_documents": "chunk", "min_last_chunk": 0}
    common = arms[baseline].replace(**changes)

    scorings = {}
    for name, data in arms.items():
        stages = [stage.metadata for stage in data.spec.stage_settings()]
        shown = next((config for config in reversed(stages) if _condition(config) != "absent"), None)
        config = shown or data.metadata
        # The last stage decides: a cooldown prepares a model for use without metadata, so it is judged without.
        with_metadata, intended = shown.condition if shown else "absent", _condition(stages[-1])
        if names_a_condition:
            with_metadata = intended = data.metadata.condition
        views = {"with_metadata": with_metadata, "without_metadata": "absent"}
        by_condition = {
            condition: common.replace(metadata=always_shown(config, condition, config.leave_out))
            for condition in dict.fromkeys([intended, *views.values()])
        }
        scorings[name] = Scoring(data=by_condition, intended=intended, views=views)
    if all(scoring.views["with_metadata"] == "absent" for scoring in scorings.values()):
        views = {"without_metadata": "absent"}
        return {name: dataclasses.replace(scoring, views=views) for name, scoring in scorings.items()}
    return scorings


def _condition(config: MetadataConfig) -> str:
    return config.condition if config.probability else "absent"


@dataclass(frozen=True)
class Overlap:
    left_out: list[int]  # The numbers of the documents that an arm trains on, which no table or curve counts.
    is_training_text: bool = False  # Every arm trains on the whole split, which the user gave as it is.


def find_overlap(split: Split, training: Mapping[str, DataModule]) -> Overlap:
    numbers = split.documents().number
    seen = {
        arm: np.isin(numbers, trained_copies(split, data.pipeline.required_split("train")))
        for arm, data in training.items()
    }
    if np.all(list(seen.values())):
        return Overlap([], is_training_text=True)
    by_any = np.any(list(seen.values()), axis=0)
    if by_any.all():
        arm = max(seen, key=lambda name: seen[name].sum())
        raise MetalmError(
            f"The arm {arm} would train on the {split.name} documents that all arms are scored on. "
            f"Set data.{split.name} once for all arms, to text that none trains on."
        )
    return Overlap(numbers[by_any].tolist())
