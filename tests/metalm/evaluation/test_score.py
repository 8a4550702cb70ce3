import datetime
import json
import signal
from pathlib import Path

import lightning as L
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM

import metalm
from metalm.cli.main import main
from tests import tiny
from tests.batches import data_module, span
from tests.training import trainer

RECORDS = [
    {"text": "the ferry left", "title": "salt"},
    {"text": "", "title": "dawn"},
    {"text": "café 東京"},
    {"text": "the ferry left", "title": "gulls"},
]


def by_hand(folder, prefix, text):
    opening = [0, *tiny.tokenizer().encode(prefix)]
    ids = torch.tensor(opening + tiny.tokenizer().encode(text))
    logits = AutoModelForCausalLM.from_pretrained(folder)(ids[None]).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[len(opening) - 1 :].sum().item()


@pytest.fixture(scope="module")
def module(gpt2):
    module = metalm.CausalLM(gpt2)
    module.prepare(data_module(None, ["title", "url", "html"], seq_len=48).describe())
    return module


@pytest.mark.parametrize(
    ("metadata", "titles"),
    [(None, ["salt", "dawn", None, "gulls"]), ({}, [None] * 4), ({"title": "marsh"}, ["marsh"] * 4)],
)
def test_each_record_gets_the_loss_of_its_text_in_order(gpt2, module, metadata, titles):
    frame = metalm.score(module, RECORDS, metadata)
    texts = [record["text"] for record in RECORDS]
    prefixes = [f"Title: {title} ||| " if title else "" for title in titles]
    assert list(frame.columns) == ["nll", "tokens", "bytes"]
    assert frame["nll"].tolist() == pytest.approx(list(map(by_hand, [gpt2] * 4, prefixes, texts)), rel=1e-5)
    assert frame["tokens"].tolist() == [len(tiny.tokenizer().encode(text)) for text in texts]
    assert frame["bytes"].tolist() == [14, 0, 12, 14]


@pytest.mark.parametrize(("metadata", "condition"), [(None, "real"), ({}, "absent")])
def test_long_records_with_tags_get_the_loss_of_validation(module, metadata, condition):
    records = [record | {"metadata": [span("html", 0, 2, "b")]} for record in tiny.records(6, max_words=120)]
    frame = metalm.score(module, records, metadata)
    held = data_module(None, ["title", "url", "html"], {"condition": condition}, validation=records, seq_len=48)
    (logged,) = trainer().validate(module, held, verbose=False)
    assert frame["nll"].sum() / frame["tokens"].sum() == pytest.approx(logged["val/loss"], rel=1e-5)


def test_a_data_frame_is_scored_as_its_records_are_and_keeps_its_index(gpt2, tmp_path):
    module = metalm.CausalLM(gpt2)
    module.prepare(data_module(None, ["title", "timestamp", "html"], seq_len=96).describe())
    first = RECORDS[0] | {"timestamp": datetime.datetime(2021, 4, 3, 8), "metadata": [span("html", 0, 3, "b")]}
    records = [first, *RECORDS[1:]]
    pd.DataFrame(records, index=list("wxyz")).to_parquet(tmp_path / "records.parquet")
    frame = metalm.score(module, pd.read_parquet(tmp_path / "records.parquet"))  # It has NaT, NaN and arrays.
    pd.testing.assert_frame_equal(frame, metalm.score(module, records).set_axis(list("wxyz")))


def test_no_text_gives_zeros_and_a_mistake_is_named(module):
    assert metalm.score(module, [{"text": ""}]).to_dict("records") == [{"nll": 0, "tokens": 0, "bytes": 0}]
    with pytest.raises(metalm.MetalmError, match="Did you mean 'title'"):
        metalm.score(module, RECORDS, {"titel": "x"})
    with pytest.raises(metalm.MetalmError, match="row 2: there is no field 'text'"):
        metalm.score(module, [{"text": "a"}, {"body": "b"}])


def test_the_command_writes_a_table_with_the_records_ids(gpt2, capsys):
    source = tiny.write_jsonl(Path("in.jsonl"), [{"id": 7, "text": "the ferry"}, {"id": 9, "text": "salt"}])
    main(["score", gpt2, source, "--output", "out.csv", "--metadata", json.dumps({"title": "dawn"})])
    frame = pd.read_csv("out.csv")
    assert frame["id"].tolist() == [7, 9]
    assert frame["nll"][1] == pytest.approx(by_hand(gpt2, "Title: dawn ||| ", "salt"), rel=1e-5)
    for records in (source, "i*.jsonl"):
        with pytest.raises(SystemExit):
            main(["score", gpt2, records, "--output", source])
        assert "holds the records" in capsys.readouterr().err


class Terminate(L.Callback):
    def on_test_batch_start(self, *_):
        signal.raise_signal(signal.SIGTERM)

    on_predict_batch_start = on_test_batch_start


def test_sigterm_while_scoring_ends_with_its_status_and_no_result(module):
    quiz = {"quiz": [{"query": "the", "answer": "ferry"}]}
    for scoring, source in ((metalm.score, tiny.records(20)), (metalm.evaluate, quiz)):
        with pytest.raises(SystemExit) as stop:
            scoring(module, source, batch_tokens=48, trainer=trainer(callbacks=[Terminate()]))
        assert stop.value.code == 128 + signal.SIGTERM


def test_sigterm_in_a_fit_that_saves_no_checkpoints_does_too(gpt2):
    class Early(L.Callback):
        def on_train_start(self, *_):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit) as stop:
        trainer(max_steps=3, callbacks=[Early()]).fit(metalm.CausalLM(gpt2), data_module(tiny.records()))
    assert stop.value.code == 128 + signal.SIGTERM
