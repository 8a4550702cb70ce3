"""How each key is written, and the registry for users' own formats."""

import contextlib
import inspect
import itertools
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_plus

from datamodules.metadata.config import MetadataConfig
from datamodules.metadata.dates import NoDate
from datamodules.metadata.document import Span, Spans
from datamodules.metadata.transforms import Step, after_steps, is_date, transform_steps, transformed

_LABELS = {
    "title": "Title",
    "website_description": "Website Description",
    "datasource": "Datasource",
    "generation_datasource": "Datasource",
    "length": "Text Length",
    "generation_length_text": "Text Length",
}


class MetadataFormat:
    """Writes a global value as `key: value`, and a span as `[key: value]text[/key: value]`.

    Subclass it and call `register_format` to spell a key your own way.

    Example:
        ```python
        class Shouted(metalm.MetadataFormat):
            def value(self, key, value, config):
                return str(value).upper()


        metalm.register_format("mood", Shouted())
        ```
    """

    def label(self, key: str, config: MetadataConfig) -> str:
        """What stands before every value of the key. The controls keep it, and replace the value."""
        name = config.labels.get(key, _LABELS.get(key, key))
        return name + config.key_value_separator if name else ""

    def value(self, key: str, value: Any, config: MetadataConfig) -> str:
        """A global value as text."""
        return transformed(key, value, config)

    def tags(self, key: str, span: Span, config: MetadataConfig) -> tuple[str, str]:
        """What goes before and after the span. Either may be empty."""
        pair = self.label(key, config) + span.value
        return f"[{pair}]", f"[/{pair}]"


class _Url(MetadataFormat):
    def value(self, key: str, value: Any, config: MetadataConfig) -> str:
        return after_steps(value, value_steps(key, config))


class _Timestamp(MetadataFormat):
    """`Year: 2019 | Month: March`, or an ISO date when the key has a label of its own."""

    def label(self, key: str, config: MetadataConfig) -> str:
        return "Year: " if _in_words(key, config) else super().label(key, config)

    def value(self, key: str, value: Any, config: MetadataConfig) -> str:
        return after_steps(value, value_steps(key, config))


def _in_words(key: str, config: MetadataConfig) -> bool:
    return key == "timestamp" and key not in config.labels and is_date(key, config)


def value_steps(key: str, config: MetadataConfig) -> list[Step]:
    """How the key's built-in format writes a global value."""
    steps = transform_steps(key, config, _in_words(key, config))
    return [*steps, Step(unquote_plus)] if key == "url" else steps


class _Entity(MetadataFormat):
    def tags(self, key: str, span: Span, config: MetadataConfig) -> tuple[str, str]:
        return "", f" [[{span.value.replace('_', ' ')}]]"


class _EntityParagraph(MetadataFormat):
    def tags(self, key: str, span: Span, config: MetadataConfig) -> tuple[str, str]:
        name = f" |{span.value.replace('_', ' ')}|"
        return (name, "") if config.entity_paragraph_at == "start" else ("", name)


class _Html(MetadataFormat):
    def tags(self, key: str, span: Span, config: MetadataConfig) -> tuple[str, str]:
        for rule in config.html_drop:
            if rule.drops(span.value, span.end - span.start):
                return "", ""
        opening = span.value
        kept = config.html_attributes
        for name, value in span.attributes:
            if kept is None or name in kept:
                opening += f" {name}:{value}"
        return f"<{opening}>", f"</{span.value}>"


_DEFAULT = MetadataFormat()
_BUILT_IN: dict[str, MetadataFormat] = {
    "url": _Url(),
    "timestamp": _Timestamp(),
    "entity": _Entity(),
    "entity_paragraph": _EntityParagraph(),
    "html": _Html(),
}
_formats = dict(_BUILT_IN)


def register_format(key: str, metadata_format: MetadataFormat) -> None:
    """Spell `key` with this format from now on, in this process.

    Example:
        ```python
        metalm.register_format("title", metalm.MetadataFormat())  # Plain `title: ...`.
        ```
    """
    _formats[key] = metadata_format


def format_of(key: str) -> MetadataFormat:
    return _formats.get(key, _DEFAULT)


def value_texts(values: Mapping[str, Any], config: MetadataConfig) -> dict[str, str]:
    """A document's global values as they are written. A date such as `NA` is no value."""
    texts = {}
    for key, value in values.items():
        with contextlib.suppress(NoDate):
            texts[key] = format_of(key).value(key, value, config)
    return texts


def tag_texts(key: str, spans: Spans, config: MetadataConfig) -> list[str]:
    """What goes before each span, and then what goes after each."""
    used = format_of(key)
    if isinstance(used, _Html) and not config.html_drop:
        return _html_tags(spans, config.html_attributes)
    openings, closings = zip(*(used.tags(key, span, config) for span in spans), strict=True)
    return [*openings, *closings]


def _html_tags(spans: Spans, kept: list[str] | None) -> list[str]:
    """What `_Html.tags` gives, without a call for each span. Most have no attributes, and their names recur."""
    opening_of = {name: f"<{name}>" for name in set(spans.values)}
    closing_of = {name: f"</{name}>" for name in opening_of}
    texts = list(map(opening_of.__getitem__, spans.values))
    with_attributes = itertools.compress(itertools.count(), spans.attribute_names)
    for index in with_attributes:
        opening = spans.values[index]
        for name, value in zip(spans.attribute_names[index], spans.attribute_values[index]):  # noqa: B905
            if kept is None or name in kept:
                opening += f" {name}:{value}"
        texts[index] = f"<{opening}>"
    return texts + list(map(closing_of.__getitem__, spans.values))


def is_custom(key: str) -> bool:
    return type(format_of(key)) is not type(_BUILT_IN.get(key, _DEFAULT))


def custom_formats(config: MetadataConfig) -> dict[str, str]:
    """A hash of the code and state of each user's format in use, so that editing one makes a new store."""
    hashes = {}
    for key in config.keys:
        if is_custom(key):
            from datasets.fingerprint import Hasher

            used = format_of(key)
            try:
                source = inspect.getsource(type(used))
            except (OSError, TypeError):
                source = ""  # A notebook's class has no file, and Hasher covers its code.
            hashes[key] = Hasher.hash([source, used])
    return hashes
