"""The settings of mixtures and stages, and their checks."""

import dataclasses
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from datamodules.errors import MetalmError, suggestion
from datamodules.metadata.config import MetadataConfig
from datamodules.metadata.where import checked_where
from datamodules.sources import Source

_SHARES_TOLERANCE = 1e-6


@dataclass(frozen=True)
class WeightedSource:
    source: Source
    weight: float = 1.0
    where: dict[str, Any] | None = None


@dataclass(frozen=True)
class Stage:
    share: float
    weights: dict[str, float] | None = None  # Without any, those of the mixture.
    metadata: Mapping[str, Any] = field(default_factory=dict)  # Changes to `data.metadata`.


def checked_mixture(mixture: Mapping[str, Any] | None) -> dict[str, WeightedSource] | None:
    """The sources by name, in sorted order, so that the order in which they are written changes no batch."""
    if mixture is None:
        return None
    if not isinstance(mixture, Mapping) or not mixture:
        raise MetalmError("data.mixture names no source. Write it as {web: {source: web.jsonl, weight: 3}}.")
    entries = {str(name): entry for name, entry in mixture.items()}
    checked = {}
    for name, entry in sorted(entries.items()):
        setting = f"data.mixture.{name}"
        require_name(setting, name)
        values = _values(setting, entry, WeightedSource)
        require_source(f"{setting}.source", values.get("source"))
        weight = _weight(f"{setting}.weight", values.get("weight", 1.0))
        where = checked_where(f"{setting}.where", values.get("where"))
        checked[name] = WeightedSource(values["source"], weight, where)
    return checked


def checked_stages(
    stages: Sequence[Any] | None, sources: Collection[str], metadata: MetadataConfig
) -> tuple[Stage, ...] | None:
    if stages is None:
        return None
    if not isinstance(stages, list | tuple) or not stages:
        raise MetalmError("data.stages lists no stage. Write it as [{share: 0.9}, {share: 0.1, metadata: ...}].")
    if metadata.cooldown:
        raise MetalmError(
            "data.metadata.cooldown is shorthand for a last stage, so it cannot go with data.stages. "
            f"Add the stage {{share: {metadata.cooldown}, metadata: {{probability: 0}}}} instead."
        )
    checked = tuple(_stage(f"data.stages[{number}]", stage, sources, metadata) for number, stage in enumerate(stages))
    total = math.fsum(stage.share for stage in checked)
    if abs(total - 1) > _SHARES_TOLERANCE:
        raise MetalmError(f"The shares of data.stages add up to {total:.7g}. Make them add up to 1.")
    return checked


def require_source(setting: str, source: Any) -> None:
    if source is None:
        raise MetalmError(f"{setting} is missing. Give files, a glob or a data set.")
    if type(source) is dict and "name" not in source:
        raise MetalmError(
            f"{setting} is a dict with the keys {list(source)[:5]}. "
            "Give files, a glob, a list of records, or a Hub data set as {name: ...}."
        )


def require_name(setting: str, name: str) -> None:
    """Names become parts of the names of logged figures."""
    if not re.fullmatch(r"\w[\w +-]*", name):
        raise MetalmError(f"{setting!r} has a name that cannot be logged. Use letters, digits, spaces and + - _")


def _stage(setting: str, stage: Any, sources: Collection[str], metadata: MetadataConfig) -> Stage:
    values = _values(setting, stage, Stage)
    share = values.get("share")
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share <= 1:
        raise MetalmError(f"{setting}.share is {share!r}. Give the stage's share of the run, above 0 and up to 1.")
    weights = values.get("weights")
    if weights is not None:
        weights = _stage_weights(f"{setting}.weights", weights, sources)
    changes = _values(f"{setting}.metadata", values.get("metadata") or {}, MetadataConfig)
    try:
        changed = dataclasses.replace(metadata, **changes)
    except (MetalmError, TypeError) as error:
        raise MetalmError(f"{setting}: {error}") from error
    for name in ("special_tokens", "cooldown"):
        if getattr(changed, name) != getattr(metadata, name):
            raise MetalmError(f"{setting}.metadata.{name} holds for the whole run. Set it in data.metadata.")
    plain = changed.to_dict()
    return Stage(share, weights, {name: plain[name] for name in changes})


def _stage_weights(setting: str, weights: Any, sources: Collection[str]) -> dict[str, float]:
    if not sources:
        raise MetalmError(f"{setting} has no sources to weigh. Name them in data.mixture, in place of data.train.")
    if not isinstance(weights, Mapping):
        raise MetalmError(f"{setting} is {weights!r}. Give a weight for each source by its name.")
    for name in map(str, weights):
        if name not in sources:
            raise MetalmError(
                f"{setting} names {name!r}, and data.mixture has only {', '.join(sources)}.{suggestion(name, sources)}"
            )
    checked = {str(name): _weight(f"{setting}.{name}", weight) for name, weight in weights.items()}
    if not any(checked.values()):
        raise MetalmError(f"{setting} gives no source a weight above 0. Give one, or leave `weights` out.")
    return checked


def _weight(setting: str, weight: Any) -> float:
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise MetalmError(f"{setting} is {weight!r}. Give a number of at least 0.")
    return float(weight)


def _values(setting: str, given: Any, kind: Any) -> dict[str, Any]:
    """The fields of a dataclass, from one or from a mapping."""
    names = [each.name for each in dataclasses.fields(kind)]
    if isinstance(given, kind):
        return {name: getattr(given, name) for name in names}
    if not isinstance(given, Mapping):
        raise MetalmError(f"{setting} is {given!r:.60}. Give a mapping with the keys {', '.join(names[:3])}.")
    for name in given:
        if name not in names:
            raise MetalmError(f"There is no setting {setting}.{name}.{suggestion(str(name), names)}")
    return dict(given)
