"""Write a file in the test's scratch folder and read it back."""

from pathlib import Path

from datamodules.read.options import ReadOptions
from datamodules.read.reader import read_records
from datamodules.read.records import BadRecord


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def records(name, content, expected=("text",), **options):
    return list(read_records(save(name, content), ReadOptions(**options), expected=expected))


def rows(name, content, expected=("text",), **options):
    found = records(name, content, expected, **options)
    assert not [record for record in found if isinstance(record, BadRecord)]
    return [record.fields for record in found]


def texts(source, **arguments):
    return [record.fields["text"] for record in read_records(source, **arguments)]
