import datetime

import openpyxl
import pytest

from datamodules.errors import MetalmError
from datamodules.read.options import ReadOptions
from datamodules.read.reader import read_records
from tests.datamodules.read.reading import rows

MARCH = [["text", "label"], ["the ferry", 1]]
APRIL = [["April's log"], ["Label", "Text"], [0, "gulls"]]


def read(sheets, hidden=None, **options):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, table in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == hidden else "visible"
        for row in table:
            sheet.append(row)
    book.save("a.xlsx")
    return list(read_records("a.xlsx", ReadOptions(**options), expected=["text", "label"]))


def test_a_workbook_gives_what_its_csv_gives():
    table = [["Letters"], [], ["Text", "when", "n"], ['a, "b"\nc', datetime.date(2021, 4, 3), 7], ["Café"]]
    expected = rows("a.csv", 'Letters,,\n,,\nText,when,n\n"a, ""b""\nc",2021-04-03,7\nCafé,,\n')
    assert [record.fields for record in read({"Letters": table, "Empty": []})] == expected
    assert len(expected) == 2


def test_every_sheet_with_the_table_is_read_and_a_cover_is_not():
    found = read({"Cover": [["The harbour's log"], ["Kept daily"]], "March": MARCH, "Empty": [], "April": APRIL})
    assert found == [
        ("a.xlsx, sheet 'March', line 2", {"text": "the ferry", "label": "1"}),
        ("a.xlsx, sheet 'April', line 3", {"text": "gulls", "label": "0"}),
    ]


@pytest.mark.parametrize(
    ("title", "table", "doubt"),
    [
        ("More", [["salt", 1]], "has no column 'text'"),
        ("More", [["review", "label"], ["salt", 1]], "has no column 'text'"),
        ("More", [["review"], *[["salt"]] * 50], "has no column 'text'"),
        ("Old", APRIL, "is hidden"),
        ("Holdout", APRIL, "may be another split"),
        ("Test set", APRIL, "may be another split"),
    ],
)
def test_a_sheet_that_may_or_may_not_be_data_needs_the_setting(title, table, doubt):
    sheets = {"March": MARCH, title: table}
    with pytest.raises(MetalmError, match=f"'{title}' {doubt}.*data.read.sheet"):
        read(sheets, hidden="Old")
    assert [record.fields["text"] for record in read(sheets, hidden="Old", sheet="March")] == ["the ferry"]


def test_a_sheet_that_is_not_there_is_refused_with_those_that_are():
    with pytest.raises(MetalmError, match=r"no sheet 'May'.*\['March'\]"):
        read({"March": MARCH}, sheet="May")
