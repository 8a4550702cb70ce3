"""Each arm's data. All arms cut and order the text alike, and are scored on the same tokens."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from datamodules.errors import MetalmError
from datamodules.metadata.config import MetadataConfig
from datamodules.spec import ORDER
from datamodules.tasks.causal import DocumentSpec, MetadataDataModule
from datamodules.tasks.pairs.classification import ClassificationDataModule, ClassificationSpec
from metalm.evaluation.breakdowns import always_shown, document_frame
from metalm.studies.arms import Arms
from metalm.studies.run_folder import RunFolder
from metalm.studies.tokenizer import tokenizer_for

# All arms are scored with the baseline's values of these, which would be unfair to an arm trained with other values.
_SCORED_ALIKE = ("spec_class", "chat_template", "pair_field", "label_field", "labels", "multi_label", "glue_task")


@dataclass(frozen=True, kw_only=True)
class MatchedData:
    baseline: str
    training: Mapping[str, MetadataDataModule]  # By arm.
    scoring: Mapping[tuple[str, str], MetadataDataModule]  # By arm and condition.
    intended: Mapping[str, str]  # For each arm, the condition that it is meant to be used under.
    views: Mapping[str, Mapping[str, str]]  # For each table of losses, the condition of each arm.

    def as_intended(self, arm: str) -> MetadataDataModule:
        return self.scoring[arm, self.intended[arm]]

    @property
    def common(self) -> MetadataDataModule:
        """The baseline's scoring data. Every arm is scored on the same documents and chunks."""
        return self.as_intended(self.baseline)

    @property
    def splits(self) -> tuple[str, ...]:
        return ("validation",) if self.common.test is None else ("validation", "test")

    @property
    def scored_shares(self) -> dict[str, float]:
        """The part of each training source that is the validation data."""
        shares = self.common.pipeline.held_out_shares()
        return {name: min(share, self.common.validation_fraction) for name, share in shares.items()}

    def document_frames(self, by: Sequence[str], id_field: str | None) -> dict[str, pd.DataFrame]:
        common = self.common
        return {
            split: document_frame(common.pipeline.required_split(split), common.metadata, by, id_field)
            for split in self.splits
        }


def match_data(arms: Arms, earlier: Sequence[RunFolder]) -> MatchedData:
    """`earlier` are the runs that the experiment's folder already has."""
    training = {name: config.build("data") for name, config in arms.configs.items()}
    scoring = {name: config.build("data") for name, config in arms.scoring_configs.items()}
    data_modules = [*training.values(), *scoring.values()]
    if not all(isinstance(data, MetadataDataModule | ClassificationDataModule) for data in data_modules):
        raise MetalmError("An experiment trains on documents, conversations or classes. Change data.class_path.")
    if any(isinstance(data.spec, ClassificationSpec) and data.spec.fields().numeric for data in data_modules):
        raise MetalmError("An experiment compares log losses, and a regression has none. Use data with classes.")
    if any(data.spec.source("train") is None for data in training.values()):
        raise MetalmError("An experiment needs training and validation data. Set data.train and data.validation.")
    # Keep the version of the data order that the experiment began with, so that its old and new runs compare.
    records = [run.record() or {} for run in earlier]
    order = min((record.get("order", 1) for record in records), default=ORDER)
    shared: dict[str, Any] = {"order": order} | _trained_tokenizer(arms, training[arms.baseline], bool(earlier))
    # What a resumed run keeps, such as the date in a chat template, all runs take from the first.
    first: dict[str, Any] = next((record["kept"] for record in records if "kept" in record), {})
    spec = training[arms.baseline].spec
    shared |= {name: first.get(name, getattr(spec, name)) for name in spec.kept_on_resume}
    markers = sorted({marker for data in data_modules for marker in data.metadata.special_tokens})

    def with_shared(data: MetadataDataModule) -> MetadataDataModule:
        """The same initial weights need a vocabulary of the same size."""
        return data.replace(metadata=dataclasses.replace(data.metadata, special_tokens=markers), **shared)

    shared["characters"] = sorted(
        {each for data in training.values() for each in with_shared(data).lacking_characters()}
    )
    training = {name: with_shared(data) for name, data in training.items()}
    scoring = {name: with_shared(data) for name, data in scoring.items()} if arms.evaluation else dict(training)
    _require_same_tokens([*training.values(), *scoring.values()])
    formats = [config for data in training.values() for config in _formats(data)]
    for name, data in training.items():
        matched = data.replace(matched_with=[*data.matched_with, *formats])
        training[name] = _keeping_its_hold_out(matched, name, arms.baseline, earlier)
    return _with_scoring(arms, training, scoring)


def _trained_tokenizer(arms: Arms, data: MetadataDataModule, has_runs: bool) -> dict[str, str]:
    size = arms.settings.train_tokenizer
    if not size:
        return {}
    if "://" in arms.root:
        raise MetalmError("train_tokenizer needs a local trainer.default_root_dir.")
    models = [config.config.model.init_args for config in arms.configs.values()]
    if any(model.get("name_or_path") and model.get("pretrained", True) for model in models):
        raise MetalmError(
            "A pretrained model needs its own tokenizer. Remove train_tokenizer, or set model.pretrained=false."
        )
    return {"tokenizer": str(tokenizer_for(data.spec, size, Path(arms.root), has_runs))}


def _require_same_tokens(data_modules: Sequence[MetadataDataModule]) -> None:
    """This also loads each data module's tokenizer, which later copies of the module then share."""
    if len({data.vocabulary.digest for data in data_modules}) > 1:
        raise MetalmError("The arms have different tokenizers, so their losses do not compare. Set data.tokenizer.")
    for name in _SCORED_ALIKE:
        if len({getattr(data, name, None) for data in data_modules}) > 1:
            setting = "class_path" if name == "spec_class" else name
            raise MetalmError(f"The arms are scored on the same tokens, so give them one data.{setting}.")


def _formats(data: MetadataDataModule) -> list[MetadataConfig]:
    return [stage.metadata for stage in data.spec.stage_settings()] if data.stages else [data.metadata]


def _keeping_its_hold_out(
    data: MetadataDataModule, arm: str, baseline: str, earlier: Sequence[RunFolder]
) -> MetadataDataModule:
    """A validation set that is given later does not put the documents that were held out back into training."""
    if data.spec.holds_out:
        return data
    runs = [run for run in earlier if run.arm == arm] or [run for run in earlier if run.arm == baseline]
    share = runs[0].held_out() if runs else 0.0
    return data.replace(validation=None, validation_fraction=share) if share else data


def _with_scoring(
    arms: Arms, training: Mapping[str, MetadataDataModule], own: Mapping[str, MetadataDataModule]
) -> MatchedData:
    """`own` is each arm's data with `evaluation` applied."""
    formats = {}
    with_metadata: dict[str, str] = {}
    intended: dict[str, str] = {}
    for name, data in own.items():
        stages = [stage.metadata for stage in data.spec.stage_settings()]
        shown = [config for config in stages if _condition(config) != "absent"]
        formats[name] = shown[-1] if shown else data.metadata
        if arms.names_a_condition:
            with_metadata[name] = data.metadata.condition
            intended[name] = data.metadata.condition
        else:
            with_metadata[name] = _condition(formats[name])
            # The last stage decides: a cooldown prepares a model for use without metadata, so it is judged without.
            intended[name] = _condition(stages[-1])
    views = {"without_metadata": dict.fromkeys(own, "absent")}
    if set(with_metadata.values()) != {"absent"}:
        views = {"with_metadata": with_metadata} | views

    # Every document's loss is stored. The report leaves out those that are trained on, which depends on the arms.
    changes: dict[str, Any] = {"seed": 0, "stages": None, "matched_with": list(formats.values()), "unscored": {}}
    changes["seq_len"] = min(data.seq_len for data in own.values())
    cuts = {(data.long_documents, data.min_last_chunk) for data in own.values() if isinstance(data.spec, DocumentSpec)}
    if len(cuts) > 1:
        changes |= {"long_documents": "chunk", "min_last_chunk": 0}
    common = own[arms.baseline].replace(**changes)
    scoring = {}
    for name, config in formats.items():
        conditions = [intended[name], *(view[name] for view in views.values())]
        for condition in dict.fromkeys(conditions):
            scoring[name, condition] = common.replace(metadata=always_shown(config, condition, config.leave_out))
    return MatchedData(baseline=arms.baseline, training=training, scoring=scoring, intended=intended, views=views)


def _condition(config: MetadataConfig) -> str:
    return config.condition if config.probability else "absent"
