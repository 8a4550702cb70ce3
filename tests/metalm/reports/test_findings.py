"""An experiment's report, from results whose true effects are known."""

import dataclasses
import io
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from rich.console import Console

from metalm import MetalmError
from metalm.experiments.findings import Findings, write_report
from metalm.experiments.results import Results, RunResult
from metalm.reports.exhibits import Point, lines
from metalm.reports.statistics import Interval
from tests.metalm.reports import synthetic
from tests.metalm.reports.keys import key_paths, undocumented

RELEASES = Path(__file__).parents[2] / "release"


@pytest.fixture(scope="module")
def sizes():
    return Findings(synthetic.two_sizes(by=["source", "score"]))


@pytest.fixture
def unsaved(monkeypatch):
    monkeypatch.setattr(Findings, "save", lambda report, folder: None)


def changed(results, **changes):
    """`results`, with changes to its only setting."""
    return dataclasses.replace(results, settings={"": dataclasses.replace(results.settings[""], **changes)})


def with_documents(results, **columns):
    split = results.settings[""].splits["validation"]
    return changed(
        results, splits={"validation": dataclasses.replace(split, documents=split.documents.assign(**columns))}
    )


def printed(report, width=80):
    text = io.StringIO()
    Console(file=text, width=width).print(report)
    return text.getvalue()


def test_each_verdict_is_given_where_it_is_true():
    effects = {"good": -0.1, "bad": 0.1, "same": 0.0, "huge": None}
    report = Findings(synthetic.results(effects, settings={"effect": 0.03}))
    assert report.tables["summary"]["verdict"].tolist() == ["baseline", "better", "worse", "equivalent", "diverged"]
    assert report.data["answer"].startswith("Compared with none (the baseline): good lowers the validation loss by 0.")
    assert report.data["answer"].endswith(
        "bad is worse; same is equivalent, within 0.03 nats per token; huge diverged."
    )
    assert report.data["arms"]["huge"]["diverged_seeds"] == [3]
    json.dumps(report.data, allow_nan=False)


def test_too_few_seeds_are_inconclusive_and_the_seeds_that_it_asks_for_are_more():
    report = Findings(synthetic.results({"real": 0.0}, seeds=[0, 1], tasks=["quiz"]))
    arm = report.data["arms"]["real"]
    assert arm["verdict"] == "inconclusive"
    assert arm["pilot"]["seeds_needed"] > 2
    assert f"real is inconclusive (about {arm['pilot']['seeds_needed']} seeds are needed)" in report.data["answer"]
    assert report.data["tasks"]["quiz"]["arms"]["real"]["accuracy"]["bound"] <= 1


@pytest.mark.parametrize("diverging", [["none"], ["none", "real"]])
def test_a_diverged_baseline_leaves_a_report_without_verdicts(diverging):
    results = synthetic.results({"real": -0.1}, seeds=[0, 1], budgets=[1.4])
    arms = dict(results.settings[""].arms)
    for name in diverging:
        arms[name] = dataclasses.replace(arms[name], runs=[RunResult(seed=seed, diverged=True) for seed in (0, 1)])
    report = write_report(changed(results, arms=arms), "study")
    assert "the baseline, none, diverged" in report.data["answer"]
    assert report.tables["summary"]["difference"].isna().all()


def test_the_summary_has_fixed_columns_and_holds_the_true_effects(sizes):
    summary = sizes.tables["summary"]
    assert list(summary) == [
        *("setting", "arm", "difference", "low", "high", "verdict"),
        *("multiplier", "multiplier_low", "multiplier_high", "blimp", "arc_easy"),
    ]
    url = summary.query("arm == 'url'").set_index("setting")
    for setting, effect in {"small": -0.09, "large": -0.05}.items():
        assert url["low"][setting] < effect < url["high"][setting]
        worth = (1 + effect / 1.5) ** (-1 / 0.3) / 1.05  # The scaling law, solved for the tokens.
        assert url["multiplier_low"][setting] < worth < url["multiplier_high"][setting]
    assert (summary.query("arm == 'shuffled'")["multiplier_high"] < 1).all()  # It pays for metadata that is no use.


def test_the_baseline_trained_for_longer_is_worth_one_and_nothing_is_extrapolated():
    results = synthetic.results({"longer": 0.0, "great": -0.5, "near": -0.14}, budgets=[0.7, 1.25, 1.4], noise=1e-5)
    setting = results.settings[""]
    budgets = dict(setting.budgets)
    arms = setting.arms | {"longer": dataclasses.replace(setting.arms["none"], runs=budgets.pop(1.25))}
    arms = Findings(changed(results, arms=arms, budgets=budgets)).data["arms"]
    assert arms["longer"]["multiplier"]["mean"] == pytest.approx(1, abs=0.002)
    assert arms["great"]["multiplier"] == {"mean": None, "low": None, "high": None}
    assert arms["near"]["multiplier"]["low"] > 1
    assert arms["near"]["multiplier"]["high"] is None


def test_a_multiplier_whose_interval_passes_both_budgets_does_not_look_exact():
    report = Findings(synthetic.results({"real": 0.0}, seeds=[0, 1], budgets=[0.9, 1.1], noise=0.01))
    assert report.data["arms"]["real"]["multiplier"]["mean"]
    assert "[…, …]" in repr(report)


def test_the_change_across_settings_has_an_interval_and_a_lost_sign_is_said(sizes):
    trends = sizes.data["trends"]
    assert trends["url"]["change"]["low"] < 0.04 < trends["url"]["change"]["high"]
    assert [trends[arm]["sign_holds"] for arm in ("url", "title", "shuffled")] == [True, False, None]
    assert "The sign of the effect of title does not hold" in repr(sizes)
    large = sizes.tables["across"].query("setting == 'large'").iloc[0]
    assert (large["non-embedding weights"], large["FLOPs"]) == (900_000, 5.4e12)


def test_settings_that_score_other_documents_are_compared_unpaired():
    rng = np.random.default_rng(0)
    settings = {"few": synthetic.setting(rng, {"real": -0.1}), "many": synthetic.setting(rng, {"real": -0.2}, count=80)}
    change = Findings(Results(settings=settings, baseline="none", seeds=range(4))).data["trends"]["real"]["change"]
    assert -0.14 < change["low"] < -0.1 < change["high"] < -0.06


def test_a_best_value_at_the_grids_edge_is_said(sizes):
    assert [each["tuning"]["at_edge"] for each in sizes.data["across"].values()] == [[], ["model.learning_rate"]]
    assert "The best model.learning_rate in large, 0.01, is at the edge" in repr(sizes)


def test_the_verdict_rests_on_the_measure():
    results = with_documents(synthetic.results({"real": -0.1}, tasks=["a", "b"]), set=["near"] * 25 + ["far"] * 35)
    reports = {name: Findings(dataclasses.replace(results, measure=name)) for name in ("tasks", "b", "near")}
    items = reports["tasks"].tables["items"].groupby(["arm", "task"])[["nll", "bytes"]].sum()
    bits = (items["nll"] / items["bytes"] / math.log(2)).unstack()
    near = reports["near"].tables["documents"].query("set == 'near' and (arm == 'real') == (scored_under == 'real')")
    losses = near.groupby("arm")["nll"].sum() / near.groupby("arm")["tokens"].sum()
    for name, scores in {"tasks": bits.mean(axis=1), "b": bits["b"], "near": losses}.items():
        assert reports[name].tables["summary"]["difference"][1] == pytest.approx(scores["real"] - scores["none"])
    assert "lowers the mean over tasks" in reports["tasks"].data["answer"]
    with pytest.raises(MetalmError, match="no scores for it"):
        Findings(dataclasses.replace(results, measure="gone"))


def test_copies_of_a_page_do_not_narrow_any_interval():
    results = synthetic.results({"real": -0.1}, count=90, settings={"by": ["source"]})
    rows = np.repeat(np.arange(90), 4)

    def copied(run):
        return dataclasses.replace(run, scores={key: scores.only(rows) for key, scores in run.scores.items()})

    setting = results.settings[""]
    arms = {name: dataclasses.replace(arm, runs=list(map(copied, arm.runs))) for name, arm in setting.arms.items()}
    split = setting.splits["validation"]
    splits = {"validation": dataclasses.replace(split, documents=split.documents.iloc[rows].reset_index(drop=True))}
    once, fourfold = Findings(results).tables, Findings(changed(results, arms=arms, splits=splits)).tables
    for table in ("summary", "validation_with_metadata", "validation_by_source", "validation_by_position", "pilot"):
        pd.testing.assert_frame_equal(once[table], fourfold[table])


def test_records_without_an_id_and_equal_ids_of_two_sets_are_separate_documents():
    ids = [None] * 10 + list(range(25)) * 2
    results = with_documents(synthetic.results({"real": -0.1}), id=ids, set=["a"] * 35 + ["b"] * 25)
    assert Findings(results).data["splits"]["validation"]["documents"] == 60


def test_only_new_seeds_or_arms_are_a_new_look(unsaved):
    def levels(arms, seeds, **settings):
        results = dataclasses.replace(synthetic.some_arms(arms, seeds, count=20), **settings)
        report = write_report(results, "study", output="elsewhere")
        return [report.data["arms"][arm]["level"] for arm in arms]

    levels("ab", 1)
    assert levels("ab", 3) == levels("ab", 3) == levels("ab", 3, baseline="b") == [0.975, 0.975]
    assert levels("ac", 3) == [0.975, 0.99]
    assert levels("ac", 4) == pytest.approx([1 - 0.01 / 3 / 2] * 2)
    assert levels("abc", 3) == [0.975, 0.975, 0.99]
    Path("study/looks.json").write_text("[")
    with pytest.raises(MetalmError, match="damaged"):
        levels("ab", 3)


def test_the_same_seeds_with_other_scores_are_a_new_look(unsaved):
    """Another measure, more validation text and a retuned setting each give another chance of a false finding."""
    first = synthetic.results({"real": 0.0}, tasks=["quiz"])
    others = [dataclasses.replace(first, measure="quiz"), synthetic.results({"real": 0.0}, count=70), first]
    levels = [write_report(results, "study").data["level"] for results in (first, *others)]
    assert levels == pytest.approx([0.95, 0.99, 1 - 0.01 / 3, 0.95])


def test_a_report_with_no_new_look_writes_nothing_outside_its_output(unsaved, monkeypatch):
    results = synthetic.results({"real": 0.0}, count=20)
    write_report(results, "study")
    monkeypatch.setattr("metalm.experiments.findings.write_file", None)
    assert write_report(results, "study", output="elsewhere").data["level"] == 0.95


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_released_report_counts_as_a_look_and_keeps_all_its_keys(version, unsaved):
    Path("study").mkdir()
    released = json.loads(Path(shutil.copy(RELEASES / version / "report.json", "study")).read_text())
    results = synthetic.results({"real": 0.0, "cooled": 0.0}, seeds=[0, 1, 2])
    arms = {name.replace("none", "absent"): arm for name, arm in results.settings[""].arms.items()}
    data = write_report(dataclasses.replace(changed(results, arms=arms), baseline="absent"), "study").data
    assert [look["seeds"] for look in data["looks"]] == [[0, 1], [0, 1, 2]]
    expected = {path for path in key_paths(released | {"passages": {}}) if "settings" not in path[:-1]}
    assert expected <= set(key_paths(data))


def test_tokens_to_the_baselines_last_loss_are_interpolated():
    results = synthetic.results({"real": 0.0}, seeds=range(4))
    curves = {"none": [[(300, loss)] for loss in (6, 4.5, 2.5, 2)], "real": [[(100, 5.0), (200, 3.0), (300, 2.5)]] * 4}
    arms = {
        name: dataclasses.replace(
            arm, runs=[dataclasses.replace(run, curve=curves[name][run.seed]) for run in arm.runs]
        )
        for name, arm in results.settings[""].arms.items()
    }
    assert Findings(changed(results, arms=arms)).data["arms"]["real"]["tokens_to_baseline"] == [100, 125, 300, None]


def test_every_key_is_documented(sizes):
    names = {*sizes.tables["summary"]["arm"], "small", "large", "blimp", "arc_easy", "source", "score"}
    for table in ("source", "score", "position"):
        names |= set(sizes.tables[f"validation_by_{table}"][table])
    assert undocumented(sizes.data, names | {"model.learning_rate", "data.metadata.condition"}) == set()


def test_a_narrow_terminal_breaks_no_word_and_gives_the_answer_once(sizes):
    narrow = printed(sizes)
    assert max(map(len, narrow.splitlines())) <= 80
    assert set(narrow.split()) == set(printed(sizes, width=400).split())
    assert narrow.count("Compared with") == 1
    assert len(sizes.data["across"]["small"]["splits"]["validation"]["by_field"]["score"]) == 5


def test_the_page_opens_on_one_table_and_two_figures_and_each_figure_has_its_numbers():
    report = write_report(synthetic.results({"cooled": -0.05, "real": -0.1}, budgets=[1.4], rates=[0.1, 1]), "study")
    opening = Path("study/report.html").read_text().partition("<details>")[0]
    assert (opening.count("<table>"), opening.count("<img")) == (1, 2)
    assert opening.index(report.data["answer"]) < opening.index("<table>")
    assert json.loads(Path("study/report.json").read_text()) == report.data
    names = ("differences", "curves", "budgets", "tuning", "validation_by_position")
    expected = {f"{name}.{suffix}" for name in names for suffix in ("pdf", "png", "csv")}
    assert {path.name for path in Path("study/report_figures").iterdir()} == expected
    # The table and both figures show the cooled arm in one view, and name it.
    label = "cooled (scored without metadata)"
    difference = report.tables["summary"]["difference"][1]
    drawn = pd.read_csv("study/report_figures/differences.csv")
    assert drawn[(drawn["row"] == label) & drawn["series"].isna()]["mean"].tolist() == pytest.approx([difference])
    curves = pd.read_csv("study/report_figures/curves.csv")
    assert curves[curves["series"] == label]["mean"].iloc[-1] == pytest.approx(difference, abs=0.003)
    assert "cooled†" in opening and "† Scored without metadata" in opening


def test_seven_series_differ_without_colour_and_the_legend_covers_no_data():
    names = ["_cooled", "$x$", *"abcde"]
    points = [Point("loss", "", name, at, Interval(at)) for name in names for at in (1.0, 2.0)]
    figure = lines("curves", "", points, "tokens").figure
    figure.draw_without_rendering()
    (axes,), (legend,) = figure.axes, figure.legends
    assert len({line.get_marker() for line in axes.lines}) == 7
    assert not legend.get_window_extent().overlaps(axes.get_window_extent())
    assert [text.get_text() for text in legend.get_texts()][:2] == ["_cooled", r"\$x\$"]
