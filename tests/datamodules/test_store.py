import json
import os
import pickle
import tracemalloc

import pytest

from datamodules.batches import Kind
from datamodules.batching import packing
from datamodules.store import cutting, text
from metalm import MetalmError
from tests import tiny
from tests.batches import data_module, epoch_chunks, span


def test_a_rewritten_file_is_read_again_by_the_same_module(tmp_path):
    data = data_module(tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": "salt"}]))
    data.setup()
    tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": "dawn"}])
    os.utime(tmp_path / "a.jsonl", ns=(1, 1))
    data.setup()
    assert epoch_chunks(data)[0].text(Kind.TEXT) == "dawn"


def test_a_loader_pickles_as_paths_and_not_as_tokens():
    loader = data_module([{"text": " ferry" * 200_000}], seq_len=4096).train_dataloader()
    assert len(pickle.dumps(loader)) < 20_000


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 20_000)
    monkeypatch.setattr(cutting, "_BLOCK", 100)
    monkeypatch.setattr(packing, "_BLOCK", 100)
    peaks = []
    for count in (200, 200, 700):  # The first run pays for imports.
        path = tiny.write_jsonl(tmp_path / f"{len(peaks)}.jsonl", tiny.records(count, len(peaks), 1000))
        data = data_module(path, ["url"], seq_len=512)
        assert data.vocabulary.plain
        tracemalloc.start()
        assert sum(batch.info.text_tokens for batch in data.train_dataloader()) > 400 * count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The larger corpus has 0.7 MB more of tokens, and 1.4 MB more of text.
    assert peaks[2] - peaks[1] < 300_000


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": ', "line 2"),
        ('{"txt": "a"}', "line 2: there is no field 'text'.*Did you mean 'txt'.*data.text_field"),
        (
            json.dumps({"text": "abc", "metadata": [span("entity", 1, 7, "X")]}),
            r"line 2: the entity span 1\.\.7 ends after the text \(3 characters\)",
        ),
    ],
)
def test_a_bad_record_stops_the_run_or_is_skipped_and_kept(tmp_path, line, cause):
    good = json.dumps({"text": "abc", "metadata": [span("entity", 0, 1, "X")]})
    (path := tmp_path / "news.jsonl").write_text(f'{good}\n{line}\n{{"text": " "}}\n')
    with pytest.raises(MetalmError, match=rf"(?s)news\.jsonl, {cause}.*on_bad_record=skip"):
        data_module(path, ["entity"]).setup()
    summary = data_module(path, ["entity"], on_bad_record="skip", cache_dir=tmp_path / "cache").preview().summary
    assert (summary["documents"], summary["bad_records"], summary["empty_texts"]) == (1, 1, 1)
    (kept,) = (tmp_path / "cache").glob("*/bad_records.jsonl")
    assert json.loads(kept.read_text())["place"].endswith("line 2")


def test_a_key_that_no_record_has_lists_those_found():
    with pytest.raises(MetalmError, match=r"'titel' is in no record.*source, text, title, url.*Did you mean 'title'"):
        data_module(tiny.records(), ["titel"]).setup()


def test_data_with_nothing_to_train_on_is_refused():
    with pytest.raises(MetalmError, match="of 2 records, 2 are empty"):
        data_module([{"text": ""}, {"text": None}]).setup()


def test_max_documents_reads_no_further(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": "b"}\nbroken\n')
    assert data_module(path, max_documents=2).preview().summary["documents"] == 2


def months(dates, **settings):
    data = data_module([{"text": "a", "timestamp": date} for date in dates], ["timestamp"], settings, seq_len=128)
    return [chunk.text(Kind.PREFIX).removesuffix(" ||| ").rpartition(" ")[2] for chunk in epoch_chunks(data)], data


def test_an_ambiguous_date_is_settled_by_its_column_or_a_setting():
    assert months(["03/04/2021", "25/01/2021"])[0] == ["April", "January"]
    assert months(["03/04/2021", "01/25/2021"])[0] == ["March", "January"]
    assert months(["03/04/2021"], date_order="day_first")[0] == ["April"]
    with pytest.raises(MetalmError, match=r"(?s)'03/04/2021' is ambiguous.*date_order"):
        months(["03/04/2021"])


def test_a_lone_surrogate_and_nul_leave_spans_in_place(tmp_path):
    record = {"text": "\ud83d\x00🌊 東京", "metadata": [span("html", 4, 6, "b")]}
    (chunk,) = epoch_chunks(data_module(tiny.write_jsonl(tmp_path / "a.jsonl", [record]), ["html"]))
    assert chunk.text(Kind.TEXT, Kind.TAG) == "\ufffd\x00🌊 <b>東京</b>"


def test_validation_may_lack_a_key_that_training_has():
    data = data_module(tiny.records(), ["title"], validation=[{"text": "a"}])
    data.setup("validate")
    assert data.preview("validation").summary["coverage"] == {"title": 0}
    with pytest.raises(MetalmError, match="in no record"):
        data_module(tiny.records(), ["titel"], validation=[{"text": "a"}]).setup("validate")
