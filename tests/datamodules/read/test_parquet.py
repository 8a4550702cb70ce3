"""Which of a Parquet file's columns are read, and what their values become."""

import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from datamodules.errors import MetalmError
from datamodules.read.reader import read_records
from metalm import MetadataDataModule
from metalm.annotate.command import annotate
from tests import tiny

FAR = pa.array([0, 300_000_000_000], pa.timestamp("s"))  # The second is after the year 9999.


def written(source, keys, **settings):
    usual = {"tokenizer": tiny.tokenizer(), "validation_fraction": 0, "rows": "longest", "batch_size": 1}
    data = MetadataDataModule(source, metadata={"keys": keys}, **usual | settings)
    rows = (batch.input_ids[0] for batch in data.train_dataloader())
    return sorted(tiny.tokenizer().decode(row, skip_special_tokens=True) for row in rows)


def test_a_column_that_is_not_in_use_is_not_read_but_is_still_suggested():
    table = pa.table({"text": ["salt"], "meta": [{"port": "Oban"}], "metadata_ship": ["Mull"], "scan": [b"x" * 99]})
    pq.write_table(table, "a.parquet")
    start = pq.read_metadata("a.parquet").row_group(0).column(3).dictionary_page_offset
    content = Path("a.parquet").read_bytes()
    Path("a.parquet").write_bytes(content[:start] + b"\xff" * 20 + content[start + 20 :])
    assert written("a.parquet", ["port", "ship"]) == ["port: Oban | ship: Mull ||| salt"]
    with pytest.raises(MetalmError, match="cannot be read"):
        written("a.parquet", ["scan"])
    with pytest.raises(MetalmError, match="Did you mean 'scan'"):
        written("a.parquet", ["scam"])


@pytest.mark.parametrize(
    ("column", "cause"), [({"body": ["salt"]}, r"no field 'text', only \['body'\]"), ({"text": [b"caf\xe9"]}, "UTF-8")]
)
def test_a_file_without_readable_text_is_not_passed_over(column, cause):
    pq.write_table(pa.table({"text": [b"gulls"]}), "a.parquet")
    pq.write_table(pa.table(column), "b.parquet")
    with pytest.raises(MetalmError, match=rf"b\.parquet, row 1: .*{cause}"):
        written(["a.parquet", "b.parquet"], [])


def test_a_date_out_of_range_spoils_only_a_record_that_uses_it():
    nested = pa.StructArray.from_arrays([FAR, pa.array(["Oban"] * 2)], ["until", "port"])
    pq.write_table(pa.table({"text": ["salt", "gulls"], "timestamp": FAR, "meta": nested}), "a.parquet")
    assert len(list(read_records("a.parquet"))) == 2
    assert written("a.parquet", ["port"]) == ["port: Oban ||| gulls", "port: Oban ||| salt"]
    with pytest.raises(MetalmError, match=r"a\.parquet, row 2: .* not a readable date"):
        written("a.parquet", ["timestamp"])


def test_a_float32_is_its_shortest_decimal():
    table = pa.table({"text": ["salt", "gulls"], "score": pa.array([0.1, 0.7], pa.float32())})
    pq.write_table(table, "a.parquet")
    for source in ("a.parquet", datasets.Dataset(table)):
        assert written(source, ["score"], where={"score": {"max": 0.1}}) == ["score: 0.1 ||| salt"]
    annotate("a.parquet", "out.jsonl")
    assert [json.loads(line)["score"] for line in Path("out.jsonl").read_text().splitlines()] == [0.1, 0.7]
