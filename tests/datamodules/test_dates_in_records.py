"""Dates that are missing, unreadable or ambiguous, as metadata and under a filter."""

import pandas as pd
import pytest

from metalm import MetadataDataModule, MetalmError
from tests import tiny


def written(dates, field="timestamp", **settings):
    """Each document is its place among `dates`."""
    records = [{"text": str(number), field: date} for number, date in enumerate(dates)]
    usual = {"tokenizer": tiny.tokenizer(), "validation_fraction": 0, "rows": "longest", "batch_size": 1}
    rows = (batch.input_ids[0] for batch in MetadataDataModule(records, **usual | settings).train_dataloader())
    return sorted(tiny.tokenizer().decode(row, skip_special_tokens=True) for row in rows)


USES = [
    {"metadata": {"keys": ["timestamp"]}},
    {"where": {"timestamp": {"min": 2020}}},
    {"where": {"timestamp": ["2021", "2022"]}},
]


@pytest.mark.parametrize("use", USES)
def test_an_unreadable_date_is_a_bad_record(use):
    with pytest.raises(MetalmError, match=r"row 2: '4/13/21' is not a readable date: its year has no century"):
        written(["2021", "4/13/21"], **use)
    (kept,) = written(["2021", "4/13/21"], on_bad_record="skip", **use)
    assert kept.endswith("0")


def test_a_value_that_says_there_is_no_date_is_no_bad_record():
    dates = ["2021", None, " ", "NA", "NULL", "\\N", pd.NaT, "0000-00-00", "0001-01-01T00:00:00Z"]
    assert written(dates, **USES[0]) == [*"12345678", "Year: 2021 ||| 0"]
    assert written(dates, **USES[1]) == written(dates, **USES[2]) == ["0"]


def test_a_range_of_numbers_refuses_a_value_that_is_none():
    assert written(["3", "N/A", "1"], "score", where={"score": {"min": 2}}) == ["0"]
    with pytest.raises(MetalmError, match="row 2: score is '2,5', which cannot be compared with 2"):
        written(["3", "2,5"], "score", where={"score": {"min": 2}})


@pytest.mark.parametrize(
    ("wanted", "day_first", "month_first"),
    [(["03/04/2021", "2020"], "02", "12"), ({"min": "03/04/2021"}, "0", "01")],
)
def test_a_filters_dates_are_read_in_the_order_of_the_datas(wanted, day_first, month_first):
    dates = ["2021-04-03", "2021-03-04", "2020-01-01"]
    where = {"timestamp": wanted}
    assert written(dates, where=where, metadata={"date_order": "day_first"}) == list(day_first)
    assert written(dates, where=where, metadata={"date_order": "month_first"}) == list(month_first)
    assert written([*dates, "25/12/1999"], where=where) == list(day_first)
    with pytest.raises(MetalmError, match=r"(?s)'03/04/2021' is ambiguous.*date_order"):
        written(dates, where=where)
