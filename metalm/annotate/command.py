"""The `annotate` command: read records or saved pages, annotate them a few at a time, and write JSON Lines."""

import datetime
import gzip
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import orjson
from tqdm import tqdm

from datamodules.errors import MetalmError, RecordError, log, require_at_least, require_choice
from datamodules.files import whole_file
from datamodules.read.decoding import decompressed
from datamodules.read.files import SourceFile, files_under, find_files, local_identity, reading
from datamodules.read.options import ReadOptions, Source, format_by_extension
from datamodules.read.plain_text import decode_page
from datamodules.read.reader import file_locations, read_records
from datamodules.read.records import MAX_RECORD_CHARACTERS, BadRecord, Record, too_large
from metalm.annotate.documents import AnnotatedDocument, Annotator, Key, read_site_descriptions
from metalm.annotate.entities import EntityLabeller, Labelled

_OUTPUT = re.compile(r"\.(jsonl|ndjson|json)(\.gz|\.zst)?$", re.IGNORECASE)
_PAGE = re.compile(r"\.x?html?(\.(gz|zst|bz2|xz))?$", re.IGNORECASE)
_GROUP_CHARACTERS = 200_000
_JSON_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
_DEFAULT_READ = ReadOptions()

Write = Callable[[Mapping[str, Any]], None]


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
    if not 0 <= entity_threshold <= 1:
        raise MetalmError(f"entity_threshold is {entity_threshold}. Give a score from 0 to 1.")
    require_at_least("batch_size", batch_size, 1)
    if max_documents is not None:
        require_at_least("max_documents", max_documents, 1)
    wanted = _wanted_keys(keys, site_descriptions, entity_model)
    sites = read_site_descriptions(site_descriptions) if site_descriptions else {}
    annotator = Annotator(wanted, text_field, html_field, url_field, sites)
    records = _records(source, os.fspath(output), read, split, annotator)
    labeller = EntityLabeller(entity_model, device, batch_size) if entity_model else None
    summary = Summary(os.fspath(output), coverage=Counter(dict.fromkeys(wanted, 0)), entity_model=entity_model)
    present: set[str] = set()

    def entity_entry(entity: Labelled, text: str) -> dict[str, Any]:
        span = {"key": "entity", "type": "local", "char_start_idx": entity.start, "char_end_idx": entity.end}
        value = entity.label if entity_value == "label" else text[entity.start : entity.end]
        origin = {"origin": "model-labelled", "model": entity_model}
        return span | {"value": value, "label": entity.label, "score": round(entity.score, 4)} | origin

    with ExitStack() as stack:
        write = stack.enter_context(_json_lines(summary.output))
        skip = stack.enter_context(_json_lines(summary.bad_records_file)) if on_bad_record == "skip" else None
        documents = itertools.islice(_documents(records, annotator, skip, summary), max_documents)
        progress = stack.enter_context(tqdm(total=max_documents, unit=" documents", disable=None, leave=False))
        for group in _groups(documents, 8 * batch_size if labeller else 1):
            if labeller and (unlabelled := [document for document in group if "entity" not in document.present]):
                labelled = labeller.label([document.text for document in unlabelled])
                for document, entities in zip(unlabelled, labelled, strict=True):
                    kept = (entity for entity in entities if entity.score >= entity_threshold)
                    document.entries += [entity_entry(entity, document.text) for entity in kept]
            for document in group:
                write(document.record())
                summary.documents += 1
                summary.simplified += document.simplified
                summary.coverage.update({entry["key"] for entry in document.entries})
                present |= document.present
            progress.update(len(group))
        _check_result(summary, set(keys or ()) - present, annotator)
    return summary


def _wanted_keys(keys: Sequence[Key] | None, site_descriptions: str | None, entity_model: str | None) -> list[Key]:
    needs = {"website_description": ("site_descriptions", site_descriptions), "entity": ("entity_model", entity_model)}
    if keys is None:
        return [key for key in get_args(Key) if key not in needs or needs[key][1]]
    for key in keys:
        require_choice("One of the keys", key, get_args(Key))
    for name, (setting, value) in needs.items():
        if (name in keys) != bool(value):
            raise MetalmError(f"The key {name} and the setting {setting} go together. Give both, or neither.")
    return list(keys)


def _check_result(summary: Summary, required: set[Key], annotator: Annotator) -> None:
    if not summary.documents:
        raise MetalmError(
            f"The source has no document to annotate: {summary.empty:,} were empty and {summary.bad:,} were bad. "
            "Check text_field and html_field."
        )
    # Finding no entity, or no date in any URL, is a result. Finding no HTML or no URL at all is a wrong field.
    for key, setting in {"html": "html_field", "domain": "url_field", "datasource": "url_field"}.items():
        if key in required and not summary.coverage[key]:
            name = getattr(annotator, setting)
            raise MetalmError(f"keys: no record has what {key} is made from. Check {setting} ({name!r}).")


def _records(
    source: Source, output: str, options: ReadOptions, split: str, annotator: Annotator
) -> Iterator[Record | BadRecord]:
    """List the files at once, so that a mistyped path does not wait for a model to load."""
    if not _OUTPUT.search(output) or os.path.isdir(output):
        raise MetalmError(f"{output}: the output is JSON Lines. End its name in .jsonl, .jsonl.gz or .jsonl.zst.")
    # `site/a.html` would pass for the name of a Hub data set.
    paths = [source] if isinstance(source, str) and _PAGE.search(source) else file_locations(source)
    files: list[SourceFile] = []
    for path in paths:
        files += _saved_pages(os.path.expanduser(path), output) or find_files([path], options, split)
    if any(file.name == output or os.path.realpath(file.path) == os.path.realpath(output) for file in files):
        raise MetalmError(f"{output}: the output is also an input. Write it somewhere else.")
    others = [file.name for file in files if not _PAGE.search(file.name)]
    if len(others) == len(files):
        fields = (annotator.text_field, annotator.html_field, annotator.url_field)
        return read_records(source, options, split=split, expected=fields)
    if others:
        raise MetalmError(f"{others[0]}: not an HTML file, unlike others in the source. Annotate the two kinds apart.")
    return (_read_page(file, options.encoding, annotator.html_field) for file in files)


def _saved_pages(folder: str, output: str) -> list[SourceFile]:
    """A saved site has its robots.txt and search index, but a corpus may also hold a stray index.html."""
    inside = files_under(folder) if os.path.isdir(folder) else []
    pages = [file for file in inside if _PAGE.search(file.name)]
    earlier_output = local_identity(output)
    formats = {file.name: format_by_extension(file.name) for file in inside if file.identity != earlier_output}
    records = [name for name, format in formats.items() if format not in (None, "text")]
    if len(pages) <= len(records):
        return []
    others = [name for name, format in formats.items() if format]
    doubtful = others if len(others) > len(pages) else [name for name in records if formats[name] != "json"]
    if doubtful:
        raise MetalmError(
            f"{folder}: beside its web pages, {doubtful[0]} may hold documents. Annotate the two kinds apart, "
            f"with a glob such as '{os.path.join(folder, '**/*.html')}'."
        )
    if others:
        log.info(f"{folder}: left out {len(others):,} files that are not web pages, such as {others[0]!r}.")
    return pages


def _read_page(file: SourceFile, encoding: str | None, html_field: str) -> Record | BadRecord:
    try:
        with reading(file.name), file.open() as raw:
            _, stream = decompressed(raw)
            content = stream.read(MAX_RECORD_CHARACTERS + 1)
        if len(content) > MAX_RECORD_CHARACTERS:
            raise too_large(file.name)
    except MetalmError as error:
        # Here a file is one record, and one broken page need not end the run over a whole crawl.
        return BadRecord(file.name, str(error).removeprefix(file.name).lstrip(":, ").rstrip("."), "")
    html = decode_page(file.name, content, encoding)
    return html if isinstance(html, BadRecord) else Record(file.name, {html_field: html})


def _documents(
    records: Iterator[Record | BadRecord], annotator: Annotator, skip: Write | None, summary: Summary
) -> Iterator[AnnotatedDocument]:
    """The readers' messages are reworded: what a training run calls `data.read.*` is `read.*` in this command."""
    try:
        for record in records:
            outcome = _annotated(record, annotator) if isinstance(record, Record) else record
            if isinstance(outcome, BadRecord):
                if skip is None:
                    raise MetalmError(f"{outcome.place}: {outcome.cause}.\nFix the record, or set on_bad_record=skip.")
                summary.bad += 1
                skip(outcome._asdict() | {"cause": outcome.cause.replace("data.read.", "read.")})
            elif outcome.text.strip():
                yield outcome
            else:
                summary.empty += 1
    except MetalmError as error:
        raise MetalmError(str(error).replace("data.read.", "read.")) from error


def _annotated(record: Record, annotator: Annotator) -> AnnotatedDocument | BadRecord:
    try:
        return annotator.document(record.fields)
    except RecordError as error:
        return BadRecord(record.place, str(error).rstrip("."), repr(record.fields))


def _groups(documents: Iterator[AnnotatedDocument], size: int) -> Iterator[list[AnnotatedDocument]]:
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


@contextmanager
def _json_lines(path: str) -> Iterator[Write]:
    """Give a function that writes one record. A failure leaves what was at `path` as it was."""
    with ExitStack() as stack:
        stream: Any = stack.enter_context(whole_file(path))
        if path.lower().endswith(".gz"):
            stream = stack.enter_context(gzip.GzipFile("", "wb", compresslevel=3, fileobj=stream, mtime=0))
        elif path.lower().endswith(".zst"):
            import zstandard

            stream = stack.enter_context(zstandard.ZstdCompressor().stream_writer(stream, closefd=False))
        yield lambda record: stream.write(_line(record))


def _line(record: Mapping[str, Any]) -> bytes:
    try:
        return orjson.dumps(record, _plain, _JSON_OPTIONS)
    except TypeError:  # An integer beyond 64 bits.
        return json.dumps(record, default=_plain).encode() + b"\n"


def _plain(value: Any) -> Any:
    """What Parquet and data sets can hold, and JSON cannot."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, float):  # orjson takes no subclass of it.
        return float(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.tolist() if hasattr(value, "tolist") else str(value)
