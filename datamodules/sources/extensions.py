"""What a file's name says of its format."""

import re
from pathlib import PurePosixPath

from datamodules.sources.options import Format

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


def without_compression(name: str) -> str:
    return _COMPRESSED.sub("", name)


def format_by_extension(name: str) -> Format | None:
    """The format that a file's extension claims, in any case and under any compression."""
    return EXTENSIONS.get(PurePosixPath(without_compression(name)).suffix.lower())
