"""Encodings, compression and plain text."""

import bz2
import gzip
import lzma
import random

import pytest
import zstandard

from datamodules.errors import MetalmError
from datamodules.read.options import ReadOptions
from datamodules.read.records import BadRecord
from tests.datamodules.read.reading import records, rows

TEXT = "It’s a café in Zürich"
FILES = {
    "a.jsonl": f'{{"text": "{TEXT}"}}\n',
    "a.json": f'[{{"text": "{TEXT}"}}]',
    "a.csv": f"text\n{TEXT}",
    "a.txt": TEXT,
}
COMPRESSORS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("setting", [None, "cp1252"])
def test_a_byte_order_mark_names_the_encoding(name, encoding, setting):
    assert rows(name, f"\ufeff{FILES[name]}".encode(encoding), encoding=setting) == [{"text": TEXT}]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("text", "encoding"),
    [(TEXT, "cp1252"), (TEXT, "mac_roman"), ("Привет мир", "cp1251"), ("Łódź", "cp1250"), ("東京の港", "shift_jis")],
)
def test_a_code_page_is_a_bad_record_until_it_is_named(name, text, encoding):
    content = FILES[name].replace(TEXT, text).encode(encoding)
    (bad,) = records(name, content)
    assert isinstance(bad, BadRecord) and "data.read.encoding: cp1252" in bad.cause
    assert rows(name, content, encoding=encoding) == [{"text": text}]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "iso2022_jp"])
def test_an_encoding_that_passes_for_utf8_is_refused_until_it_is_named(name, encoding):
    content = FILES[name].replace(TEXT, "Ferry to 東京").encode(encoding)
    with pytest.raises(MetalmError, match=r"set data\.read\.encoding"):
        records(name, content)
    assert rows(name, content, encoding=encoding) == [{"text": "Ferry to 東京"}]


@pytest.mark.parametrize("field", ["text", "catégorie"])
def test_a_header_in_a_code_page_stops_the_run(field):
    with pytest.raises(MetalmError, match=r"line 1.*data\.read\.encoding"):
        records("a.csv", "text,catégorie\na,b\n".encode("cp1252"), expected=[field])


@pytest.mark.parametrize("start", ['<meta charset="windows-1251">', "\x1b[31mred\x1b[0m \x1b$", "a\0b"])
def test_what_ascii_holds_does_not_change_the_encoding_of_the_rest(start):
    text = f"{start} {'a' * 70_000} {TEXT}"
    assert rows("a.txt", text, format="text") == [{"text": text}]


@pytest.mark.parametrize(
    "layout",
    ['{"text": "é"}\n{"text": "?"}\n{"text": "ü"}', '[{"text": "é"},\n{"text": "?"}, {"text": "ü"}]', "é\n?\nü"],
)
def test_a_stray_byte_in_utf8_spoils_one_record(layout):
    first, bad, last = records("a.txt", layout.encode().replace(b"?", b"\xe9"), documents="line")
    assert isinstance(bad, BadRecord) and bad.place.startswith("a.txt, line 2")
    assert bad.cause.startswith("byte 0xE9 is not valid UTF-8")
    assert (first.fields, last.fields) == ({"text": "é"}, {"text": "ü"})


def test_a_stray_byte_in_a_file_that_is_one_document_names_its_line():
    (bad,) = records("a.txt", b"one\ntwo\nthr\xe9e\nfour")
    assert isinstance(bad, BadRecord) and bad.place == "a.txt, line 3"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_an_encoded_lone_surrogate_becomes_one_character(encoding):
    assert rows("a.txt", "a\ud800b".encode(encoding, "surrogatepass"), encoding=encoding) == [{"text": "a\ufffdb"}]


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_compressed_files_are_read_to_their_last_frame_whatever_their_name(extension):
    content = b"".join(COMPRESSORS[extension](b'{"text": "%d"}\n' % number) for number in range(3))
    for name in (f"a.JSONL.{extension.upper()}", "a.jsonl"):
        assert [row["text"] for row in rows(name, content)] == ["0", "1", "2"]


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_a_truncated_download_is_an_error(extension):
    content = COMPRESSORS[extension](random.Random(0).randbytes(80_000).hex("\n", 40).encode())
    with pytest.raises(MetalmError, match=rf"a.txt.{extension}: cannot be read"):
        records(f"a.txt.{extension}", content[:-20], documents="line")


@pytest.mark.parametrize(
    ("content", "what"),
    [
        (b"PK\x03\x04...", "ZIP"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS"),
        (bytes(range(30)), "like text"),
        pytest.param(b"".join((n * n % 5000).to_bytes(2, "little") for n in range(900)), "like text", id="16-bit ids"),
        pytest.param(b"".join(n.to_bytes(4, "little") for n in range(9000, 9900)), "like text", id="token ids"),
    ],
)
def test_what_is_not_text_is_not_trained_on(content, what):
    with pytest.raises(MetalmError, match=what):
        records("corpus", content)


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("file", [("a.txt", "one\u2028\x0c\r1\n two\n\nthree")]),
        ("paragraph", [("a.txt, line 1", "one\u2028\x0c\r1\n two"), ("a.txt, line 4", "three")]),
        ("line", [(f"a.txt, line {n}", text) for n, text in enumerate(["one\u2028\x0c\r1", " two", "", "three"], 1)]),
    ],
)
@pytest.mark.parametrize(("newline", "ending"), [("\n", ""), ("\r\n", "\n\n")])
def test_plain_text_splits_only_at_newlines(unit, expected, newline, ending):
    content = f"one\u2028\x0c\r1\n two\n\nthree{ending}".replace("\n", newline)
    assert [(each.place, each.fields["text"]) for each in records("a.txt", content, documents=unit)] == expected


@pytest.mark.parametrize(
    "option",
    [{"format": "xls"}, {"encoding": "base64"}, {"delimiter": "::"}, {"columns": "ab"}, {"documents": "lines"}],
)
def test_a_wrong_option_is_refused_by_name(option):
    with pytest.raises(MetalmError, match=f"data.read.{next(iter(option))}"):
        ReadOptions(**option)
