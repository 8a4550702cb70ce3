"""A data module's settings: how they are read and shown, and which of them a trained model passes on."""

import dataclasses
import difflib
import functools
import importlib
import os
import pkgutil
from collections.abc import Collection, Mapping, MutableMapping, Sequence, Sized
from types import MappingProxyType
from typing import Any

from lightning.fabric.utilities import AttributeDict

from datamodules import tasks
from datamodules.description import ModelDefaults
from datamodules.errors import MetalmError
from datamodules.metadata.config import MetadataConfig, format_settings, trained_format, with_keys
from datamodules.read.options import HubDataset
from datamodules.redaction import without_secrets
from datamodules.spec import SPLITS, DataSpec, Stage, WeightedSource

_NEAR_MISS = 0.8
# The fields of a description that are settings of the same name.
_DESCRIBED = ("seq_len", "input_template", "target_len", "target_language", "regression", "multi_label")
_NOT_PLAIN = object()


@functools.cache
def field_names(*specs: type[DataSpec]) -> frozenset[str]:
    return frozenset(field.name for spec in specs for field in dataclasses.fields(spec))


@functools.cache
def _any_tasks_settings() -> frozenset[str]:
    """Only a likely mistake needs these, so the other tasks are not imported before."""
    modules = pkgutil.walk_packages(tasks.__path__, f"{tasks.__name__}.")
    members = [member for module in modules for member in vars(importlib.import_module(module.name)).values()]
    return field_names(
        *(member for member in members if type(member) is type(DataSpec) and issubclass(member, DataSpec))
    )


class Hyperparameters(AttributeDict):
    def __setitem__(self, name: str, value: Any) -> None:
        if name in self and name in _any_tasks_settings() and self[name] != value:
            raise MetalmError(f"hparams only records the settings. To change this one, assign data.{name}.")
        super().__setitem__(name, value)


def record_settings(hparams: MutableMapping[str, Any], spec: DataSpec, names: Sequence[str]) -> None:
    for name in names:
        value = _plain(getattr(spec, name))
        hparams.pop(name, None)
        if value is not _NOT_PLAIN:
            hparams.update(without_secrets({name: value}))


def refuse_mistaken(class_name: str, name: str, arguments: Sequence[str]) -> None:
    """Refuse a new attribute that is a misspelt setting, or another task's."""
    near = difflib.get_close_matches(name, arguments, n=1, cutoff=_NEAR_MISS)
    if near or name in _any_tasks_settings():
        hint = f"Did you mean {near[0]!r}?" if near else "It belongs to another task's data."
        raise MetalmError(f"{class_name} has no setting {name!r}. {hint}")


def read_only(value: Any) -> Any:
    """Changing a filter or a weight in place would have no effect, so it is refused."""
    if isinstance(value, WeightedSource):
        return dataclasses.replace(value, where=read_only(value.where))
    if isinstance(value, Stage):
        return Stage(value.share, read_only(value.weights), MappingProxyType(value.metadata))
    if isinstance(value, dict):
        return MappingProxyType({name: read_only(each) for name, each in value.items()})
    return tuple(map(read_only, value)) if isinstance(value, list | tuple) else value


def _plain(value: Any) -> Any:
    """A setting as JSON values. Records in memory and a tokenizer object have no such form."""
    if isinstance(value, str | os.PathLike):
        return str(value)
    if value is None or isinstance(value, int | float):
        return value
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        entries = {name: _plain(each) for name, each in value.items()}
        return _NOT_PLAIN if any(each is _NOT_PLAIN for each in entries.values()) else entries
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], Mapping)):
        items = [_plain(each) for each in value]
        return _NOT_PLAIN if any(each is _NOT_PLAIN for each in items) else items
    return _NOT_PLAIN


def overview(spec: DataSpec) -> dict[str, Any]:
    """The main settings."""
    shown: dict[str, Any] = {}
    for role in SPLITS:
        if role == "train" and spec.mixture:
            for name, entry in spec.mixture.items():
                shown[f"mixture.{name}"] = f"{name_of(entry.source)}, weight {entry.weight:g}"
        elif role == "validation" and spec.validation_sets:
            shown |= {f"validation.{name}": name_of(source) for name, source in spec.validation_sets.items()}
        elif spec.source(role) is not None:
            shown[role] = name_of(spec.source(role))
    if spec.source("train") is not None and spec.holds_out:
        shown["validation"] = f"{spec.validation_fraction:.0%} of train"
    if spec.stages:
        shown["stages"] = ", ".join(f"{stage.share:.0%}" for stage in spec.stages)
    shown["tokenizer"] = "the model's" if spec.tokenizer is None else name_of(spec.tokenizer)
    shown |= {"seq_len": spec.seq_len, "batch_size": spec.batch_size, "rows": spec.rows}
    defaults = MetadataConfig().to_dict()
    for name, value in spec.metadata.to_dict().items():
        if value != defaults[name]:
            shown[f"metadata.{name}"] = value
    return shown


def name_of(thing: object) -> str:
    """A few words for a source or a tokenizer."""
    if isinstance(thing, str | os.PathLike):
        return without_secrets(thing)
    if isinstance(thing, HubDataset):
        return name_of(thing.name)
    if isinstance(thing, Mapping):
        return name_of(str(thing.get("name"))) or type(thing).__name__
    if hasattr(thing, "name_or_path"):
        return str(thing.name_or_path) or type(thing).__name__
    if isinstance(thing, list | tuple) and thing and isinstance(thing[0], str | os.PathLike):
        return name_of(thing[0]) + (f" and {len(thing) - 1:,} more" if len(thing) > 1 else "")
    return f"{len(thing):,} records" if isinstance(thing, Sized) else type(thing).__name__


# What a trained model passes on.


def unset_settings(spec: DataSpec, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a model can pass on and that are not among the `arguments`, with their values.

    A setting within the metadata is named as in `metadata.keys`, since a user may set some and leave the rest.
    """
    names = (*_DESCRIBED, *spec.passed_on, "allowed_special", "rows", "validation_fraction")
    unset = {name: getattr(spec, name) for name in names if hasattr(spec, name) and name not in arguments}
    named = arguments.get("metadata")
    if "metadata" not in arguments or (named and isinstance(named, Mapping)):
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


def _completed(config: MetadataConfig, trained: Mapping[str, Any], unset: Collection[str]) -> MetadataConfig:
    """Keys that the user names take the model's format, but not its draws and controls."""
    if "metadata.keys" in unset:
        offered = with_keys(trained, trained["keys"]).to_dict()
    else:
        offered = format_settings(with_keys(trained, config.keys))
    settings = config.to_dict() | {name: value for name, value in offered.items() if f"metadata.{name}" in unset}
    return with_keys(settings, settings["keys"])
