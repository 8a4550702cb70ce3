"""What a data module takes from a checkpoint: a run's position to resume from, or a trained model's settings."""

from collections.abc import Collection, Mapping
from typing import Any

from datamodules.batching.packing import Cursor
from datamodules.batching.run import Run
from datamodules.description import ModelDefaults
from datamodules.errors import MetalmError
from datamodules.metadata.config import MetadataConfig, format_settings, trained_format, with_keys
from datamodules.spec import ORDER, DataSpec
from datamodules.upgrading import FORMAT_VERSION

# The fields of a description that are settings of the same name.
_DESCRIBED = ("seq_len", "input_template", "target_len", "target_language", "regression", "multi_label")


def saved_state(cursor: Cursor, spec: DataSpec, identity: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: getattr(spec, name) for name in spec.kept_on_resume}
    return {
        "format_version": FORMAT_VERSION,
        "position": [cursor.epoch, cursor.step],
        "cursor": {"steps": cursor.steps, "text_tokens": cursor.text_tokens, "streams": dict(cursor.streams)},
        "order": spec.order,
        **({"kept": kept} if kept else {}),
        "identity": dict(identity),
    }


def settled_settings(state: Mapping[str, Any]) -> dict[str, Any]:
    """The spec's fields that the saved run settled when it began."""
    order = state.get("order", ORDER)  # A subclass may have filed our state under a key of its own.
    if order > ORDER:
        raise MetalmError(f"Cannot resume: the checkpoint follows data order {order}. Upgrade metalm to resume it.")
    return {"order": order, **state.get("kept", {})}


def saved_cursor(state: Mapping[str, Any], run: Run) -> Cursor:
    epoch, step = state["position"]
    if "cursor" not in state:
        return run.cursor_at(epoch, step)
    return Cursor(epoch=epoch, step=step, **state["cursor"])


def unset_settings(spec: DataSpec, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a model can pass on and that are not among the `given` arguments, with their values.

    A setting within the metadata is named as in `metadata.keys`, since a user may set some and leave the rest.
    """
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
    if stored is None or (stored["task"], stored["objective"]) != (spec.task, spec.variant):
        return {}
    offered: dict[str, Any] = {"allowed_special": tuple(stored["allowed_special"])}
    if model.stage != "fit":
        offered |= {name: stored[name] for name in _DESCRIBED if stored.get(name) is not None}
        offered |= stored["settings"]
        if spec.rows == "packed" and not stored["packed"]:
            offered["rows"] = "buckets"  # The model may be one that cannot take packed rows.
        if stored["held_out"] and spec.holds_out and spec.source("train") is not None:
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
