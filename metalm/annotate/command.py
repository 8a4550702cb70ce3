"""The `annotate` command: read, annotate and write, a few records at a time."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from datamodules.errors import MetalmError, RecordError
from datamodules.read.options import ReadOptions, Source
from datamodules.read.reader import read_records
from datamodules.read.records import BadRecord, Record
from metalm.annotate.documents import Annotator, Document, Key
from metalm.annotate.entities import EntityLabeller
from metalm.annotate.output import json_lines
from metalm.annotate.pages import input_files, is_page, read_page
from metalm.annotate.sites import SiteDescriptions

_OUTPUT = re.compile(r"\.(jsonl|ndjson|json)(\.gz|\.zst)?$", re.IGNORECASE)
_GROUP_CHARACTERS = 200_000
_DEFAULT_READ = ReadOptions()


class _FieldNames(NamedTuple):
    text: str
    html: str
    url: str


@dataclass
class Summary:
    """What a run wrote. `coverage` counts the documents that were given each key."""

    output: str
    documents: int = 0
    empty: int = 0
    bad: int = 0
    simplified: int = 0
    coverage: Counter[str] = field(default_factory=Counter)
    entity_model: str | None = None

    @property
    def bad_records_file(self) -> str:
        # Not .jsonl, or a glob for the output would take it too.
        return f"{self.output}.skipped"

    def __str__(self) -> str:
        lines = [f"Wrote {self.documents:,} documents to {self.output}."]
        for key, count in self.coverage.items():
            note = f", model-labelled by {self.entity_model}" if key == "entity" else ""
            lines.append(f"  {key:<20} added to {count:,}{note}")
        if self.empty:
            lines.append(f"Left out {self.empty:,} with no text.")
        if self.bad:
            lines.append(f"Skipped {self.bad:,} bad records; see {self.bad_records_file}.")
        if self.simplified:
            lines.append(
                f"{self.simplified:,} pages had too many or too deep tags, and lost some; their text is whole."
            )
        return "\n".join(lines)


def annotate(
    source: Source,
    output: str | Path,
    keys: list[Key] | None = None,
    text_field: str = "text",
    html_field: str = "html",
    url_field: str = "url",
    site_descriptions: str | None = None,
    entity_model: str | None = None,
    entity_value: Literal["text", "label"] = "text",
    entity_threshold: float = 0.5,
    device: str = "auto",
    batch_size: int = 8,
    max_documents: int | None = None,
    on_bad_record: Literal["error", "skip"] = "error",
    split: str = "train",
    read: ReadOptions = _DEFAULT_READ,
) -> Summary:
    """Make metadata from raw HTML, URLs and text, and write it with the text as JSON Lines.

    Args:
        source: Files, globs, folders or URLs of records or of saved .html pages; or a Hub data set.
        output: The file to write, ending in .jsonl, .jsonl.gz or .jsonl.zst. It appears only when it is whole.
        keys: The keys to make. By default, all that the input allows. A key that a record already has is kept.
        text_field: The field with plain text, used where a record has no HTML.
        html_field: The field with raw HTML, which gives the text, `title` and `html`.
        url_field: The field or dotted path with the URL, which gives `domain`, `datasource` and `timestamp`.
        site_descriptions: A table with the columns domain and description, which gives `website_description`.
        entity_model: The Hub name or folder of a token-classification model, such as dslim/bert-base-NER.
            It gives `entity` spans, which are marked as model-labelled.
        entity_value: Whether an entity's value is its own `text` (Oban) or its `label` (LOC).
        entity_threshold: The lowest score, from 0 to 1, at which an entity is kept.
        device: Where the entity model runs: cpu, cuda, cuda:1 and so on. auto takes CUDA if it is there.
        batch_size: The windows of text in one call of the entity model.
        max_documents: Stop after writing this many.
        on_bad_record: Stop at a broken record, or skip it and note it in a file beside the output.
        split: The split to read from a Hub data set, or from a folder of files named by split.
        read: How to read files, where their names and contents do not settle it.

    Returns:
        The counts of what was written, which print as a short report.
    """
    from tqdm import tqdm

    _check_numbers(entity_threshold, batch_size, max_documents)
    wanted = _wanted_keys(keys, site_descriptions, entity_model)
    records = _records(source, os.fspath(output), read, split, _FieldNames(text_field, html_field, url_field))
    sites = SiteDescriptions(site_descriptions) if site_descriptions else None
    annotator = Annotator(wanted, text_field, html_field, url_field, sites)
    labeller = EntityLabeller(entity_model, device, batch_size) if entity_model else None
    summary = Summary(os.fspath(output), coverage=Counter(dict.fromkeys(wanted, 0)), entity_model=entity_model)
    # The keys that were asked for by name, and that no record has come with so far.
    absent = list(keys or ())

    with ExitStack() as stack:
        write = stack.enter_context(json_lines(summary.output))
        skip = stack.enter_context(json_lines(summary.bad_records_file)) if on_bad_record == "skip" else None
        progress = stack.enter_context(tqdm(total=max_documents, unit=" documents", disable=None, leave=False))
        documents = itertools.islice(_documents(records, annotator, skip, summary), max_documents)
        for group in _groups(documents, 8 * batch_size if labeller else 1):
            if labeller:
                _add_entities(group, labeller, entity_model, entity_value, entity_threshold)
            for document in group:
                write(document.record())
                summary.documents += 1
                if document.simplified:
                    summary.simplified += 1
                summary.coverage.update({entry["key"] for entry in document.entries})
                absent = [key for key in absent if not document.has(key)]
            progress.update(len(group))
        _check_result(summary, absent, html_field, url_field)
    return summary


def _check_numbers(threshold: float, batch_size: int, max_documents: int | None) -> None:
    if not 0 <= threshold <= 1:
        raise MetalmError(f"entity_threshold is {threshold}. Give a score from 0 to 1.")
    for name, value in (("batch_size", batch_size), ("max_documents", max_documents)):
        if value is not None and value < 1:
            raise MetalmError(f"{name} is {value}. Give 1 or more.")


def _wanted_keys(keys: Sequence[Key] | None, site_descriptions: str | None, entity_model: str | None) -> list[Key]:
    needs = {"website_description": ("site_descriptions", site_descriptions), "entity": ("entity_model", entity_model)}
    if keys is None:
        impossible = {key for key, (_, value) in needs.items() if not value}
        return [key for key in get_args(Key) if key not in impossible]
    if unknown := [key for key in keys if key not in get_args(Key)]:
        raise MetalmError(f"keys: {unknown[0]!r} cannot be made. Choose from {', '.join(get_args(Key))}.")
    for key, (setting, value) in needs.items():
        if (key in keys) != bool(value):
            raise MetalmError(f"The key {key} and the setting {setting} go together. Give both, or neither.")
    return list(keys)


def _records(
    source: Source, output: str, options: ReadOptions, split: str, fields: _FieldNames
) -> Iterator[Record | BadRecord]:
    """List the files at once, so that a mistyped path does not wait for a model to load."""
    if not _OUTPUT.search(output) or os.path.isdir(output):
        raise MetalmError(
            f"{output}: the output is a JSON Lines file. End its name in .jsonl, .jsonl.gz or .jsonl.zst."
        )
    files = input_files(source, options, split, output)
    if any(file.name == output or os.path.realpath(file.path) == os.path.realpath(output) for file in files):
        raise MetalmError(f"{output}: the output is also an input. Write it somewhere else.")
    if not any(map(is_page, files)):
        return read_records(source, options, split=split, expected=fields)
    if others := [file.name for file in files if not is_page(file)]:
        raise MetalmError(f"{others[0]}: not an HTML file, unlike others in the source. Annotate the two kinds apart.")
    return (read_page(file, options, fields.html) for file in files)


def _documents(
    records: Iterator[Record | BadRecord],
    annotator: Annotator,
    skip: Callable[[Mapping[str, Any]], None] | None,
    summary: Summary,
) -> Iterator[Document]:
    for record in _with_our_settings(records):
        if isinstance(record, Record):
            try:
                document = annotator.document(record.fields)
            except RecordError as error:
                record = BadRecord(record.place, str(error), repr(record.fields))
            else:
                if document.text.strip():
                    yield document
                else:
                    summary.empty += 1
                continue
        if skip is None:
            raise MetalmError(f"{record.place}: {record.cause}.\nFix the record, or set on_bad_record=skip.")
        summary.bad += 1
        skip(record._asdict())


def _with_our_settings(records: Iterator[Record | BadRecord]) -> Iterator[Record | BadRecord]:
    """Reword the readers' messages: what a training run calls `data.read.*` is `read.*` in this command."""
    try:
        for record in records:
            if isinstance(record, BadRecord):
                record = record._replace(cause=record.cause.replace("data.read.", "read."))
            yield record
    except MetalmError as error:
        raise MetalmError(str(error).replace("data.read.", "read.")) from error


def _groups(documents: Iterator[Document], size: int) -> Iterator[list[Document]]:
    """Enough short documents to fill the model's batches, but never many long ones at once."""
    group = []
    characters = 0
    for document in documents:
        group.append(document)
        characters += len(document.text)
        if len(group) >= size or characters >= _GROUP_CHARACTERS:
            yield group
            group = []
            characters = 0
    if group:
        yield group


def _add_entities(group: list[Document], labeller: EntityLabeller, model: str | None, value: str, least: float) -> None:
    unlabelled = [document for document in group if not document.has("entity")]
    found = labeller.label([document.text for document in unlabelled]) if unlabelled else []
    for document, entities in zip(unlabelled, found, strict=True):
        document.entries += [
            {
                "key": "entity",
                "type": "local",
                "char_start_idx": entity.start,
                "char_end_idx": entity.end,
                "value": entity.label if value == "label" else document.text[entity.start : entity.end],
                "label": entity.label,
                "score": round(entity.score, 4),
                "origin": "model-labelled",
                "model": model,
            }
            for entity in entities
            if entity.score >= least
        ]


def _check_result(summary: Summary, required: Sequence[str], html_field: str, url_field: str) -> None:
    if not summary.documents:
        raise MetalmError(
            f"The source has no document to annotate: {summary.empty:,} were empty and {summary.bad:,} were bad. "
            "Check text_field and html_field."
        )
    # Finding no entity, or no date in any URL, is a result. Finding no HTML or no URL at all is a wrong field.
    url_setting = f"url_field ({url_field!r})"
    fields = {"html": f"html_field ({html_field!r})", "domain": url_setting, "datasource": url_setting}
    for key in required:
        if key in fields and not summary.coverage[key]:
            raise MetalmError(f"keys: no record has what {key} is made from. Check {fields[key]}.")
