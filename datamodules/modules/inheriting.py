"""The settings that a data module takes from a trained model, so that the model is used as it was trained."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from datamodules.description import ModelDefaults
from datamodules.metadata.config import MetadataConfig, trained_format
from datamodules.specs.base import DataSpec
from datamodules.specs.chat import ChatSpec
from datamodules.specs.spans import SpanCorruptionSpec

# The fields of a description that are settings of the same name.
_DESCRIBED = ("seq_len", "input_template", "target_len", "target_language", "regression", "multi_label")
_OBJECTIVES = {"chat": ChatSpec, "span_corruption": SpanCorruptionSpec}


def named_settings(settings: Mapping[str, Any]) -> frozenset[str]:
    """Those that a call sets. Metadata such as `{"condition": "shuffled"}` only changes a part of the model's."""
    metadata = settings.get("metadata")
    is_partial = isinstance(metadata, Mapping) and metadata and "keys" not in metadata
    return frozenset(settings) - {"metadata"} if is_partial else frozenset(settings)


def unset_settings(spec: DataSpec, named: Collection[str]) -> set[str]:
    """A subclass may set a value that its caller does not name, so any but the default counts as set too."""
    usual = type(spec)()
    unnamed = [field.name for field in dataclasses.fields(spec) if field.name not in named]
    unset = {
        name for name in unnamed if name in _inheritable_names(spec) and getattr(spec, name) == getattr(usual, name)
    }
    return unset | {"metadata"} if "metadata" in unnamed and not spec.metadata.keys else unset


def inherited_settings(spec: DataSpec, unset: Collection[str], model: ModelDefaults) -> dict[str, Any]:
    """Further training may be for another purpose, so it takes only what belongs to the vocabulary."""
    stored = model.trained_on
    objective = next((name for name, kind in _OBJECTIVES.items() if isinstance(spec, kind)), None)
    if stored is None or (stored["task"], stored.get("objective")) != (spec.task, objective):
        return {}
    settings: dict[str, Any] = {"allowed_special": tuple(stored.get("allowed_special", ()))}
    if model.stage != "fit":
        settings |= {name: stored[name] for name in _DESCRIBED if stored.get(name) is not None}
        settings |= stored.get("settings", {})
        trained = trained_format(stored) if model.stage == "predict" else MetadataConfig.from_dict(stored["metadata"])
        # Keys that the user has not set are a recipe's, and its other metadata settings go with them.
        settings["metadata"] = trained if spec.metadata.keys else _changed(trained, spec.metadata)
        if spec.rows == "packed" and not stored["packed"]:
            settings["rows"] = "buckets"  # The model may be one that cannot take packed rows.
        if stored.get("held_out") and spec.holds_out and spec.source("train") is not None:
            settings["validation_fraction"] = stored["held_out"]
    settings = spec.inheritable({name: value for name, value in settings.items() if name in unset})
    return {name: value for name, value in settings.items() if value != getattr(spec, name)}


def _inheritable_names(spec: DataSpec) -> tuple[str, ...]:
    return (*_DESCRIBED, *spec.passed_on, "allowed_special", "rows", "validation_fraction")


def _changed(trained: MetadataConfig, own: MetadataConfig) -> MetadataConfig:
    """The trained settings, with those of `own` that are not the defaults."""
    usual = MetadataConfig().to_dict()
    changes = {name: value for name, value in own.to_dict().items() if value != usual[name]}
    return MetadataConfig.from_dict(trained.to_dict() | changes)
