"""What a user says about a source, and what a file's name says of its format."""

import codecs
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeAlias, get_args

from datamodules.errors import MetalmError, require_choice

Format: TypeAlias = Literal["jsonl", "json", "parquet", "csv", "tsv", "text", "arrow", "xlsx", "warc"]
TextUnit: TypeAlias = Literal["file", "line", "paragraph"]


EXTENSIONS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".xlsx": "xlsx",
    ".wet": "warc",
    ".warc": "warc",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".rst": "text",
}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)


@dataclass(frozen=True)
class HubDataset:
    """A data set that `datasets.load_dataset` streams.

    Example:
        ```python
        data = metalm.MetadataDataModule(metalm.HubDataset("allenai/c4", config="en"), max_documents=10_000)
        ```

    Args:
        name: Its name on the Hugging Face Hub, or a local folder laid out like one.
        config: Its configuration, such as `en`.
        split: The split to read. By default, the one named like the role: train, validation or test.
        revision: A branch, tag or commit.
    """

    name: str
    config: str | None = None
    split: str | None = None
    revision: str | None = None


# The last member covers a list of dicts, `datasets.Dataset` and `IterableDataset` without importing datasets.
# jsonargparse tries the members in order when it prints a config, and `str` would swallow a HubDataset.
Source: TypeAlias = HubDataset | list[str] | list[str | Path] | str | Path | Iterable[Mapping[str, Any]]
# Or several sources by name.
ValidationSource: TypeAlias = (
    HubDataset | dict[str, Any] | list[str] | list[str | Path] | str | Path | Iterable[Mapping[str, Any]]
)


@dataclass(frozen=True)
class ReadOptions:
    """How to read files, where their names and contents do not settle it.

    Example:
        ```python
        data = metalm.MetadataDataModule("lines.txt", read=metalm.ReadOptions(documents="line", encoding="cp1251"))
        ```

    Args:
        format: The files' format. By default it is taken from the extension, then from the content.
        encoding: The text encoding of files without a byte-order mark. By default UTF-8. Excel's usual one is `cp1252`.
        delimiter: The character between a table's cells, or `tab`. By default it is found from the header.
        quoting: Whether double quotes enclose a table's cells. By default they do in CSV. In TSV they do if the
            file is quoted as pandas or a spreadsheet would quote it.
        columns: Names for the columns of a table that has no header.
        documents: What one document of a plain-text file is: the whole `file`, a `line`, or a `paragraph`
            between blank lines. By default a file, and a line for text to text and classification.
        sheet: The one sheet of a workbook to read. By default, every sheet that has the table's columns.
    """

    format: Format | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    columns: tuple[str, ...] | None = None
    documents: TextUnit | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.format is not None:
            require_choice("data.read.format", self.format, get_args(Format))
        if self.documents is not None:
            require_choice("data.read.documents", self.documents, get_args(TextUnit))
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise MetalmError(
                    f"data.read.encoding: {self.encoding!r} is not a text encoding. Use a name such as utf-8 or cp1252."
                ) from None
        # A real tab is hard to type in a shell, and YAML strips it.
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise MetalmError(f"data.read.delimiter: {self.delimiter!r} cannot part cells. Give one character, or tab.")
        if self.columns is not None:
            if isinstance(self.columns, str) or not self.columns or len(set(self.columns)) < len(self.columns):
                raise MetalmError(f"data.read.columns: {self.columns!r} is not a list of distinct names.")
            object.__setattr__(self, "columns", tuple(self.columns))


@dataclass(frozen=True)
class CorpusOptions(ReadOptions):
    """The user's options, and what the task knows about its own fields."""

    default_columns: tuple[str, ...] = ()  # Those of a TSV file that has no header.
    fields_in_use: tuple[str, ...] | None = None  # Parquet and Arrow leave the others unread. None means all.

    @classmethod
    def of(cls, options: ReadOptions) -> "CorpusOptions":
        return cls(**vars(options))


def without_compression(name: str) -> str:
    return _COMPRESSED.sub("", name)


def format_by_extension(name: str) -> Format | None:
    """The format that a file's extension claims, in any case and under any compression."""
    return EXTENSIONS.get(PurePosixPath(without_compression(name)).suffix.lower())
