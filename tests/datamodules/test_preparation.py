"""G12: a finished shard is never tokenised again, and the batches do not depend on how a source is sharded."""

import csv
import gc
import json
import logging
import os
import shutil
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import split
from datamodules.batches import Kind
from datamodules.read import shards as sharding
from datamodules.store import tokenising
from datamodules.store.text import TextWriter
from datamodules.store.tokenising import Encoder
from datamodules.store.vocabulary import Vocabulary
from datamodules.tasks.causal import CausalSpec
from metalm import MetadataDataModule, MetalmError
from metalm.cli.main import main
from tests import tiny, tiny_tasks
from tests.batches import data_module, documents_of, epoch_chunks, tagged_records

RECORDS = tagged_records(40)


@pytest.fixture
def tokenised(monkeypatch):
    """The texts that have been tokenised."""
    texts, real = [], TextWriter.tokenise

    def noting(self, block):
        texts.extend(document.texts.first for document in block)
        return real(self, block)

    monkeypatch.setattr(TextWriter, "tokenise", noting)
    return texts


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.setenv("METALM_CACHE", str(tmp_path / "cache"))
    (tmp_path / "corpus").mkdir()
    for number in range(4):
        tiny.write_jsonl(tmp_path / f"corpus/{number}.jsonl", RECORDS[number * 10 : number * 10 + 10])
    return "corpus"


def batches(source, keys=("title", "html"), **options):
    data = data_module(source, keys, {"probability": 0.6, "condition": "shuffled"}, **options)
    return [batch.input_ids.tolist() for batch in data.train_dataloader()], data.identity()


def test_a_new_touched_or_moved_shard_costs_only_itself(shards, tokenised):
    first = batches(shards)
    assert len(tokenised) == 40
    os.utime("corpus/1.jsonl", ns=(1, 1))
    shutil.move("corpus", "moved")
    assert batches("moved") == first
    tiny.write_jsonl(Path("moved/0a.jsonl"), [{"text": "A late letter.", "title": "x"}])
    batches("moved")
    assert tokenised[40:] == ["A late letter."]


def test_other_keys_formats_filters_and_policies_tokenise_no_text(shards, tokenised):
    data_module(shards).setup()
    data_module(shards, ["url", "entity"], {"separator": ";", "special_tokens": ["<x>"]}, seq_len=32).setup()
    data_module(shards, on_bad_record="skip", where={"source": "log"}, validation_fraction=0.3).setup()
    assert len(tokenised) == 40
    assert batches(shards) == batches(shards, cache_dir="fresh")


def test_a_bad_last_line_loses_no_other_shard_and_skipping_it_costs_nothing(shards, tokenised):
    with open("corpus/3.jsonl", "a") as file:
        file.write('{"text": \n')
    with pytest.raises(MetalmError, match=r"3\.jsonl, line 11"):
        data_module(shards).setup()
    assert data_module(shards, on_bad_record="skip").preview().summary["bad_records"] == 1
    assert len(tokenised) == 40
    tiny.write_jsonl(Path("corpus/3.jsonl"), RECORDS[30:])
    data_module(shards).setup()
    assert len(tokenised) == 50


def test_another_max_documents_costs_only_the_shard_in_which_it_ends(shards, tokenised):
    for limit, so_far in ((18, 18), (25, 33), (None, 53), (20, 53)):
        assert data_module(shards, max_documents=limit).preview().summary["documents"] == (limit or 40)
        assert len(tokenised) == so_far


def test_a_damaged_store_is_built_again(shards, tokenised):
    first = batches(shards)
    next(Path("cache").glob("*-text/arrays.bin")).write_bytes(b"")
    assert batches(shards) == first
    assert len(tokenised) == 50


@pytest.mark.parametrize("kind", ["jsonl", "csv", "tsv", "parquet"])
def test_a_large_file_is_split_and_gives_the_same_batches(kind, monkeypatch):
    line_break = "\n" if kind != "tsv" else " "
    records = [r | {"text": r["text"].replace(" ", line_break, 1)} for r in tiny.records(120)]
    frame = pandas.DataFrame(records)
    name = f"all.{kind}"
    if kind == "jsonl":
        tiny.write_jsonl(Path(name), records)
    elif kind == "parquet":
        frame.to_parquet(name, row_group_size=25)
    else:
        frame.to_csv(name, index=False, sep="," if kind == "csv" else "\t", quoting=csv.QUOTE_MINIMAL)
    monkeypatch.setattr(sharding, "PART_BYTES", 2000)
    assert batches(name, ["title"], cache_dir="cache") == batches(records, ["title"])
    assert len(list(Path("cache").glob("*-text"))) > 3


def test_an_error_in_a_part_names_the_line_of_the_file(monkeypatch):
    monkeypatch.setattr(sharding, "PART_BYTES", 2000)
    tiny.write_jsonl(Path("all.jsonl"), [*tiny.records(100), {"txt": "a"}, *tiny.records(5)])
    with pytest.raises(MetalmError, match=r"all\.jsonl, line 101: there is no field 'text'"):
        data_module("all.jsonl").setup()


def test_appending_to_a_large_file_costs_only_its_last_part(monkeypatch, tokenised):
    monkeypatch.setattr(sharding, "PART_BYTES", 2000)
    data_module(tiny.write_jsonl(Path("all.jsonl"), tiny.records(100)), cache_dir="cache").setup()
    data_module(tiny.write_jsonl(Path("all.jsonl"), tiny.records(101)), cache_dir="cache").setup()
    assert 100 < len(tokenised) < 130


def test_an_ambiguous_date_is_settled_by_another_shard():
    files = [
        tiny.write_jsonl(Path(f"{number}.jsonl"), [{"text": "a", "timestamp": date}])
        for number, date in enumerate(["03/04/2021", "25/01/2021"])
    ]
    assert "April" in epoch_chunks(data_module(files, ["timestamp"], seq_len=128))[0].text(Kind.PREFIX)


@pytest.mark.parametrize("model_type", ["gpt2", "bert", "t5"])
def test_a_long_document_goes_in_windows_and_has_the_same_ids(model_type, monkeypatch):
    tokenizer = tiny_tasks.tokenizer(model_type)
    monkeypatch.setattr(tokenising, "WINDOW_CHARACTERS", 20_000)
    text = "\n".join(record["text"] for record in tiny.records(600))
    data = data_module([{"text": text}], tokenizer=tokenizer, seq_len=4096, cache_dir="cache", add_characters=False)
    assert len(text) > 80_000
    assert documents_of(epoch_chunks(data)) == [tokenizer(text, add_special_tokens=False)["input_ids"]]


def test_a_long_document_that_cannot_be_divided_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(tokenising, "WINDOW_CHARACTERS", 20_000)
    tiny.write_jsonl(Path("a.jsonl"), [{"text": "a" * 50_000}])  # WordPiece makes one unknown token of a long word.
    with pytest.raises(MetalmError, match=r"a\.jsonl, line 1: the text is too long to tokenise at once"):
        data_module("a.jsonl", tokenizer=tiny_tasks.tokenizer("bert")).setup()


@given(st.lists(st.text() | st.just("a<|endoftext|> b"), min_size=1))
def test_the_fast_tokenizer_gives_the_ids_of_transformers(texts):
    tokenizer = tokenising.TextTokenizer(Vocabulary(tiny.tokenizer()), allow_fast=True)
    tokenizer.encode(["ferry " * (tokenising.FAST_FROM_CHARACTERS // 600)] * 101)
    assert tokenizer._fast is not None
    expected = tiny.tokenizer()(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    assert [ids.tolist() for ids in tokenizer.encode(texts)] == expected


def test_a_byte_that_the_vocabulary_lacks_gives_the_ids_of_transformers():
    definition = json.loads(tiny.tokenizer().backend_tokenizer.to_str())
    vocabulary = definition["model"]["vocab"]
    vocabulary["spare"] = vocabulary.pop("\u0104")  # The byte 4.
    encoder = Encoder(json.dumps(definition), {}, len(vocabulary), None)
    tokenizer = tokenising.TextTokenizer(encoder, allow_fast=True, shard_bytes=10**9)
    texts = ["the ferry", "salt\x04 marsh"]
    assert [ids.tolist() for ids in tokenizer.encode(texts)] == encoder.encode(texts)
    assert tokenizer._fast is not None


def test_a_fast_tokenizer_that_disagrees_is_not_used(monkeypatch, caplog):
    expected = batches(RECORDS)
    real = tokenising.TextTokenizer._encode_fast
    monkeypatch.setattr(tokenising, "FAST_FROM_CHARACTERS", 0)
    monkeypatch.setattr(tokenising.TextTokenizer, "_encode_fast", lambda *a: [ids[::-1] for ids in real(*a)])
    assert batches(RECORDS, cache_dir="cache") == expected
    assert "fastokens is not used" in caplog.text


@pytest.mark.parametrize(("release", "version"), [("v1", 1), ("v2", 2)])
def test_released_stores_are_built_again_and_can_be_listed_and_removed(release, version, caplog, capsys, tokenised):
    shutil.copytree(Path(__file__).parents[1] / f"release/{release}/cache", "cache")
    released = list(Path("cache").glob("*/manifest.json"))
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        running = data_module(tagged_records(28), cache_dir="cache")
        running.setup()
    assert "token stores of an older format" in caplog.text and len(tokenised) == 28
    main(["cache", "--cache_dir=cache"])
    assert f"(format {version})" in capsys.readouterr().out
    main(["cache", "--cache_dir=cache", "--remove"])
    assert f"Removed {len(released)} stores" in capsys.readouterr().out
    assert not any(path.exists() for path in released) and list(running.train_dataloader())


def stores(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).glob("*-[tme]e[xt]*/*")}


def prepare(gpt2, *more):
    main(["prepare", f"--data.tokenizer={gpt2}", "--data.train=corpus", "--data.metadata.keys=[title,html]", *more])


@pytest.mark.parametrize("numbers", [(1, 2, 3), (0, 1)])
def test_the_jobs_of_an_array_build_the_same_stores_each_once(numbers, shards, gpt2, tokenised, capsys):
    for number in numbers:
        prepare(gpt2, f"--part={number}/{len(numbers)}")
        assert 0 < len(tokenised) <= 40
    prepare(gpt2)
    assert len(tokenised) == 40
    assert "Tokenised 0 of 4 shards" in capsys.readouterr().out
    prepare(gpt2, "--data.cache_dir=alone")
    assert stores("alone") == stores("cache") != {}


@pytest.mark.parametrize("part", ["3", "4/3", "0/0", "-1/3"])
def test_a_part_that_is_none_is_refused(part, shards, gpt2, capsys):
    with pytest.raises(SystemExit):
        prepare(gpt2, f"--part={part}")
    assert "as in 3/16" in capsys.readouterr().err


def test_the_cache_command_lists_stores_and_removes_those_not_in_use(shards, capsys):
    running = data_module("corpus/0.jsonl")
    running.setup()
    data_module("corpus/1.jsonl").setup()
    gc.collect()
    Path("cache/notes").mkdir()
    main(["cache"])
    listed = capsys.readouterr().out.splitlines()
    assert ["in use" in line for line in listed if "corpus/" in line] == [True, False]
    assert all("kB" in line for line in listed if "corpus/" in line)
    main(["cache", "--remove", "--older_than=1"])
    assert "corpus/1.jsonl" in capsys.readouterr().out
    main(["cache", "--remove"])
    left = capsys.readouterr().out
    assert "corpus/0.jsonl" in left and "corpus/1.jsonl" not in left
    assert list(running.train_dataloader()) and Path("cache/notes").exists()


def test_a_cache_in_a_bucket_is_refused():
    with pytest.raises(MetalmError, match=r"data\.cache_dir is 's3://bucket/cache'.*local or mounted"):
        data_module(RECORDS, cache_dir="s3://bucket/cache")
    assert not Path("s3:").exists()


@pytest.mark.parametrize("has_etag", [True, False])
def test_a_remote_shard_is_downloaded_once_and_a_warm_start_asks_once(has_etag):
    requests = Counter()
    body = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests[self.command] += 1
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            if has_etag:
                self.send_header("ETag", '"1"')
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.jsonl"
        data_module(url, validation_fraction=0.2, cache_dir="cache").setup()
        cold = requests.copy()
        data_module(url, validation_fraction=0.2, cache_dir="cache").setup()
        server.shutdown()
    assert cold["GET"] == 1
    warm = requests - cold
    assert warm == {"HEAD": 1} if has_etag else warm["GET"] == 1


def test_a_spec_alone_is_prepared_as_its_data_module_would():
    settings = {"train": RECORDS, "tokenizer": tiny.tokenizer(), "seq_len": 64, "validation_fraction": 0.2}
    spec = CausalSpec(**settings)
    trained, held_out = (split.prepare(spec, role).documents().record.tolist() for role in ("train", "validation"))
    assert held_out and sorted(trained + held_out) == list(range(len(RECORDS)))
    assert split.prepare(spec, "test") is None
    assert split.prepare(spec, "train").digests() == MetadataDataModule(**settings).pipeline.split("train").digests()


def test_a_preparation_worker_loads_every_tasks_cutting_without_torch():
    modules = ["store.jobs", "store.characters", "tasks.chat.cutting", "tasks.spans.cutting", "tasks.pairs.corpus"]
    imports = ", ".join(f"datamodules.{name}" for name in modules)
    code = f"import sys, {imports}; sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
