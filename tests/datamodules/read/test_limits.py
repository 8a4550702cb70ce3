import json
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from datamodules.errors import MetalmError
from datamodules.read import json_files, parquet
from datamodules.read.reader import read_records
from datamodules.read.records import BadRecord, Record
from tests.datamodules.read.reading import records, rows, save


@pytest.mark.parametrize("wrap", ["{}\n", "[{}]"])
def test_a_20_mb_document_with_100_000_spans_is_read(wrap):
    span = {"key": "entity", "type": "local", "char_start_idx": 0, "char_end_idx": 4, "value": "Oban"}
    (row,) = rows("a.json", wrap.format(json.dumps({"text": "Oban, " * 3_400_000, "metadata": [span] * 100_000})))
    assert (len(row["text"]), len(row["metadata"])) == (20_400_000, 100_000)


def test_a_csv_cell_may_be_longer_than_the_csv_modules_default_limit():
    assert len(rows("a.csv", "text\n" + "a" * 200_000)[0]["text"]) == 200_000


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", b'{"text": "'), ("a.json", b'[{"text": "'), ("a.csv", b"text\n"), ("a.txt", b"")]
)
def test_a_record_of_100_gb_is_refused_without_decompressing_it(name, start):
    content = zstandard.compress(start) + zstandard.compress(b"a" * 10_000_000) * 10_000
    began = time.process_time()
    with pytest.raises(MetalmError, match="limit of 128,000,000 characters"):
        records(f"{name}.zst", content)
    assert time.process_time() - began < 10


@pytest.mark.parametrize(("depth", "kind"), [(100, Record), (101, BadRecord), (100_000, BadRecord)])
def test_nesting_is_limited(depth, kind):
    (record,) = records("a.jsonl", '{"text": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}")
    assert isinstance(record, kind)


def test_values_are_counted_before_parsing_and_commas_in_text_are_not_values(monkeypatch):
    monkeypatch.setattr(json_files, "MAX_RECORD_VALUES", 50)
    prose, many = records("a.jsonl", f"{json.dumps({'text': 'a, ' * 99})}\n{json.dumps({'text': [0] * 99})}")
    assert isinstance(prose, Record) and "values" in many.cause


def test_parquet_is_refused_from_its_footer(monkeypatch):
    monkeypatch.setattr(parquet, "MAX_RECORD_CHARACTERS", 1000)
    pq.write_table(pa.table({"text": ["a" * 5000]}), "a.parquet")
    with pytest.raises(MetalmError, match=r"a\.parquet, from row 1: .*limit"):
        list(read_records("a.parquet"))


@pytest.mark.parametrize(
    ("name", "start", "row"), [("a.jsonl", "", "{}\n"), ("a.json", "[", "{},"), ("a.csv", "", "a\n")]
)
def test_the_first_record_comes_before_the_rest_is_read(name, start, row):
    endless = zstandard.compress(start.encode()) + zstandard.compress(row.encode() * 1_000_000) * 10_000
    assert isinstance(next(read_records(save(f"{name}.zst", endless))), Record)
