import json
import math
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from datamodules.batches import Kind
from datamodules.metadata import formats
from metalm import CausalLM, MetalmError, Samples, Trainer, compare, generate
from metalm.cli.main import main
from metalm.evaluation.comparison import answer
from metalm.evaluation.losses import score_split
from metalm.reports.statistics import Interval
from tests import tiny
from tests.batches import data_module, epoch_chunks, span
from tests.metalm.experiments.corpora import records
from tests.metalm.reports.keys import undocumented
from tests.training import trainer

FORMAT = {"labels": {"topic": "at", "junk": "left"}, "prefix_end": "<sep>", "special_tokens": ["<sep>"]}


def data(**settings):
    """There are only eight texts, so the training data is scored on purpose."""
    source = records(60, 1, True)
    return data_module(source, ["junk", "topic"], FORMAT | settings, validation=source, seq_len=32, batch_size=8)


@pytest.fixture(scope="module")
def trained(gpt2, tmp_path_factory):
    folder, module, run = tmp_path_factory.mktemp("trained"), CausalLM(gpt2, learning_rate=1e-2), trainer(max_steps=150)
    torch.manual_seed(0)
    run.fit(module, data(dropout={"junk": 0.3, "topic": 0.3}))
    run.save_checkpoint(folder / "last.ckpt")
    module.export(folder / "export")
    return module, folder


@pytest.fixture(scope="module")
def result(trained):
    return compare(trained[0], data(probability=0.1), by=["source", "year"])


def test_a_key_that_determines_the_text_is_used_and_an_irrelevant_one_is_not(result):
    rows = result.data["conditions"]
    assert all(rows[name]["difference"]["low"] > 0.5 for name in ("absent", "noise", "shuffled", "without topic"))
    assert abs(rows["without junk"]["difference"]["mean"]) < 0.05
    assert {row["tokens"] for row in rows.values()} == {120}
    assert "uses what its metadata says" in result.data["conclusions"][0]


def test_shuffling_one_key_alone_shows_what_that_key_says(result):
    rows = result.data["conditions"]
    assert rows["shuffled topic"]["loss"] == pytest.approx(rows["shuffled"]["loss"], abs=0.05)
    assert abs(rows["shuffled junk"]["difference"]["mean"]) < 0.05


def test_a_certain_but_tiny_difference_is_not_called_use():
    assert "makes almost no use of" in answer(Interval(0.0008, 0.0006, 0.0010), None)
    assert "at most 0.0020" in answer(Interval(0.0008, -0.0004, 0.0020), None)


def test_few_documents_get_no_interval_and_the_report_says_why(gpt2):
    texts = [record | {"id": f"doc-{number}"} for number, record in enumerate(tiny.records(3))]
    report = compare(gpt2, data_module(None, ["title"], validation=texts))
    assert "needs 20 documents, and this has 3" in report.data["answer"]
    assert report.data["conditions"]["absent"]["difference"]["low"] is None
    real = report.tables["documents"].query("condition == 'real'")
    assert real["id"].tolist() == ["doc-0", "doc-1", "doc-2"]
    assert real["bytes"].tolist() == [len(record["text"].encode()) for record in texts]


def test_records_that_share_an_id_are_one_document_and_scores_come_in_buckets(gpt2):
    texts = [
        record | {"page": number // 10, "score": number / 30} for number, record in enumerate(tiny.records(30, 0, 5))
    ]
    report = compare(gpt2, data_module(None, ["title"], validation=texts), id_field="page", by=["score", "score:0.5"])
    assert "needs 20 documents, and this has 3" in report.data["answer"]
    assert len(report.data["by_field"]["score"]) == 5
    halves = report.data["by_field"]["score:0.5"]
    assert {name: half["documents"] for name, half in halves.items()} == {"<0.5": 2, "0.5+": 2}
    assert len(report.tables["documents"].query("condition == 'real'")) == 30


def test_the_answer_is_given_once_and_the_keys_are_documented(result):
    assert repr(result).count("The model uses") == result._repr_html_().count("The model uses") == 1
    names = {*result.data["conditions"], *result.data["by_position"], *result.data["passages"]}
    names |= {name for field, groups in result.data["by_field"].items() for name in (field, *groups)}
    assert undocumented(result.data | {"metadata": {}}, names) == set()


def test_scoring_keeps_a_row_only_for_each_document_that_it_scores(gpt2):
    held = data_module(tiny.records(400, max_words=20), ["title"], validation_fraction=0.05, tokenizer=gpt2)
    scores = score_split(trainer(), CausalLM(gpt2), held, "validation")
    assert len(scores.documents) == len(scores.losses) < 40


def test_the_figures_are_those_of_validation_and_the_groups_add_up(trained, result):
    for condition in ("real", "shuffled"):
        (logged,) = trainer().validate(trained[0], data(condition=condition), verbose=False)
        for figure in ("perplexity", "bits_per_byte"):
            assert result.data["conditions"][condition][figure] == pytest.approx(logged[f"val/{figure}"], rel=1e-5)
    years = result.data["by_field"]["year"]
    assert {year: group["documents"] for year, group in years.items()} == {"2019": 20, "2020": 20, "2021": 20}
    assert sum(group["loss"] for group in years.values()) / 3 == pytest.approx(
        result.data["conditions"]["real"]["loss"]
    )
    mean = sum(group["differences"]["absent"]["mean"] for group in years.values()) / 3
    assert mean == pytest.approx(result.data["conditions"]["absent"]["difference"]["mean"])


def test_positions_count_text_tokens_within_each_chunk(gpt2):
    texts = [{"text": " ferry" * count, "title": title} for count, title in ((40, "salt"), (5, "dawn"))]
    bands = compare(gpt2, data_module(None, ["title"], validation=texts, seq_len=128)).data["by_position"]
    assert {name: band["tokens"] for name, band in bands.items()} == {"0-7": 13, "8-31": 24, "32-127": 8}


def test_passages_colour_the_token_that_the_metadata_predicts(result):
    (passages,) = result.data["passages"].values()
    for runs in passages:
        (first, gain), (second, later) = (run for run in runs if run[1] != "metadata")
        assert first == second
        assert gain > 1 > abs(later)


def test_metadata_stays_text_in_every_report(gpt2, result):
    result.save("out")
    page = Path("out/report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert "<script" not in page
    assert "http" not in page
    assert "[bold]log" in repr(result)
    assert "compare/perplexity/real" in EventAccumulator("out/report_events").Reload().Tags()["scalars"]
    texts = [{"text": f"<script>東京🌊{n}", "title": "<script>"} for n in range(2)]
    shown = compare(gpt2, data_module(None, ["title"], validation=texts))
    assert "<script" not in shown._repr_html_()
    (passages,) = shown.data["passages"].values()
    assert "".join(text for text, _ in passages[0]) == "Title: <script> ||| <script>東京🌊0"


def test_markers_can_be_taken_out_of_the_softmax(gpt2):
    module, texts = CausalLM(gpt2), tiny.records(2, max_words=5)
    marked = data_module(texts, ["title"], {"special_tokens": [f"<{n}>" for n in range(200)]}, validation=texts)
    loss = compare(module, marked, exclude_markers=True).data["conditions"]["real"]["loss"]
    plain, total = AutoModelForCausalLM.from_pretrained(gpt2), []
    for chunk in epoch_chunks(marked):
        ids = torch.tensor(chunk.tokens)
        each = torch.nn.functional.cross_entropy(plain(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        total += each[torch.tensor(chunk.kinds[1:]) == Kind.TEXT].tolist()
    assert loss == pytest.approx(sum(total) / len(total), rel=1e-5)
    assert compare(module, marked).data["conditions"]["real"]["loss"] > loss + math.log(1.2)


@pytest.mark.parametrize("source", ["last.ckpt", "export"])
def test_the_command_takes_the_format_from_the_model(trained, result, source, tmp_path, capsys):
    path = tiny.write_jsonl(tmp_path / "held.jsonl", records(60, 1, True))
    main(["compare", str(trained[1] / source), "--data.validation", path, "--by", "source"])
    assert "without topic" in capsys.readouterr().out
    saved = json.loads(Path("runs/compare_0/report.json").read_text())["conditions"]
    assert all(
        saved[name]["loss"] == pytest.approx(row["loss"], abs=1e-4) for name, row in result.data["conditions"].items()
    )


def test_an_unknown_field_is_named(trained):
    with pytest.raises(MetalmError, match="Did you mean 'source'"):
        compare(trained[0], data(), by=["sorce"])


@pytest.mark.parametrize("topic", ["salt", "gulls"])
def test_generation_follows_the_metadata(trained, topic, capsys):
    assert generate(trained[1] / "export", {"topic": topic}, temperature=0, max_new_tokens=5) == f" {topic}" * 2
    main(
        [
            "generate",
            str(trained[1] / "last.ckpt"),
            f"--metadata.topic={topic}",
            "--temperature=0",
            "--max_new_tokens=5",
        ]
    )
    assert capsys.readouterr().out == f" {topic}" * 2 + "\n"


def test_the_prompt_is_a_training_chunk(gpt2):
    record = {
        "text": "the ferry",
        "page": {"at": "http://a.org/x"},
        "timestamp": "2020-02-03",
        "metadata": [span("html", 9, 9, "b")],
    }
    settings = {"announce": True, "transforms": {"url": "domain"}, "paths": {"url": "page.at"}}
    training, module, seen = (
        data_module([record], ["html", "url", "timestamp"], settings, seq_len=100),
        CausalLM(gpt2),
        [],
    )
    module.prepare(training.describe())
    module.model.transformer.wte.register_forward_pre_hook(lambda _, ids: seen.append(ids[0][0].tolist()))
    generate(
        module, {"timestamp": "3 Feb 2020", "url": "http://a.org/y"}, "the ferry", announce=["html"], max_new_tokens=1
    )
    assert seen == [epoch_chunks(training)[0].of(Kind.BOS, Kind.PREFIX, Kind.TEXT)]
    with pytest.raises(MetalmError, match="Did you mean 'url'"):
        generate(module, {"urll": "x"})


def test_guidance_extrapolates_from_the_text_without_metadata(tmp_path):
    folder = tiny.save_causal_lm(tmp_path, initializer_range=0.5)
    plain, encode = AutoModelForCausalLM.from_pretrained(folder), tiny.tokenizer().encode
    given, bare, written = [0, *encode("Title: salt ||| "), *encode("the")], [0, *encode("the")], []
    for _ in range(4):
        with_it, without = (plain(torch.tensor([ids + written])).logits[0, -1].log_softmax(0) for ids in (given, bare))
        written.append(int((without + 4 * (with_it - without)).argmax()))
    guided, unguided = (
        generate(folder, {"title": "salt"}, "the", temperature=0, guidance=g, max_new_tokens=4) for g in (4, 1)
    )
    assert guided == tiny.tokenizer().decode(written) != unguided


def test_samples_reach_tensorboard_and_leave_training_alone(tmp_path):
    folder, weights = tiny.save_causal_lm(tmp_path / "m", resid_pdrop=0.3), []
    for callbacks in ([], [Samples([{"title": "salt"}], every_n_steps=2, max_new_tokens=3)]):
        torch.manual_seed(0)
        run = Trainer(max_steps=5, callbacks=callbacks, enable_checkpointing=False, enable_progress_bar=False)
        run.fit(module := CausalLM(folder), data_module(tiny.records(), ["title"]))
        weights.append(module.state_dict())
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert [event.step for event in EventAccumulator(run.log_dir).Reload().Tensors("samples/0/text_summary")] == [
        2,
        4,
        5,
    ]


def test_scoring_leaves_the_record_of_training_alone(trained, result):
    trainer().validate(trained[0], data(condition="noise"), verbose=False)
    trained[0].export("again")
    assert Path("again/metalm.json").read_text() == (trained[1] / "export/metalm.json").read_text()


def test_documents_that_the_model_may_have_trained_on_are_not_scored(trained):
    with pytest.raises(MetalmError, match="may have seen these documents"):
        compare(trained[1] / "export", data_module(records(60, 0, True), validation_fraction=0.05))


def test_a_custom_format_must_be_registered_again(gpt2, monkeypatch):
    module = CausalLM(gpt2)
    with monkeypatch.context() as patch:
        patch.setitem(formats._formats, "title", type("Own", (formats.MetadataFormat,), {"__module__": __name__})())
        module.prepare(data_module(tiny.records(), ["title"]).describe())
    with pytest.raises(MetalmError, match="custom format for 'title'"):
        generate(module, {"title": "x"})
