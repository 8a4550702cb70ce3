import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.errors import MetalmError
from datamodules.read import json_files
from datamodules.read.records import BadRecord, Record
from tests.datamodules.read.reading import records, rows

ROWS = [{"text": "Le café\u2028à 東京\x0c🌊", "when": "2021-03-04", "n": 1}, {"text": "]},{", "when": 7, "n": None}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
LAYOUTS = {
    "lines": "\n".join(LINES) + "\n",
    "no final newline": "\n".join(LINES),
    "CRLF and blank lines": "\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n",
    "CR": "\r".join(LINES) + "\r",
    "joined files with marks": "".join(f"\ufeff{line}\n" for line in LINES),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped": json.dumps({"version": 1, "data": ROWS}),
    "wrapped and indented": json.dumps({"version": 1, "data": ROWS}, indent=1),
}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("name", ["a.jsonl", "A.JSON", "shard-00", "a.txt"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_is_told_from_content_whatever_the_name(name, layout):
    assert rows(name, LAYOUTS[layout]) == ROWS


def test_a_broken_line_is_reported_with_its_number_and_reading_goes_on():
    first, broken, number, last = records("news.jsonl", '{"text": "a"}\n\n{"text": "b\n7\n{"text": "c"}\n')
    assert first == Record("news.jsonl, line 1", {"text": "a"})
    assert broken == BadRecord(
        "news.jsonl, line 3", "the JSON is broken (unterminated string starting at column 10)", '{"text": "b'
    )
    assert number == BadRecord("news.jsonl, line 4", "the record is a number, not an object", "7")
    assert last == Record("news.jsonl, line 5", {"text": "c"})


@pytest.mark.parametrize("first", ['{"text": "a",', "[1, 2]", "{"])
def test_a_bad_first_line_does_not_change_the_layout(first):
    assert [type(each) for each in records("a.jsonl", first + '\n{"text": "b"}\n')] == [BadRecord, Record]


@pytest.mark.parametrize("wrap", ["{}", "[{}]"])
def test_lone_surrogates_keep_offsets_nul_stays_and_nan_is_missing(wrap):
    line = r'{"text": "a\ud83db\u0000\ud83c\udf0a", "meta": {"title": ["\udc00"], "score": NaN}}'
    assert rows("a.json", wrap.format(line)) == [{"text": "a\ufffdb\0🌊", "meta": {"title": ["\ufffd"], "score": None}}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"text": "a"},\n{"text": "b"}', "line 3: the file ends before its array is closed"),
        ('[\n{"text": "a"}\n{"text": "b"}]', "line 3: .*no comma after record 1"),
        ('[\n{"text": "a"},\n{"text":\n b}]', "line 4: .*expecting value"),
    ],
)
def test_a_broken_array_is_an_error_with_its_line(content, message):
    with pytest.raises(MetalmError, match=f"a.json, {message}"):
        records("a.json", content)


def test_a_document_with_a_list_of_comments_is_not_unwrapped():
    document = {"text": "a", "comments": [{"text": "b"}]}
    assert rows("a.json", json.dumps(document)) == [document]


@given(st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), max_size=4), st.sampled_from([None, 1]))
def test_an_array_reads_the_same_wherever_blocks_end(values, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_BLOCK", 3)
        assert rows("a.json", json.dumps(values, indent=indent), expected=()) == values


@settings(max_examples=200)
@given(
    st.sampled_from(["a.jsonl", "a.csv", "a.tsv", "a.txt", "a"]),
    st.lists(st.sampled_from([*'{}[],:;"\\1é \t\r\n\0', '"text"', "text", "NaN", "\\ud800", "sep="])),
    st.binary(max_size=3),
    st.sampled_from([(), ("text",)]),
)
def test_any_bytes_give_records_or_a_message_about_the_file(name, pieces, noise, expected):
    try:
        found = records(name, "".join(pieces).encode() + noise, expected)
    except MetalmError as error:
        assert str(error).startswith(name)
        assert error.__cause__ is None or isinstance(error.__cause__, UnicodeError | EOFError | gzip.BadGzipFile)
    else:
        json.dumps(found, ensure_ascii=False).encode()
