"""Where records come from, and when a source counts as changed."""

import datetime
import functools
import http.server
import os
import subprocess
import sys
import threading
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from jsonargparse import ArgumentParser

from datamodules.errors import MetalmError
from datamodules.read import files
from datamodules.read.options import HubDataset, ReadOptions, Source
from datamodules.read.reader import read_records
from datamodules.read.records import BadRecord, Record
from datamodules.read.shards import list_shards
from tests.datamodules.read.reading import save, texts


def fingerprint(source, split="train"):
    return tuple(shard.digest for shard in list_shards(source, ReadOptions(), split, Path()))


def line(text):
    return f'{{"text": "{text}"}}\n'


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


def test_files_globs_and_folders_are_read_in_a_fixed_order():
    for name in ("b.jsonl", "a [1].JSONL", "sub/c.jsonl", ".hidden.jsonl", "README.md"):
        save(f"my data [v2]/{name}", line(name[0]))
    assert texts("my data [v2]") == texts(Path("my data [v2]")) == ["a", "b", "s"]
    assert texts("my data [v2]/**/*.jsonl") == ["b", "s"]
    assert texts(["my data [v2]/b.jsonl", Path("my data [v2]/a [1].JSONL")]) == ["b", "a"]


def test_a_folder_of_splits_does_not_leak_the_test_set_into_training():
    for name in ("train-0", "train-1", "dev", "test"):
        save(f"corpus/{name}.jsonl", line(name))
    assert texts("corpus") == ["train-0", "train-1"]
    assert texts("corpus", split="validation") == ["dev"]
    assert len(texts("corpus/*")) == 4


@pytest.mark.parametrize(
    ("source", "message"),
    [("data/trian.jsonl", "Did you mean data/train.jsonl"), ("data/trian", "no such file"), ("*.csv", "no such file")],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(source, message):
    save("data/train.jsonl", line("a"))
    with pytest.raises(MetalmError, match=message):
        texts(source)


def test_parquet_keeps_types_and_counts_rows_across_groups():
    day = datetime.date(2021, 3, 4)
    table = pa.table({"Text": ["a", "b", None], "day": [day] * 3, "meta": [{"url": "u"}] * 3})
    pq.write_table(table, "shard", row_group_size=2)
    last = list(read_records("shard", expected=["text"]))[-1]
    assert last == Record("shard, row 3", {"text": None, "day": day, "meta": {"url": "u"}})
    with pytest.raises(MetalmError, match=r"cut\.parquet: cannot be read"):
        texts(save("cut.parquet", Path("shard").read_bytes()[:-9]))


def test_fsspec_urls_work_as_files_globs_and_folders(tmp_path):
    root = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{root}/{name}.jsonl": line(name).encode() for name in "ba"})
    assert texts(root) == texts(f"{root}/*.jsonl") == ["a", "b"]
    before = fingerprint(root)
    fsspec.filesystem("memory").pipe(f"{root}/a.jsonl", line("c").encode())
    assert texts(f"{root}/a.jsonl") == ["c"] and fingerprint(root) != before


def test_http_is_streamed_and_a_signed_query_stays_out_of_messages(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{save('a.jsonl', line('a'))}"
        try:
            assert list(read_records(f"{url}?signature=x")) == [Record(f"{url}, line 1", {"text": "a"})]
            before = fingerprint(url)
            times = os.stat("a.jsonl")
            os.utime(save("a.jsonl", line("b")), ns=(times.st_atime_ns, times.st_mtime_ns))
            assert fingerprint(url) != before
        finally:
            server.shutdown()


def test_the_fingerprint_follows_time_and_size_without_opening_the_file(monkeypatch):
    monkeypatch.delattr(files.SourceFile, "open")
    seen = set()
    for text, nanoseconds in [("a", 1), ("b", 2), ("bb", 2)]:
        os.utime(save("a.jsonl", line(text)), ns=(0, nanoseconds))
        seen.add(fingerprint("a.jsonl"))
    assert len(seen) == 3 and fingerprint(Path("a.jsonl").resolve(), split="test") in seen


def test_a_list_of_dicts_is_mended_without_being_changed():
    source = [{"text": "a\ud800"}, "b"]
    assert list(read_records(source, split="test")) == [
        Record("the test data, row 1", {"text": "a\ufffd"}),
        BadRecord("the test data, row 2", "the record is of type str, not a dict", "'b'"),
    ]
    assert source[0] == {"text": "a\ud800"}
    assert fingerprint([{"text": "a"}]) == fingerprint([{"text": "a"}]) != fingerprint([{"text": "b"}])


@pytest.mark.parametrize("source", [iter([{"text": "a"}]), {"train": []}, 7])
def test_what_cannot_be_read_twice_as_rows_is_refused(source):
    with pytest.raises(MetalmError, match="The source is"):
        fingerprint(source)


def test_datasets_objects_give_plain_values(datasets):
    data = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [0, 1]})
    assert type(next(read_records(data.with_format("numpy"))).fields["label"]) is int
    assert texts(data.to_iterable_dataset()) == ["a", "b"]
    data.save_to_disk("saved")
    for each in (data, datasets.load_from_disk("saved")):
        assert fingerprint(each) == fingerprint(each) != fingerprint(each.select([1]))


def test_a_streamed_data_set_changes_with_its_files(datasets):
    def key(last):
        save("a.jsonl", line("a") * 200 + line(last))
        return fingerprint(datasets.load_dataset("json", data_files="a.jsonl", split="train", streaming=True))

    assert key("b") != key("cc")


def test_a_hub_data_set_gives_the_split_of_its_role(datasets):
    for split in ("train", "test"):
        save(f"hub/{split}.jsonl", line(split))
    assert list(read_records(HubDataset("hub"), split="test")) == [Record("hub (test), row 1", {"text": "test"})]
    assert texts(HubDataset("hub", split="train"), split="test") == ["train"]
    with pytest.raises(MetalmError, match=r"no split 'validation'.*train, test"):
        texts(HubDataset("hub"), split="validation")
    before = fingerprint(HubDataset("hub"))
    assert fingerprint(HubDataset("hub"), split="test") != before
    save("hub/train.jsonl", line("longer"))
    assert fingerprint(HubDataset("hub")) != before


def test_a_loading_script_is_never_run(datasets):
    save("scripted/scripted.py", "open('ran', 'w')")
    with pytest.raises(MetalmError, match="scripted"):
        texts(HubDataset("scripted"))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("argument", "source"),
    [("a [1].csv", "a [1].csv"), ("[a, b]", ["a", "b"]), ("{name: o/c4, config: en}", HubDataset("o/c4", "en"))],
)
def test_a_source_survives_the_command_line_and_a_printed_config(argument, source):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--train", type=Source | None)
    printed = parser.dump(parser.parse_args(["--train", argument]))
    assert parser.instantiate(parser.parse_string(printed)).train == source


def test_importing_the_readers_loads_no_heavy_library():
    code = "import sys, datamodules.read.reader; sys.exit(bool({'datasets', 'pyarrow', 'torch'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
