"""The settings that say which metadata is used, and how it is written."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from datamodules.errors import MetalmError, require_choice, suggestion

Condition = Literal["real", "absent", "noise", "shuffled"]
Transform = Literal["domain", "hash", "year", "month", "day"]
CONDITIONS: tuple[Condition, ...] = get_args(Condition)

# These act on stored tokens, so changing them does not tokenise anything again.
_USAGE_SETTINGS = ("probability", "condition", "dropout", "train_on", "leave_out", "cooldown")
_FORMATS_BY_KEY = ("paths", "labels", "transforms", "announce_markers", "tag_start", "tag_end")
MAX_KEYS = 255


@dataclass(frozen=True, kw_only=True)
class TagRule:
    """Drops HTML tags by name and by the length of the text inside them.

    Example:
        ```python
        config = metalm.MetadataConfig(keys=["html"], html_drop=[metalm.TagRule(tags=["span"], max_chars=3)])
        ```

    Args:
        tags: The tags that the rule covers. Empty means all.
        keep: Tags that the rule spares.
        min_chars: The shortest content that the rule covers.
        max_chars: The longest content that the rule covers, or None for no limit.
    """

    tags: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)
    min_chars: int = 0
    max_chars: int | None = None

    def drops(self, tag: str, chars: int) -> bool:
        covered = (not self.tags or tag in self.tags) and tag not in self.keep
        return covered and self.min_chars <= chars and (self.max_chars is None or chars <= self.max_chars)


@dataclass(frozen=True)
class MetadataConfig:
    """Which metadata goes with the text, and in what form.

    Example:
        ```python
        config = metalm.MetadataConfig(keys=["url", "title"], transforms={"url": "domain"}, probability=0.5)
        ```

    Args:
        keys: The metadata to use, in the order in which it is written.
        probability: The chance that a document has its metadata, drawn afresh each epoch.
        condition: `real`, or a control: `absent`, `noise` (random tokens) or `shuffled` (another document's).
        dropout: For each key, the chance that a document goes without it, drawn afresh each epoch.
        train_on: Keys whose tokens are training targets. The others are only context.
        leave_out: Keys to remove from the batches while chunks and their order stay as they are.
        cooldown: The last share of the training steps, which have no metadata.
        suffix_keys: Global keys that follow the text instead of preceding it.
        paths: For each key, a dotted path to it in the record, such as `meta.pile_set_name`.
        labels: For each key, the name written before its value. An empty name gives the bare value.
        transforms: For each key, `domain`, `hash`, `year`, `month`, `day`, or a list of bucket edges.
        date_order: How to read dates such as 03/04/2021. By default the rest of the column decides.
        separator: Goes between two keys.
        key_value_separator: Goes between a key's label and its value.
        prefix_start: Opens the prefix.
        prefix_end: Closes the prefix. A space follows, unless it ends in whitespace.
        suffix_start: Opens the suffix.
        announce: Name in the prefix each local key that the document has.
        announce_markers: For each local key, its announcement. The default is the key.
        tag_start: For each local key, a marker before its tags at one offset.
        tag_end: For each local key, a marker after its tags at one offset.
        special_tokens: Markers to add to the vocabulary, each as one special token.
        entity_paragraph_at: Whether a paragraph's entities stand at its `start` or its `end`.
        html_attributes: The HTML attributes to keep, or None for all.
        html_drop: Rules that drop HTML tags.
    """

    keys: list[str] = field(default_factory=list)
    probability: float = 1.0
    condition: Condition = "real"
    _: dataclasses.KW_ONLY
    dropout: dict[str, float] = field(default_factory=dict)
    train_on: list[str] = field(default_factory=list)
    leave_out: list[str] = field(default_factory=list)
    cooldown: float = 0.0
    suffix_keys: list[str] = field(default_factory=list)
    paths: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    transforms: dict[str, Transform | list[float]] = field(default_factory=dict)
    date_order: Literal["day_first", "month_first"] | None = None
    separator: str = " | "
    key_value_separator: str = ": "
    prefix_start: str = ""
    prefix_end: str = " |||"
    suffix_start: str = " ||| "
    announce: bool = False
    announce_markers: dict[str, str] = field(default_factory=dict)
    tag_start: dict[str, str] = field(default_factory=dict)
    tag_end: dict[str, str] = field(default_factory=dict)
    special_tokens: list[str] = field(default_factory=list)
    entity_paragraph_at: Literal["start", "end"] = "start"
    html_attributes: list[str] | None = None
    html_drop: list[TagRule] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in ("keys", "train_on", "leave_out", "suffix_keys", "special_tokens"):
            value = getattr(self, name)
            if isinstance(value, str):
                raise MetalmError(f"metadata.{name} is a list. Write [{value!r}].")
            object.__setattr__(self, name, list(value))
        rules = [TagRule(**rule) if isinstance(rule, Mapping) else rule for rule in self.html_drop]
        object.__setattr__(self, "html_drop", rules)
        if len(set(self.keys)) < len(self.keys) or len(self.keys) > MAX_KEYS:
            raise MetalmError(f"metadata.keys is {self.keys}. Name each key once, and at most {MAX_KEYS} keys.")
        for name in ("dropout", "train_on", "leave_out", "suffix_keys"):
            unknown = [key for key in getattr(self, name) if key not in self.keys]
            if unknown:
                raise MetalmError(f"metadata.{name} names {unknown[0]!r}. Add it to metadata.keys, {self.keys}.")
        for name, key, near in _misspellings(vars(self)):
            raise MetalmError(f"metadata.{name}.{key} is for no configured key.{near} Correct or remove it.")
        shares = {"probability": self.probability, "cooldown": self.cooldown}
        shares |= {f"dropout.{key}": share for key, share in self.dropout.items()}
        for name, share in shares.items():
            if not 0 <= share <= 1:
                raise MetalmError(f"metadata.{name} is {share}. Give a number from 0 to 1.")
        require_choice("metadata.condition", self.condition, CONDITIONS)
        require_choice("metadata.date_order", self.date_order, ("day_first", "month_first", None))
        require_choice("metadata.entity_paragraph_at", self.entity_paragraph_at, ("start", "end"))
        for key, transform in self.transforms.items():
            if isinstance(transform, str):
                require_choice(f"metadata.transforms.{key}", transform, get_args(Transform))
            elif any(isinstance(edge, str) for edge in transform):
                raise MetalmError(f"metadata.transforms.{key} is {transform}. Give one transform, or numbers as edges.")
            elif not transform or list(transform) != sorted(set(transform)):
                raise MetalmError(f"metadata.transforms.{key} is {transform}. Give bucket edges in rising order.")

    @classmethod
    def from_bsmetadata(cls, settings: Mapping[str, Any]) -> "MetadataConfig":
        """Read a `metadata_config` mapping that uses bsmetadata's names."""
        from datamodules.metadata.bsmetadata import translate

        return cls.from_dict(translate(settings))

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "MetadataConfig":
        """The inverse of `to_dict`."""
        return cls(**settings)

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON values."""
        return json.loads(json.dumps(dataclasses.asdict(self)))


def _misspellings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    """Each one's setting and key, with a suggestion. A key that is far from all others may serve another list."""
    keys = settings.get(f"{prefix}keys", ())
    for name in _FORMATS_BY_KEY:
        formats = settings.get(prefix + name, {})
        lacking = [key for key in keys if key not in formats]
        for key in formats:
            if key not in keys and (near := suggestion(key.lower(), lacking)):
                yield prefix + name, key, near


def without_misspellings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Earlier releases stored misspelt formats, which had no effect. `prefix` begins the name of each setting."""
    corrected = dict(settings)
    for name, misspelt, _ in _misspellings(settings, prefix):
        corrected[name] = {key: value for key, value in corrected[name].items() if key != misspelt}
    return corrected


def with_keys(settings: Mapping[str, Any], keys: Sequence[str]) -> MetadataConfig:
    """Stored settings, for these keys in place of their own."""
    changed = {**settings, "keys": keys}
    for name in ("train_on", "leave_out", "suffix_keys"):
        changed[name] = [key for key in settings.get(name, ()) if key in keys]
    changed["dropout"] = {key: share for key, share in settings.get("dropout", {}).items() if key in keys}
    if settings["keys"] and not keys:
        changed["prefix_start"] = ""  # With no keys left, it would become a prefix of its own.
    return MetadataConfig(**without_misspellings(changed))


def has_constant_prefix(config: MetadataConfig) -> bool:
    """Whether every prefix is just `prefix_start` and `prefix_end`, as for learnable tokens."""
    return bool(config.prefix_start) and all(key in config.suffix_keys for key in config.keys)


def trained_format(description: Mapping[str, Any]) -> MetadataConfig:
    """The settings to prompt a model with, from the `metadata` and the `stage_metadata` of its data's description.

    They have no draws and no controls. The keys that no stage showed are left out. If every stage that showed keys
    had a format of its own, the last one's is used.
    """
    settings = description["metadata"]
    stage_settings = [{**settings, **changes} for changes in description.get("stage_metadata") or [{}]]
    stages = [with_keys(each, each["keys"]) for each in stage_settings]
    showing = [stage for stage in stages if stage.condition != "absent" and stage.probability > 0]
    config = with_keys(settings, settings["keys"])
    with_values = [stage for stage in showing if stage.keys]
    if with_values and not any(_writes_like(stage, config) for stage in with_values):
        config = with_values[-1]
    shown = {
        key for stage in showing for key in stage.keys if key not in stage.leave_out and stage.dropout.get(key, 0) < 1
    }
    never_shown = [key for key in config.keys if key not in shown]
    return MetadataConfig(**format_settings(config), leave_out=never_shown, condition="real" if showing else "absent")


def _writes_like(stage: MetadataConfig, config: MetadataConfig) -> bool:
    """Whether the stage has some of the config's keys and no others, in the config's format."""
    shared_keys = [key for key in config.keys if key in stage.keys]
    return format_settings(stage) == format_settings(with_keys(config.to_dict(), shared_keys))


def format_settings(config: MetadataConfig) -> dict[str, Any]:
    """The settings that decide how metadata is written, as opposed to when it is shown."""
    return {name: value for name, value in config.to_dict().items() if name not in _USAGE_SETTINGS}
