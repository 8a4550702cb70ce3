import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules.errors import MetalmError
from datamodules.sources import BadRecord, Record
from tests.datamodules.sources.reading import records, rows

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


def test_a_spreadsheets_tsv_gets_a_warning_and_an_option(caplog):
    content = 'text\tlabel\n"say ""hi"""\t1\n'
    assert rows("a.tsv", content)[0]["text"] == '"say ""hi"""'
    assert "line 2" in caplog.text and "data.read.quoting" in caplog.text
    assert rows("a.tsv", content, quoting=True)[0]["text"] == 'say "hi"'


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


@pytest.mark.parametrize("last", ["Total,7,", '"Grand total:","1,204.50",', ",Summe,7\n,,"])
def test_a_last_row_of_totals_is_no_document(last, caplog):
    found = rows("a.csv", f"text,words,id\nTotal,1,2\nthe ferry left,3,a\nTotal,4,5\nat dawn,2,b\n{last}\n")
    assert [row["text"] for row in found] == ["Total", "the ferry left", "Total", "at dawn"]
    assert "row of totals" in caplog.text


@pytest.mark.parametrize(
    "table",
    [
        "text,label\nferry,0\ntotal,1",
        "text,label\nthe ferry,0\nTotal eclipse,1",
        "text,label\nthe ferry,a\nTotal,b",
        "text\nthe ferry\nTotal 7",
    ],
)
def test_a_last_row_that_only_says_total_is_kept(table):
    assert len(rows("a.csv", table)) == 2
