"""How a data module looks as a notebook cell's last value. Nothing here reads any data."""

import os
from collections.abc import Mapping, Sized
from typing import Any

from datamodules.display.preview import table_html
from datamodules.errors import printable
from datamodules.metadata.config import MetadataConfig
from datamodules.redaction import without_secrets
from datamodules.sources import HubDataset
from datamodules.specs.base import SPLITS, DataSpec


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
