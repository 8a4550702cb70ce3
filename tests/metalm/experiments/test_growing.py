"""A study gains and loses arms, seeds, settings and budgets, and only what is new trains."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from metalm import MetalmError, experiment
from metalm.cli.main import main
from metalm.experiments.collecting import read_results
from tests import tiny
from tests.metalm.experiments.corpora import documents_file
from tests.metalm.experiments.watching import Watch

pytestmark = pytest.mark.usefixtures("unsaved_reports")
FIRST = {"none": "absent", "title": "real"}
LONGER = {"data.metadata.prefix_start": "The title of this page follows here: "}


def finished():
    return {path.parent.relative_to("runs/experiment").as_posix() for path in Path("runs").rglob("result.json")}


def test_a_later_arm_with_a_longer_prefix_sees_the_same_text_and_nothing_trains_again(tmp_path, gpt2, watch):
    path = documents_file(tmp_path, gpt2)
    options = {"trainer.callbacks": [watch], "trainer.max_steps": 3}
    before = experiment(path, options | {"arms": FIRST}).data
    after = experiment(path, options | {"arms": {"none": "absent", "longer": LONGER}}).data
    assert Watch.runs == [Watch.runs[0]] * 3
    for figure in ("loss", "curves"):
        assert after["arms"]["none"][figure] == before["arms"]["none"][figure]
    assert after["arms"]["longer"]["curves"][0]


@pytest.mark.slow
def test_a_later_arm_may_add_a_marker_but_not_outgrow_a_table_of_positions(tmp_path, gpt2, watch):
    path = documents_file(tmp_path, gpt2, arms=FIRST)
    options = {"trainer.callbacks": [watch], "trainer.max_steps": 2}
    marked = {"data.metadata.prefix_end": "<sep>", "data.metadata.special_tokens": ["<sep>"]}
    experiment(path, options)
    experiment(path, options | {"arms": FIRST | {"marked": marked}})
    assert [run["text"] for run in Watch.runs] == [Watch.runs[0]["text"]] * 3

    long = tiny.write_jsonl(tmp_path / "long.jsonl", [each | {"text": each["text"] * 30} for each in tiny.records(9)])
    full = {"name": "full", "data.train": long, "data.seq_len": 128, "trainer.max_steps": 1}
    experiment(path, full)
    with pytest.raises(MetalmError, match=r"The arm longer .* positions, which the model lacks"):
        experiment(path, full | {"arms": FIRST | {"longer": LONGER}})


@pytest.mark.slow
def test_each_setting_is_tuned_on_its_own_and_may_be_added_later(tmp_path, gpt2):
    tune = {"model.learning_rate": [1e-6, 1e-2, 1e30]}
    path = documents_file(tmp_path, gpt2, arms=FIRST, tune=tune, curve_points=1)
    experiment(path)
    trials = {f"none@learning_rate={rate}/seed-9999" for rate in ("1e-06", "0.01", "1e+30")}
    small = trials | {f"{arm}@learning_rate=0.01/seed-0" for arm in FIRST}
    assert finished() == small

    report = experiment(path, {"across": {"small": {}, "deep": {"model.config.n_layer": 3}}})
    assert finished() == small | {f"deep/{name}" for name in small}
    assert report.tables["summary"]["setting"].tolist() == ["small", "small", "deep", "deep"]
    settings = read_results("runs/experiment").settings
    assert settings["deep"].tuned == {"model.learning_rate": 1e-2}
    assert settings["deep"].trials[2].loss is None
    two, three = (setting.arms["none"].runs[0].weights for setting in settings.values())
    layer, last_norm = 12 * 32**2 + 13 * 32, 2 * 32
    assert (two, three) == (2 * layer + last_norm, 3 * layer + last_norm)


@pytest.mark.slow
def test_the_baseline_trained_a_quarter_longer_scores_as_that_budget_and_is_worth_one(tmp_path, gpt2):
    arms = {"none": "absent", "longer": {"data.metadata.condition": "absent", "trainer.max_steps": 20}}
    path = documents_file(tmp_path, gpt2, arms=arms, seeds=[0, 1], curve_points=1)
    experiment(path, {"trainer.max_steps": 16})
    summary = experiment(path, {"trainer.max_steps": 16, "budgets": [1.25, 1.5]}).tables["summary"]
    setting = read_results("runs/experiment").settings[""]
    for arm, budget in zip(setting.arms["longer"].runs, setting.budgets[1.25], strict=True):
        assert (
            arm.scores["validation", "absent"].losses.tolist() == budget.scores["validation", "absent"].losses.tolist()
        )
        assert arm.tokens == budget.tokens
    assert summary["difference"][1] < 0
    assert summary["multiplier"][1] == pytest.approx(1.0)


@pytest.mark.slow
def test_parts_divide_the_runs_and_the_last_writes_the_report(tmp_path, gpt2):
    arms = {"title": "real", "cooled": {"data.metadata.cooldown": 0.5}}
    path = documents_file(tmp_path, gpt2, arms=arms, seeds=[0, 1], tune={"model.learning_rate": [1e-6, 1e-2]})
    assert experiment(path, {"part": "0/2"}) is None
    assert {name for name in finished() if "9999" not in name} == {f"{arm}@learning_rate=0.01/seed-0" for arm in arms}
    assert experiment(path, {"part": "1/2"}).data == experiment(path, {"name": "whole"}).data


@pytest.mark.slow
def test_the_folder_alone_gives_the_report_again_with_another_baseline(tmp_path, monkeypatch):
    model = tiny.save_causal_lm(tmp_path / "model")
    path = documents_file(tmp_path, model, arms=FIRST, seeds=[0, 1])
    before = experiment(path).data
    assert list(yaml.safe_load(Path("runs/experiment/config.yaml").read_text())["arms"]) == list(FIRST)
    assert experiment("runs/experiment/config.yaml").data == before
    shutil.move("runs/experiment", "moved")
    for source in tmp_path.glob("*.jsonl"):
        source.unlink()
    shutil.rmtree(model)
    saved = []
    monkeypatch.setattr("metalm.experiments.findings.Findings.save", lambda report, folder: saved.append(report.data))
    main(["report", "moved", "--baseline", "title", "--by", "source"])
    (after,) = saved
    assert after["arms"]["none"]["difference"]["mean"] == pytest.approx(-before["arms"]["title"]["difference"]["mean"])
    assert after["splits"]["validation"]["by_field"]["source"]


def test_a_dry_run_lists_the_runs_and_prefixes_and_warns_of_a_small_corpus(tmp_path, gpt2, capsys):
    path = documents_file(tmp_path, gpt2, arms=FIRST, budgets=[2], tune={"model.learning_rate": [1e-3, 1e-2]})
    with pytest.warns(UserWarning, match="The corpus is too small"):
        main(["experiment", "--config", str(path), "--dry_run", "--trainer.max_steps=500"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:2] for line in lines[3:6]] == [
        ["none/seed-0", "500"],
        ["title/seed-0", "500"],
        ["none@2x/seed-0", "1,000"],
    ]
    assert lines[-2:] == ["  none: none", f"  title: 'Title: {tiny.records(1)[0]['title']} ||| '"]
    assert not Path("runs").exists()


def test_inspect_shows_each_arm_of_an_experiment(tmp_path, gpt2, capsys):
    main(["inspect", "--config", str(documents_file(tmp_path, gpt2, arms=FIRST))])
    _, without, with_title = capsys.readouterr().out.split("The arm ")
    assert "|||" in with_title
    assert "|||" not in without


def test_fit_trains_a_tokenizer_and_its_saved_config_names_it(tmp_path, gpt2):
    config = yaml.safe_load(documents_file(tmp_path, gpt2).read_text())
    Path("run.yaml").write_text(json.dumps({part: config[part] for part in ("model", "data", "trainer")}))
    main(["fit", "--config=run.yaml", "--train_tokenizer=270", "--trainer.run_name=one", "--trainer.max_steps=1"])
    saved = yaml.safe_load(Path("runs/one/config.yaml").read_text())
    definition = json.loads(Path(saved["data"]["init_args"]["tokenizer"], "tokenizer.json").read_text())
    assert len(definition["model"]["vocab"]) == 270
    assert "train_tokenizer" not in saved
