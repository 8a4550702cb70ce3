import csv
import io

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.errors import MetalmError
from datamodules.read import shards
from datamodules.read.files import SourceFile
from datamodules.read.options import CorpusOptions, ReadOptions
from datamodules.read.reader import read_file, read_records
from datamodules.read.records import BadRecord, Record
from tests.datamodules.read.reading import records, rows, save

ROWS = [{"text": "Tide, rain; gulls", "source_url": "007"}, {"text": "NA", "source_url": ""}]
TABLES = {
    "clean": 'text,source_url\n"Tide, rain; gulls",007\nNA,\n',
    "semicolons": 'text;source_url\n"Tide, rain; gulls";007\nNA;\n',
    "tabs": "text\tsource_url\nTide, rain; gulls\t007\nNA\t\n",
    "pipes": "text|source_url\nTide, rain; gulls|007\nNA|",
    "separator line": "sep=|\ntext|source_url\nTide, rain; gulls|007\nNA|",
    "all quoted": '"text"\t"source_url"\n"Tide, rain; gulls"\t"007"\n"NA"\t""\n',
    "titles": 'Harbour notes,\nMarch,\n,\ntext,source_url\n"Tide, rain; gulls",007\nNA,\n',
    "header spelling": ' TEXT ,Source URL\n"Tide, rain; gulls",007\nNA,\n',
    "spaces after commas": 'text, source_url\n"Tide, rain; gulls", "007"\nNA, \n',
    "empty rows and columns": 'text,source_url,,\r\n"Tide, rain; gulls",007,,\r\n,,,\r\n\r\nNA,,,\r\n',
    "joined files": 'text,source_url\n"Tide, rain; gulls",007\n\ufefftext,source_url\nNA,\n',
}


@pytest.mark.parametrize("name", ["a.csv", "A.TSV"])
@pytest.mark.parametrize("table", TABLES)
def test_tables_read_alike_however_they_were_saved(name, table):
    assert rows(name, TABLES[table], expected=("text", "source_url")) == ROWS


@pytest.mark.parametrize("table", ["clean", "semicolons", "tabs", "titles", "all quoted"])
def test_the_header_is_found_without_expected_names(table):
    assert rows("a.csv", TABLES[table], expected=()) == ROWS


def test_tsv_is_literal():
    content = '\ufefftext\tlabel\n"An open quote\tnull\n"both" ends"\t007\n"whole"\tNA\n'
    assert [tuple(row.values()) for row in rows("a.tsv", content)] == [
        ('"An open quote', "null"),
        ('"both" ends"', "007"),
        ('"whole"', "NA"),
    ]


@settings(derandomize=True)
@given(
    st.lists(st.text('a,"\t\n é', max_size=6), min_size=1, max_size=5),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
)
def test_a_tsv_from_pandas_is_read_as_it_was_written(cells, quoting):
    frame = pd.DataFrame({"id": range(len(cells)), "text": cells, "label": 1})
    content = frame.to_csv(sep="\t", index=False, quoting=quoting)
    assert [row["text"] for row in rows("a.tsv", content)] == cells


@pytest.mark.parametrize("plain_rows", [0, 9000])
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (['"say ""hi"""', "so"], ['say "hi"', "so"]),
        (['"two\nlines"', "so"], ["two\nlines", "so"]),
        (['"Tide, rain"', "so", '"Oban, Mull"'], ["Tide, rain", "so", "Oban, Mull"]),
        (['"Tide, rain"', "Oban, Mull"], None),
        (['"Tide, rain"', '"Oban, Mull"', 'He said "go"'], None),
        (['"Go"', "so"], None),
        (['"Go on', "so", 'and on"'], None),
    ],
)
def test_the_rows_of_a_tsv_show_whether_its_quotes_are_text(written, meant, plain_rows):
    content = "text\tlabel\n" + "".join(f"{cell}\tyes\n" for cell in ["plain"] * plain_rows + written)
    assert [row["text"] for row in rows("a.tsv", content)[plain_rows:]] == (meant or written)


@pytest.mark.parametrize(
    ("content", "quoted", "literal"),
    [
        ('text\tlabel\n"Tide, rain"\tyes\n', ["Tide, rain"], ['"Tide, rain"']),
        ('text\n"Go on\nand on"\n', ["Go on\nand on"], ['"Go on', 'and on"']),
    ],
)
def test_quotes_that_can_be_read_both_ways_need_the_setting(content, quoted, literal):
    with pytest.raises(MetalmError, match=r"a\.tsv, line 2: .*data\.read\.quoting"):
        records("a.tsv", content)
    assert [row["text"] for row in rows("a.tsv", content, quoting=True)] == quoted
    assert [row["text"] for row in rows("a.tsv", content, quoting=False)] == literal


def test_a_quoted_cell_among_literal_ones_is_a_bad_record():
    literal, quoted = records("a.tsv", 'text\tlabel\nsay "hi"\t1\n"say ""hi"""\t1\n')
    assert literal.fields["text"] == 'say "hi"' and "data.read.quoting" in quoted.cause


def test_a_large_tsv_is_divided_between_its_rows_and_loses_none(monkeypatch):
    monkeypatch.setattr(shards, "PART_BYTES", 200)
    written = [text for number in range(60) for text in (f"ferry {number}\nleft\nat dawn", f"Total {number}")]
    file = SourceFile("a.tsv", save("a.tsv", pd.DataFrame({"text": written, "n": 1}).to_csv(sep="\t", index=False)))
    parts = [division.part for division in shards.line_parts(file, ReadOptions(), ["text"])]
    found = [record.fields["text"] for part in parts for record in read_file(file, ReadOptions(), ["text"], part)]
    assert len(parts) > 5 and found == written


def pairs(*contents, **options):
    """As text to text reads them."""
    files = [save(f"{number}.tsv", content) for number, content in enumerate(contents)]
    options = CorpusOptions(default_columns=("text", "label"), **options)
    found = read_records(files, options, expected=["text", "label"])
    return [(record.fields["text"], record.fields["label"]) for record in found]


@pytest.mark.parametrize("first", ["question\tanswer", "src_text\tAnswer (German):", "text\tshort answer", "0\t1"])
def test_a_first_row_that_may_be_a_header_is_refused_in_any_file(first):
    example = "When does it leave?\tAt dawn.\n"
    with pytest.raises(MetalmError, match=r"1\.tsv: .*header or an example.*data\.read\.columns"):
        pairs(example, f"{first}\n{example}")
    assert pairs(f"{first}\n{example}", columns=("text", "label"))[0] == tuple(first.split("\t"))


@pytest.mark.parametrize("first", ["Where to?\tOban", "a ferry left at dawn\ttext", "good film\t1", "salt\tyes"])
def test_a_first_row_of_prose_or_with_a_value_that_recurs_is_an_example(first):
    content = f"{first}\ngulls\tyes\n"
    assert pairs(content, "Pairs\nLabel\tText\nno\tsea\n") == [
        tuple(first.split("\t")),
        ("gulls", "yes"),
        ("sea", "no"),
    ]


@pytest.mark.parametrize(
    "first", ["English sentence\tFrench sentence", "Customer message\tAgent reply", "line 1\tline 2"]
)
def test_names_of_several_words_may_be_a_header(first):
    with pytest.raises(MetalmError, match="header or an example"):
        pairs(f"{first}\nthe ferry\tle bac\n")


@pytest.mark.parametrize("content", ["the ferry\nsalt\ntext\ngulls\n", "salt,1\ntext,label\ngulls,0\n"])
def test_rows_above_a_header_that_may_be_records_are_not_dropped(content):
    with pytest.raises(MetalmError, match="the rows above it may be records"):
        records("a.csv", content, expected=["text", "label"])


def test_a_title_as_wide_as_the_table_is_set_apart_by_an_empty_row():
    found = rows("a.csv", "Saved on,Monday\n,\ntext,label\ngulls,0\n", expected=["text", "label"])
    assert found == [{"text": "gulls", "label": "0"}]


def test_a_headerless_table_takes_its_names_from_columns():
    assert rows("a.tsv", "a, b\tyes\n", columns=("input", "target")) == [{"input": "a, b", "target": "yes"}]
    assert rows("a.csv", "a, b;1\nc;0\n", columns=("input", "target"))[0] == {"input": "a, b", "target": "1"}
    assert rows("a.tsv", "Input\tTarget\na\tb\n", columns=("input", "target")) == [{"input": "a", "target": "b"}]
    assert isinstance(records("a.tsv", "no tab, here\n", columns=("input", "target"))[0], BadRecord)


@pytest.mark.parametrize("content", ["body\tkind\nhello\ttext\n", "a\tyes\nplain, text, here\tno\n"])
def test_a_cell_that_says_text_is_not_taken_for_the_header(content):
    with pytest.raises(MetalmError, match=r"no column is named 'text'; line 1 has '\w+', '\w+'.*data.read.columns"):
        records("a.tsv", content)


def test_a_table_of_one_column_is_not_cut_at_commas():
    assert rows("a.tsv", "text\nplain, text\nmore\n") == [{"text": "plain, text"}, {"text": "more"}]
    assert len(rows("a.tsv", "text\nplain, text\nmore\n", expected=())) == 2


def test_rows_of_the_wrong_width_are_bad_and_places_count_lines_not_rows():
    assert records("a.csv", 'text,label\n"two\r\nlines",1\na,b,c\nd\n"e"f,1\ng,0\n') == [
        Record("a.csv, line 2", {"text": "two\nlines", "label": "1"}),
        BadRecord("a.csv, line 4", "the row has 3 cells, but the header names 2", "a,b,c"),
        BadRecord("a.csv, line 5", "the row has 1 cell, but the header names 2", "d"),
        BadRecord(
            "a.csv, line 6", "a quote is out of place (if quotes are text, set data.read.quoting=false)", '"e"f,1'
        ),
        Record("a.csv, line 7", {"text": "g", "label": "0"}),
    ]


def test_an_open_quote_that_swallows_rows_cannot_be_skipped():
    with pytest.raises(MetalmError, match="line 2: a quote opens"):
        records("a.csv", 'text,label\n"open,1\nb,0\nc,1\n')


def test_two_columns_for_one_field_are_refused():
    with pytest.raises(MetalmError, match="columns 1 and 3 are each named 'text'"):
        records("a.csv", "Text,id,TEXT\na,1,b\n")


def test_unnamed_and_repeated_columns_are_kept_apart():
    assert rows("a.csv", ",text,x,x\n0,a,1,2\n") == [{"column 1": "0", "text": "a", "x": "1", "x 4": "2"}]


def test_a_spreadsheets_unicode_text_export_is_a_table():
    assert rows("a.txt", "Text\tlabel\r\ncafé\t1\r\n".encode("utf-16")) == [{"text": "café", "label": "1"}]


@given(st.lists(st.text('a,;"\t\n é\u2028\x0c\0', max_size=8), max_size=5), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_is_read_back(cells, delimiter):
    expected = [{"id": str(number), "text": cell} for number, cell in enumerate(cells)]
    writer = csv.DictWriter(content := io.StringIO(), ["id", "text"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(expected)
    assert rows("a.csv", content.getvalue()) == expected


@pytest.mark.parametrize(
    "table",
    [
        "text,label\nferry,0\ntotal,1",
        "text,label\nthe ferry,0\nTotal eclipse,1",
        "text,label\nthe ferry,a\nTotal,b",
        "text\nthe ferry\nTotal 7",
        "text,label\nthe ferry left,0\nTotal 9/10,1",
        "text,words\nthe ferry left,3\nTotal,3",
    ],
)
def test_a_last_row_that_says_total_is_kept(table):
    assert len(rows("a.csv", table)) == 2
