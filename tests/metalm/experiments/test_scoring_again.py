"""G12: a finished run is never trained again to be scored anew."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import metalm
from metalm import MetalmError, experiment
from metalm.experiments.collecting import read_results
from tests import tiny
from tests.metalm.experiments.corpora import documents_file
from tests.metalm.experiments.watching import final_checkpoint

# The second and third would have collided with the report's own files, and been left out of its legends.
ARMS = {"none": "absent", "report_events": "real", "_cooled": {"data.metadata.cooldown": 0.5}}
pytestmark = pytest.mark.usefixtures("unsaved_reports")
PAIRS = [{"sentence_good": good["text"], "sentence_bad": good["text"][::-1]} for good in tiny.records(24, 5, 8)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    path = documents_file(folder, tiny.save_causal_lm(folder / "model"), arms=ARMS, seeds=[0, 1])
    return path, experiment(path, {"trainer.default_root_dir": str(folder / "runs")})


@pytest.fixture
def again(finished, monkeypatch):
    """Run the finished experiment again, in a copy of its folder, where any training is an error."""
    path, _ = finished
    shutil.copytree(path.parent / "runs", "runs")
    monkeypatch.setattr(metalm.Trainer, "fit", None)
    return lambda changes: experiment(path, changes)


def checkpoint(arm, seed):
    return final_checkpoint(Path(f"runs/experiment/{arm}/seed-{seed}"))


def test_arms_are_scored_with_and_without_their_metadata_in_separate_tables(finished):
    _, report = finished
    assert report.tables["validation_with_metadata"]["scored under"].tolist() == ["absent", "real", "real"]
    assert report.tables["validation_without_metadata"]["scored under"].tolist() == ["absent"] * 3
    assert "_cooled (scored without metadata)" in report.data["answer"]
    assert any(line.startswith("Scored without metadata, ") for line in report.data["conclusions"])


def test_the_report_says_what_was_run_and_leaves_files_for_a_paper(finished):
    path, report = finished
    root = path.parent / "runs/experiment"
    page = (root / "report.html").read_text()
    assert page.index(report.data["answer"][:30]) < page.index("What was run")
    for fact in ("gpt2, 4", "documents.jsonl", "in 8 steps", "data.metadata.cooldown = 0.5", "transformers"):
        assert fact in page
    assert page.count("data:image/svg+xml") == 3
    assert json.loads((root / "report.json").read_text()) == report.data
    table = pd.read_csv(root / "report_tables/validation_with_metadata.csv")
    assert table["loss"][1] == pytest.approx(np.mean(report.data["arms"]["report_events"]["loss"]))
    assert r"\_cooled" in (root / "report_tables/validation_with_metadata.tex").read_text()
    assert {file.name for file in (root / "report_figures").glob("*.pdf")} >= {"differences.pdf", "curves.pdf"}
    assert (root / "report_events/seed-0/result.json").exists()


def test_nothing_is_scored_twice_and_a_moved_model_is_the_same_model(finished, again, monkeypatch):
    monkeypatch.setattr(metalm.CausalLM, "forward", None)
    shutil.copytree(finished[0].parent / "model", "moved")
    report = again({"by": ["source"], "model.name_or_path": "moved"})
    assert report.data["arms"] == finished[1].data["arms"]
    groups = report.data["splits"]["validation"]["by_field"]["source"].values()
    nats = sum(group["arms"]["none"]["loss"][0] * group["tokens"] for group in groups)
    assert nats / report.data["tokens"] == pytest.approx(report.data["arms"]["none"]["loss"][0])
    assert "needs 20 documents" in repr(report)

    Path("moved/config.json").write_text(Path("moved/config.json").read_text().replace('"n_head": 2', '"n_head": 1'))
    with pytest.raises(MetalmError, match="from a run with another model"):
        again({"model.name_or_path": "moved"})


def test_other_text_and_another_condition_are_scored_from_the_checkpoints(again):
    texts = [record | {"id": 100 + number} for number, record in enumerate(tiny.records(4, 7))]
    source = tiny.write_jsonl(Path("new.jsonl"), texts)
    report = again({"data.test": source, "evaluation": "absent", "seeds": [1]})
    assert {arm["scored_under"] for arm in report.data["arms"].values()} == {"absent"}
    assert any("no curves" in note for note in report.data["notes"])
    rows = report.tables["documents"].query("split == 'test' and arm == 'report_events'")
    expected = metalm.score(checkpoint("report_events", 1), texts, metadata={})
    assert rows["id"].tolist() == ["100", "101", "102", "103"]
    assert rows["nll"].tolist() == pytest.approx(expected["nll"].tolist(), rel=1e-5)
    assert again({"data.validation": source, "seeds": [1]}).data["tokens"] == expected["tokens"].sum()


def test_a_task_is_reported_as_evaluate_finds_it_paired_over_seeds_and_items(again):
    values = {"title": "salt marsh"}
    report = again({"tasks": {"pairs": tiny.write_jsonl(Path("pairs.jsonl"), PAIRS)}, "task_metadata": values})
    arms = report.data["tasks"]["pairs"]["arms"]
    for arm, metadata in (("none", {}), ("report_events", values)):
        expected = metalm.evaluate(checkpoint(arm, 1), {"pairs": PAIRS}, metadata=metadata).data["tasks"]["pairs"]
        for figure in ("accuracy", "bits_per_byte"):
            assert arms[arm][figure]["values"][1] == pytest.approx(expected[figure], rel=1e-5)
    bits = arms["report_events"]["bits_per_byte"]
    assert bits["difference_overall"]["low"] <= bits["difference"]["low"] < bits["difference"]["mean"]
    items = report.tables["items"].query("arm == 'none' and seed == 0")
    assert items["nll"].sum() / items["bytes"].sum() / math.log(2) == pytest.approx(
        arms["none"]["bits_per_byte"]["values"][0]
    )


@pytest.mark.slow
def test_the_verdict_rests_on_the_tasks_or_the_set_that_measure_names(again):
    files = {"a": PAIRS, "b": PAIRS[:5], "near": tiny.records(25, 7), "far": tiny.records(25, 8)}
    files = {name: tiny.write_jsonl(Path(f"{name}.jsonl"), records) for name, records in files.items()}
    settings = {"tasks": {name: files[name] for name in "ab"}, "arms": {"none": "absent", "report_events": "real"}}
    settings["data.validation"] = {name: files[name] for name in ("near", "far")}
    tables = {name: again(settings | {"measure": name}).tables for name in ("tasks", "b", "far")}
    items = tables["b"]["items"].groupby(["arm", "task"])[["nll", "bytes"]].sum()
    bits = (items["nll"] / items["bytes"] / math.log(2)).unstack()
    far = tables["b"]["documents"].query("set == 'far' and (arm == 'none' or scored_under == 'real')").groupby("arm")
    for name, scores in {
        "tasks": bits.mean(axis=1),
        "b": bits["b"],
        "far": far["nll"].sum() / far["tokens"].sum(),
    }.items():
        assert tables[name]["summary"]["difference"][1] == pytest.approx(scores["report_events"] - scores["none"])
    with pytest.raises(MetalmError, match="names two things"):
        again(settings | {"tasks": {"far": files["a"]}, "measure": "far"})


def test_the_folder_keeps_each_records_fields_without_its_text_or_credentials(again):
    """A bsmetadata record has its short values in one long list."""
    records = [
        {
            "text": f"the ferry left at {number}",
            "page": {"url": f"https://example.org/?p={number // 2}"},
            "link": "https://ann:hunter2@example.org/a?token=hunter2",
            "api_key": "hunter2",
            "metadata": [{"key": key, "type": "global", "value": value} for key, value in entries.items()],
        }
        for number in range(8)
        for entries in [{"title": "salt", "shelf": "ab"[number % 2], "summary": "long " * 100 * number}]
    ]
    source = tiny.write_jsonl(Path("new.jsonl"), records)
    report = again({"data.validation": source, "id_field": "page.url", "seeds": [0]})
    assert report.data["splits"]["validation"]["documents"] == 4
    listing = json.loads(Path("runs/experiment/results.json").read_text())
    fields = json.dumps(listing["settings"][""]["splits"])
    assert "hunter2" not in fields and "ferry" not in fields
    documents = read_results("runs/experiment", by=["shelf"]).settings[""].splits["validation"].documents
    assert documents["shelf"].tolist() == list("abababab")


@pytest.mark.slow
def test_removed_checkpoints_keep_what_was_scored_and_say_what_cannot_be(finished, again):
    shutil.rmtree("runs/experiment/none/seed-0/checkpoints")
    report = again({"tasks": {"pairs": tiny.write_jsonl(Path("pairs.jsonl"), PAIRS)}, "seeds": [0]})
    assert report.data["arms"]["none"]["loss"] == finished[1].data["arms"]["none"]["loss"][:1]
    assert any("pairs is not scored" in note for note in report.data["notes"])
    with pytest.raises(MetalmError, match="its last checkpoint has been removed"):
        again({"evaluation": "noise", "seeds": [0]})


@pytest.mark.slow
def test_a_validation_set_can_replace_a_hold_out(tmp_path, gpt2):
    path = documents_file(tmp_path, gpt2)
    options = {"trainer.max_steps": 2, "data.validation_fraction": 0.2, "trainer.enable_checkpointing": False}
    experiment(path, options | {"data.validation": None})
    result = Path("runs/experiment/real/seed-0/result.json").read_text()
    assert "doc-7" in experiment(path, options).tables["documents"]["id"].tolist()
    assert Path("runs/experiment/real/seed-0/result.json").read_text() == result
    assert json.loads(result)["held_out"] == 0.2
