"""What a folder gives, and the formats of crawls, Arrow and Excel."""

import gzip
import json
import logging
from pathlib import Path

import pyarrow
import pyarrow.feather
import pytest

from datamodules.errors import MetalmError
from datamodules.read import plain_text
from datamodules.read.reader import read_records
from datamodules.read.records import BadRecord
from metalm.annotate.command import annotate
from tests.datamodules.read.reading import records, rows, save, texts


def folder(names):
    for name in names.split():
        content = name if name.endswith((".txt", ".md")) else json.dumps({"text": name})
        save(f"corpus/{name}", gzip.compress(content.encode()) if name.endswith(".gz") else content)
    return "corpus"


@pytest.mark.parametrize(
    ("names", "split", "read"),
    [
        ("00.jsonl 01.jsonl 02.jsonl val.jsonl test.jsonl", "train", "00.jsonl 01.jsonl 02.jsonl"),
        ("00.jsonl 01.jsonl 02.jsonl val.jsonl test.jsonl", "validation", "val.jsonl"),
        ("train.jsonl eval.jsonl", "train", "train.jsonl"),
        ("corpus.jsonl test.jsonl", "train", "corpus.jsonl"),
        ("a.txt b.txt c.txt test/d.txt", "train", "a.txt b.txt c.txt"),
        ("a.md b.md notes.md test-driven.md", "train", "a.md b.md notes.md test-driven.md"),
        ("test-0.jsonl test-1.jsonl", "validation", "test-0.jsonl test-1.jsonl"),
        ("a.jsonl a.jsonl.gz b.jsonl.gz md5sums.txt notes.txt", "train", "a.jsonl b.jsonl.gz"),
    ],
)
def test_a_folder_gives_its_splits_data_once_and_a_glob_gives_everything(names, split, read):
    assert texts(folder(names), split=split) == read.split()
    assert len(texts("corpus/**/*.*", split=split)) == len(names.split())


def test_the_run_says_what_it_left_out(caplog):
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        texts(folder("pages.jsonl heldout.jsonl"))
    assert "kept 1 files, and left out 1 (not named for train): 'heldout.jsonl'" in caplog.text


def test_a_compressed_file_without_a_byte_is_an_error():
    with pytest.raises(MetalmError, match=r"a\.jsonl\.gz: the file is empty"):
        records("a.jsonl.gz", b"")
    assert records("b.jsonl.gz", gzip.compress(b"")) == []


@pytest.mark.parametrize(
    ("content", "named"),
    [('<?xml version="1.0"?><a>b</a>', "XML"), ("<!DOCTYPE html><p>b", "a web page"), (r"{\rtf1\ansi b}", "RTF")],
)
def test_markup_is_refused_unless_it_is_said_to_be_text(content, named):
    with pytest.raises(MetalmError, match=f"dump: this is {named}.*data.read.format=text"):
        records("dump", content)
    assert rows("dump", content, format="text") == [{"text": content}]


def crawl_record(kind, content, url="https://example.org/ferry"):
    header = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nWARC-Date: 2021-04-03T08:00:00Z\r\n"
    return f"{header}Content-Length: {len(content)}\r\n\r\n".encode() + content + b"\r\n\r\n"


WET = [crawl_record("warcinfo", b"a: b"), crawl_record("conversion", "Café\n\nat dawn".encode())]


@pytest.mark.parametrize(
    ("name", "content"), [("a.warc.wet.gz", b"".join(map(gzip.compress, WET))), ("a.txt", b"".join(WET))]
)
def test_a_wet_file_gives_text_url_and_timestamp(name, content):
    expected = {"text": "Café\n\nat dawn", "url": "https://example.org/ferry", "timestamp": "2021-04-03T08:00:00Z"}
    assert rows(name, content) == [expected]


def test_a_wet_record_that_is_cut_short_damaged_or_too_large_is_named(monkeypatch):
    with pytest.raises(MetalmError, match="record 2: the file ends within"):
        records("a.wet", b"".join(WET)[:-8])
    assert isinstance(records("a.wet", crawl_record("conversion", b"\xff"))[0], BadRecord)
    monkeypatch.setattr(plain_text, "MAX_RECORD_CHARACTERS", 5)
    with pytest.raises(MetalmError, match="record 2: the record is over the limit"):
        records("a.wet", b"".join(WET))


def test_the_pages_of_a_warc_file_are_annotated():
    def response(status, kind):
        head = f"HTTP/1.1 {status}\r\nContent-Type: {kind}\r\n\r\n"
        return crawl_record("response", (head + "<title>Oban</title><p>Café</p>").encode("latin-1"))

    page = "text/html; charset=iso-8859-1"
    save("a.warc", response("200 OK", page) + response("404 Not Found", page) + response("200 OK", "image/png"))
    annotate("a.warc", "pages.jsonl")
    (record,) = read_records("pages.jsonl")
    assert (record.fields["text"].strip(), record.fields["url"]) == ("Café", "https://example.org/ferry")


@pytest.mark.parametrize(
    ("served_as", "page", "text"),
    [
        ("", "<meta charset=windows-1251><p>Паром</p>".encode("cp1251"), "Паром"),
        ("utf-8", "<meta charset=koi8-r><p>Паром</p>".encode("koi8-r"), "Паром"),
        ("no-such-code", "<meta charset=x-sjis><p>港①</p>".encode("cp932"), "港①"),
        ("gb2312", "<meta charset=gb2312><p>渡輪</p>".encode("gbk"), "渡輪"),
        ("iso-8859-1", "<meta charset=latin1><p>“Café”".encode("cp1252"), "“Café”"),
        ("iso-8859-1", "<meta charset=latin1><p>Café".encode("cp1252"), "Café"),
        ("iso-8859-1", "<p>Café</p>".encode(), "Café"),
        ("iso-8859-1", "<p>Café</p>".encode("utf-16"), "Café"),
        ("", "<meta charset=iso-2022-jp><p>港</p>".encode("iso2022_jp"), "港"),
        ("utf-8", "<p>渡輪".encode()[:-1], "渡"),
        ("gbk", "<meta charset=gbk><p>渡輪".encode("gbk")[:-1], "渡"),
    ],
)
def test_a_crawled_page_is_decoded_as_a_saved_one_is(served_as, page, text):
    head = f"HTTP/1.1 200 OK\r\nContent-Type: text/html; charset={served_as}\r\n\r\n".encode()
    for source in (save("a.warc", crawl_record("response", head + page)), save("a.html", page)):
        annotate(source, "pages.jsonl")
        assert texts("pages.jsonl") == [text]


def test_a_crawled_page_that_names_no_encoding_is_utf8_or_what_the_user_says():
    page = crawl_record("response", b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n\r\n<p>Caf\xe9 noir")
    (bad,) = records("a.warc", page)
    assert "byte 0xE9 is not valid UTF-8" in bad.cause
    assert rows("a.warc", page, encoding="cp1252")[0]["html"] == "<p>Café noir"


def test_arrow_files_and_saved_data_sets_give_their_rows():
    import datasets

    many = [f"letter {number}" for number in range(600)]
    pyarrow.feather.write_feather(pyarrow.table({"Text": many}), "a.feather", chunksize=400)
    assert texts("a.feather", expected=["text"]) == many
    assert list(read_records("a.feather"))[-1].place == "a.feather, row 600"
    splits = {name: datasets.Dataset.from_dict({"text": own}) for name, own in (("train", many), ("test", ["salt"]))}
    datasets.DatasetDict(splits).save_to_disk("saved", num_shards={"train": 3, "test": 1})
    assert texts("saved") == texts(Path("saved/train")) == many
    assert texts("saved", split="test") == ["salt"]


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (b"WARC-Ty", "ends within"),
        (b"WARC-Type: metadata\r\nContent-Length: 9\r\n\r\nthe", "ends within"),
        (b"WARC-Type: conversion\r\nContent-Length: 3\r\n\r\nthe ferry\r\n\r\n", "longer than"),
    ],
)
def test_a_web_archive_that_is_cut_or_edited_is_refused(rest, message):
    with pytest.raises(MetalmError, match=f"a.wet, record 1: .*{message}"):
        texts(save("a.wet", b"WARC/1.0\r\n" + rest))
