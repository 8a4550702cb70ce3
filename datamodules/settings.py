"""A data module's settings: attributes that read and replace a frozen spec, and `hparams` made from it."""

import copy
import dataclasses
import difflib
import functools
import importlib
import inspect
import os
import pkgutil
from collections.abc import Mapping, Sized
from types import MappingProxyType
from typing import Any, ClassVar, Self

import lightning as L
from lightning.fabric.utilities import AttributeDict

from datamodules import tasks
from datamodules.batches import table_html
from datamodules.errors import MetalmError, printable
from datamodules.metadata.config import MetadataConfig
from datamodules.read.options import HubDataset
from datamodules.redaction import without_secrets
from datamodules.spec import SPLITS, DataSpec, Stage, WeightedSource
from datamodules.store.cache import cache_folder

_NEAR_MISS = 0.8
_NOT_PLAIN = object()
_NO_ATTRIBUTE = object()


@functools.cache
def _field_names(*specs: Any) -> frozenset[str]:
    return frozenset(field.name for spec in specs for field in dataclasses.fields(spec))


@functools.cache
def _any_tasks_settings() -> frozenset[str]:
    """Only a likely mistake needs these, so the other tasks are not imported before."""
    modules = pkgutil.walk_packages(tasks.__path__, f"{tasks.__name__}.")
    members = [member for module in modules for member in vars(importlib.import_module(module.name)).values()]
    return _field_names(
        *(member for member in members if type(member) is type(DataSpec) and issubclass(member, DataSpec))
    )


class _Hyperparameters(AttributeDict):
    def __setitem__(self, name: str, value: Any) -> None:
        if name in self and name in _any_tasks_settings() and self[name] != value:
            raise MetalmError(f"hparams only records the settings. To change this one, assign data.{name}.")
        super().__setitem__(name, value)


class SpecModule(L.LightningDataModule):
    """Holds a `spec`. Assigning one of its settings replaces it, and so takes effect or is refused."""

    spec_class: ClassVar[type[DataSpec]]

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` is the `locals()` of a task's constructor, which spells them all out for `help` and editors."""
        super().__init__()
        object.__setattr__(self.hparams, "__class__", _Hyperparameters)
        settings = {name: value for name, value in arguments.items() if name not in ("self", "__class__")}
        # A subclass assigns its own settings after this constructor, and `hparams` must record those too.
        of_subclass = [
            name for name in inspect.signature(type(self).__init__).parameters if name in _field_names(self.spec_class)
        ]
        self._argument_names = list(dict.fromkeys([*settings, *of_subclass]))
        self.spec = self.spec_class(**settings)

    @property
    def spec(self) -> DataSpec:
        return self._spec

    @spec.setter
    def spec(self, spec: DataSpec) -> None:
        self._spec = spec
        for name in self._argument_names:
            value = _plain(getattr(spec, name))
            self.hparams.pop(name, None)
            if value is not _NOT_PLAIN:
                self.hparams.update(without_secrets({name: value}))
        self.forget()

    def forget(self) -> None:
        """Drop all that was made from the settings, so that the sources are looked at again."""

    def replace(self, **changes: Any) -> Self:
        """The same data with other settings, attached to no Trainer."""
        other = copy.copy(self)
        other.trainer = None
        other._assign(changes)
        return other

    def _assign(self, settings: Mapping[str, Any]) -> None:
        self.spec = dataclasses.replace(self.spec, **settings)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        for name, value in vars(self).items():
            vars(other)[name] = copy.copy(value) if value is self.hparams else value
        return other

    @property
    def sources(self) -> Mapping[str, Any]:
        return MappingProxyType({role: self.spec.source(role) for role in SPLITS})

    @sources.setter
    def sources(self, sources: Mapping[str, Any]) -> None:
        self._assign({role: sources.get(role) for role in SPLITS})

    @property
    def hparams_initial(self) -> Any:
        """The values in use, for loggers. Lightning refuses a name that the model has too, so that gets a prefix."""
        module = self.trainer.lightning_module if self.trainer else None
        taken = module.hparams if module is not None else {}
        values = without_secrets(self.hparams)
        return AttributeDict({f"data_{name}" if name in taken else name: value for name, value in values.items()})

    def __getattr__(self, name: str) -> Any:
        if name == "task":
            return self.spec_class.task
        if "_spec" not in vars(self) or name not in _field_names(self.spec_class):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        value = getattr(self.spec, name)
        if name == "cache_dir":
            return cache_folder(value)
        return _read_only(value) if name in ("mixture", "stages", "where") else value

    def __setattr__(self, name: str, value: Any) -> None:
        if "_spec" in vars(self) and name in _field_names(self.spec_class):
            self._assign({name: value})
            return
        is_new = "_spec" in vars(self) and inspect.getattr_static(self, name, _NO_ATTRIBUTE) is _NO_ATTRIBUTE
        # A user's subclass, which inherits its `spec_class`, may add attributes of any name.
        is_task_class = "spec_class" in vars(type(self))
        if is_new and is_task_class and not name.startswith("_"):
            self._refuse_mistaken(name)
        super().__setattr__(name, value)

    def _refuse_mistaken(self, name: str) -> None:
        near = difflib.get_close_matches(name, self._argument_names, n=1, cutoff=_NEAR_MISS)
        if near or name in _any_tasks_settings():
            hint = f"Did you mean {near[0]!r}?" if near else "It belongs to another task's data."
            raise MetalmError(f"{type(self).__name__} has no setting {name!r}. {hint}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._argument_names]

    def __repr__(self) -> str:
        return settings_text(type(self).__name__, overview(self.spec))

    __str__ = __repr__  # Lightning's `__str__` would read all the data.

    def _repr_html_(self) -> str:
        return settings_html(type(self).__name__, overview(self.spec))


def _read_only(value: Any) -> Any:
    """Changing a filter or a weight in place would have no effect, so it is refused."""
    if isinstance(value, WeightedSource):
        return dataclasses.replace(value, where=_read_only(value.where))
    if isinstance(value, Stage):
        return Stage(value.share, _read_only(value.weights), MappingProxyType(value.metadata))
    if isinstance(value, dict):
        return MappingProxyType({name: _read_only(each) for name, each in value.items()})
    return tuple(map(_read_only, value)) if isinstance(value, list | tuple) else value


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


def name_of(thing: Any) -> str:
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


def settings_text(title: str, settings: Mapping[str, Any]) -> str:
    return printable("\n".join([title, *(f"  {name}: {value}" for name, value in settings.items())]))


def settings_html(title: str, settings: Mapping[str, Any]) -> str:
    return table_html(title, settings) + "<p><code>.preview()</code> reads the data, and shows its first rows.</p>"
