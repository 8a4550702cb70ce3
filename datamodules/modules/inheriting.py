"""The settings that a data module takes from a trained model, so that the model is used as it was trained.

A setting within the metadata is named as in `metadata.keys`, since a user may set some of those and leave the rest.
"""

from collections.abc import Collection, Mapping
from typing import Any

from datamodules.description import ModelDefaults
from datamodules.metadata.config import MetadataConfig, format_settings, trained_format, with_keys
from datamodules.specs.base import DataSpec
from datamodules.specs.chat import ChatSpec
from datamodules.specs.spans import SpanCorruptionSpec

# The fields of a description that are settings of the same name.
_DESCRIBED = ("seq_len", "input_template", "target_len", "target_language", "regression", "multi_label")
_OBJECTIVES = {"chat": ChatSpec, "span_corruption": SpanCorruptionSpec}


def unset_settings(spec: DataSpec, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a model can pass on and that are not among the `given` arguments, with their values."""
    names = (*_DESCRIBED, *spec.passed_on, "allowed_special", "rows", "validation_fraction")
    unset = {name: getattr(spec, name) for name in names if hasattr(spec, name) and name not in given}
    named = given.get("metadata")
    if "metadata" not in given or (named and isinstance(named, Mapping)):
        metadata = spec.metadata.to_dict()
        unset |= {f"metadata.{name}": value for name, value in metadata.items() if name not in (named or ())}
    return unset


def inherited_settings(spec: DataSpec, unset: Collection[str], model: ModelDefaults) -> dict[str, Any]:
    """Further training may be for another purpose, so it takes only what belongs to the vocabulary."""
    stored = model.trained_on
    objective = next((name for name, kind in _OBJECTIVES.items() if isinstance(spec, kind)), None)
    if stored is None or (stored["task"], stored.get("objective")) != (spec.task, objective):
        return {}
    offered: dict[str, Any] = {"allowed_special": tuple(stored.get("allowed_special", ()))}
    if model.stage != "fit":
        offered |= {name: stored[name] for name in _DESCRIBED if stored.get(name) is not None}
        offered |= stored.get("settings", {})
        if spec.rows == "packed" and not stored["packed"]:
            offered["rows"] = "buckets"  # The model may be one that cannot take packed rows.
        if stored.get("held_out") and spec.holds_out and spec.source("train") is not None:
            offered["validation_fraction"] = stored["held_out"]
    settings = spec.inheritable({name: value for name, value in offered.items() if name in unset})
    if model.stage != "fit":
        trained = trained_format(stored).to_dict() if model.stage == "predict" else stored["metadata"]
        settings["metadata"] = _completed(spec.metadata, trained, unset)
    return {name: value for name, value in settings.items() if value != getattr(spec, name)}


def _completed(own: MetadataConfig, trained: Mapping[str, Any], unset: Collection[str]) -> MetadataConfig:
    """Keys that the user names take the model's format, but not its draws and controls."""
    if "metadata.keys" in unset:
        offered = with_keys(trained, trained["keys"]).to_dict()
    else:
        offered = format_settings(with_keys(trained, own.keys))
    settings = own.to_dict() | {name: value for name, value in offered.items() if f"metadata.{name}" in unset}
    return with_keys(settings, settings["keys"])
