import pandas as pd
import pytest

import metalm
from metalm.cli.main import main
from tests import tiny
from tests.metalm.evaluation.references import encode, nats, token_losses

RECORDS = [
    {"text": "the ferry left Oban", "source": "log", "title": "dawn", "timestamp": "2019-03-01"},
    {"text": "gulls circled over salt marsh", "source": "letter", "title": "gulls", "timestamp": "2019-11-20"},
    {"text": "keeper wrote ledger", "source": "log", "timestamp": "2021-01-05"},
    {"text": "at dawn"},
    {"text": "", "source": "log"},
]


def described(folder, **metadata):
    module = metalm.CausalLM(folder)
    module.prepare(metalm.MetadataDataModule(tokenizer=folder, seq_len=64, metadata=metadata).describe())
    return module


def test_losses_ranks_and_the_matrix_follow_from_each_text_under_each_value(gpt2):
    report = metalm.attribute(gpt2, RECORDS, "source")
    expected = pd.DataFrame()
    for value in ("letter", "log"):
        expected[value] = [nats(gpt2, "", record["text"], f"source: {value} |||") for record in RECORDS[:4]]
    assert report.losses.to_numpy()[:4] == pytest.approx(expected.to_numpy(), rel=1e-6)
    likeliest = expected.idxmin(axis=1).tolist()
    assert report.items["likeliest"][:4].tolist() == likeliest
    assert report.data["accuracy"] == sum(map(str.__eq__, likeliest, ["log", "letter", "log"])) / 3
    assert report.data["commonest_share"] == 2 / 3
    excess = (expected["letter"] - expected["log"])[[0, 2]].sum() / sum(len(encode(RECORDS[i]["text"])) for i in (0, 2))
    row = report.data["by_true_value"]["log"]["loss_minus_true"]
    assert row == pytest.approx({"letter": excess, "log": 0}, abs=1e-5)
    assert "2 texts count for no accuracy" in repr(report)


def test_a_trained_model_finds_the_source():
    words = {"log": tiny.WORDS[:6], "letter": tiny.WORDS[6:12]}
    records = [{"text": " ".join(own[n:] + own[:n]), "source": name} for name, own in words.items() for n in range(6)]
    config = {"model_type": "gpt2", **tiny.CONFIGS["gpt2"]}
    module = metalm.CausalLM(config=config, learning_rate=1e-2)
    data = metalm.MetadataDataModule(
        records * 2, tokenizer=tiny.tokenizer(), seq_len=64, metadata={"keys": ["source"]}, validation_fraction=0
    )
    metalm.Trainer(max_steps=40, logger=False, enable_checkpointing=False).fit(module, data)
    assert metalm.attribute(module, records, "source").data["accuracy"] == 1


def test_dates_of_one_year_are_one_candidate(gpt2):
    module = described(gpt2, keys=["timestamp"], transforms={"timestamp": "year"})
    assert metalm.attribute(module, RECORDS, "timestamp").items["true"][:3].tolist() == ["2019", "2019", "2021"]
    report = metalm.attribute(module, RECORDS, "timestamp", [2021, "2019", 1990])
    assert report.data["candidates"] == ["2021", "2019", "1990"]
    assert report.losses["1990"].iloc[0] == pytest.approx(
        nats(gpt2, "", RECORDS[0]["text"], "Year: 1990 |||"), rel=1e-6
    )
    with pytest.raises(metalm.MetalmError, match="'soon' cannot be written"):
        metalm.attribute(module, RECORDS, "timestamp", [2021, "soon"])


def test_other_keys_are_shown_only_on_request(gpt2):
    module = described(gpt2, keys=["source", "title"])
    for keep, prefix in [(False, "source: letter |||"), (True, "source: letter | Title: dawn |||")]:
        found = metalm.attribute(module, RECORDS, "source", keep_other_keys=keep).losses["letter"].iloc[0]
        assert found == pytest.approx(nats(gpt2, "", RECORDS[0]["text"], prefix), rel=1e-6)


def test_a_long_text_is_cut_alike_for_every_candidate(gpt2):
    text = " ".join(tiny.WORDS[:15] * 3)
    openings = {value: [0, *encode(f"url: {value} |||"), *encode(" ")] for value in ("a", "a/b/c")}
    report = metalm.attribute(gpt2, [{"text": text}], "url", list(openings), seq_len=32, max_tokens=40)
    tokens = encode(text)[:40]
    budget = 32 - len(openings["a/b/c"])
    for value, opening in openings.items():
        chunks = [tokens[start : start + budget] for start in range(0, 40, budget)]
        expected = sum(float(token_losses(gpt2, opening + chunk)[-len(chunk) :].sum()) for chunk in chunks)
        assert report.losses[value].iloc[0] == pytest.approx(expected, rel=1e-6)
    assert report.data["accuracy"] is None


def test_the_command_writes_the_report_and_each_text(gpt2, tmp_path):
    records = tiny.write_jsonl(tmp_path / "texts.jsonl", [*RECORDS, {"text": "salt", "source": "<b>$x_$"}])
    main(["attribute", gpt2, records, "source", "--output", "out"])
    assert "<b>" not in (tmp_path / "out/report.html").read_text()
    first = pd.read_parquet(tmp_path / "out/report_tables/losses.parquet").iloc[0]
    assert first["log"] == pytest.approx(nats(gpt2, "", RECORDS[0]["text"], "source: log |||"), rel=1e-6)
