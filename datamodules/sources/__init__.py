"""Files, Hub data sets and in-memory data, read as one stream of records."""

from datamodules.sources.options import HubDataset, ReadOptions, Source
from datamodules.sources.reader import read_records
from datamodules.sources.records import BadRecord, Record

__all__ = ["BadRecord", "HubDataset", "ReadOptions", "Record", "Source", "read_records"]
