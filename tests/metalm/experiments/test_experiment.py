import itertools
import json
import math
import random
from pathlib import Path

import lightning as L
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from metalm import CausalLM, MetalmError, experiment
from metalm.cli.main import main
from metalm.experiments.collecting import settings_texts
from metalm.experiments.config import ExperimentConfig
from tests import tiny
from tests.metalm.experiments.corpora import documents_file, experiment_file
from tests.metalm.experiments.watching import Watch

pytestmark = pytest.mark.usefixtures("unsaved_reports")
SHORT = {"seeds": [0], "trainer.max_steps": 4}


def test_metadata_that_determines_the_text_is_found_to_help(tmp_path, gpt2):
    result = experiment(experiment_file(tmp_path, gpt2)).data
    real, absent = result["arms"]["real"], result["arms"]["absent"]
    assert real["verdict"] == "better"
    assert f"real lowers the validation loss by {-real['difference']['mean']:.4f} nats" in result["answer"]
    # One of two tokens is no longer a choice among eight.
    assert real["difference"]["mean"] == pytest.approx(-math.log(8) / 2, abs=0.25)
    assert all(a < b for a, b in zip(real["tokens_to_baseline"], (c[-1][0] for c in absent["curves"]), strict=True))


@pytest.mark.slow
def test_irrelevant_metadata_is_not_found_to_help(tmp_path, gpt2):
    result = experiment(experiment_file(tmp_path, gpt2, informative=False)).data
    assert result["arms"]["real"]["verdict"] == "inconclusive"
    assert "seeds are needed" in result["conclusions"][0] and "no effect" not in result["conclusions"][0]


def test_arms_start_from_the_same_weights_and_see_the_same_text(tmp_path, gpt2, watch):
    arms = {
        "absent": "absent",
        "other keys": {"data": {"metadata": {"keys": ["source", "junk"], "probability": 0.5}}},
        "marked": {"data.metadata.prefix_end": "<sep>", "data.metadata.special_tokens": ["<sep>"]},
    }
    experiment(
        experiment_file(tmp_path, gpt2, arms=arms),
        {"seeds": [0, 1], "trainer.max_steps": 3, "trainer.callbacks": [watch]},
    )
    first, second = Watch.runs[:3], Watch.runs[3:]
    assert first == [first[0]] * 3
    assert second == [second[0]] * 3
    assert all(first[0][name] != second[0][name] for name in ("weights", "text"))


def test_one_seed_concludes_nothing(tmp_path, gpt2, capsys):
    main(["experiment", "--config", str(experiment_file(tmp_path, gpt2)), "--seeds=[0]", "--trainer.max_steps=4"])
    assert "nothing can be concluded from one seed" in capsys.readouterr().out


def test_arms_that_cut_differently_are_scored_on_the_same_tokens(tmp_path, gpt2):
    arms = {
        "first": {"data.long_documents": "first"},
        "short": {"data.seq_len": 16},
        "meco": {"data.metadata.cooldown": 0.5},
    }
    records = tiny.records(6)
    source = tiny.write_jsonl(tmp_path / "long.jsonl", records)
    data = {"data": {"train": Path(source), "validation": source, "metadata.keys": ["title"]}}
    report = experiment(experiment_file(tmp_path, gpt2, arms=arms), SHORT | data)
    expected = [len(tiny.tokenizer()(record["text"]).input_ids) for record in records]
    scorings = report.tables["documents"].groupby(["arm", "scored_under"])["tokens"].agg(list)
    assert scorings.tolist() == [expected] * 6
    assert [arm["scored_under"] for arm in report.data["arms"].values()] == ["real", "real", "absent"]
    assert any("is in the training data too" in note for note in report.data["notes"])


def test_a_stopped_experiment_carries_on_and_a_changed_one_is_refused(tmp_path, gpt2, watch, monkeypatch):
    path = experiment_file(tmp_path, gpt2, train_tokenizer=280)
    saving = {"class_path": "metalm.Checkpoints", "init_args": {"every_n_steps": 1}}
    options = SHORT | {"model.config.vocab_size": 280, "trainer.callbacks": [watch, saving]}
    unbroken = experiment(path, options | {"name": "unbroken"}).data
    monkeypatch.setattr(Watch, "stop_at", (4, 3))
    with pytest.raises(RuntimeError, match="stopped"):
        experiment(path, options)
    assert experiment(path, options).data == unbroken
    assert len(Watch.runs) == 5
    assert len(Watch.runs[-1]["text"]) < 3
    with pytest.raises(MetalmError, match=r"another model\.learning_rate"):
        experiment(path, options | {"model.learning_rate": 1})
    with pytest.raises(MetalmError, match=r"another model\.class_path"):
        experiment(path, options | {"model.class_path": f"{__name__}.OwnModel"})


class OwnModel(CausalLM):
    pass


@pytest.mark.slow
def test_a_setting_may_change_while_no_run_has_saved_anything(tmp_path, gpt2):
    path = experiment_file(tmp_path, gpt2)
    with pytest.raises(MetalmError, match="128 positions"):
        experiment(path, SHORT | {"data.seq_len": 256})
    assert experiment(path, SHORT).data["seeds"] == [0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"arms": ["real"]}, "two arms or more"),
        ({"arms": {"a": "absent", "../b": "real"}}, "names a folder"),
        ({"arms": {"a": "absent", "b": {"data.seq_ln": 3}}}, "Did you mean 'seq_len'"),
        ({"arms": {"a": "absent", "b": {"trainer.max_time": "00:00:01:00"}}}, "max_time"),
        ({"arms": {"a": "absent", "b": {"model.pretrained": True}}, "train_tokenizer": 300}, "its own tokenizer"),
        ({"baseline": "none"}, "absent, real"),
        ({"arms": {"a": "absent", "report.html": "real"}}, "names a folder"),
        ({"by": ["sorce"]}, "Did you mean 'source'"),
        pytest.param({"tasks": {"quiz": "missing.jsonl"}}, "missing.jsonl", marks=pytest.mark.slow),
        pytest.param({"task_metadata": {"url": "x"}}, "the arms' keys are", marks=pytest.mark.slow),
        pytest.param({"branch_from": "missing.ckpt"}, "no checkpoint at missing.ckpt", marks=pytest.mark.slow),
        ({"workers": 0}, "workers"),
        ({"budgets": [1]}, "multiples of the baseline's length"),
        ({"tune": {"model.learning_rate": 0.1}}, "two or more different values"),
        ({"across": {"few": {"seeds": [0]}}}, "which all arms share"),
        ({"measure": "tasks"}, "measure"),
    ],
)
def test_a_mistake_stops_it_before_any_training(tmp_path, gpt2, settings, message):
    with pytest.raises(MetalmError, match=message):
        experiment(experiment_file(tmp_path, gpt2, **settings))
    assert not Path("runs").exists()


def test_an_arms_mappings_merge_with_the_files(tmp_path, gpt2):
    arms = {"a": "absent", "b": {"data": {"metadata": {"labels": {"junk": "x"}}}, "model": {"config": {"n_layer": 1}}}}
    parsed = ExperimentConfig.parse(
        ["--config", str(experiment_file(tmp_path, gpt2, arms=arms)), "--model.config.n_head=1"]
    )
    config = parsed.run_config(parsed.arms["b"])
    assert config.build("data").metadata.labels == {"topic": "at", "junk": "x"}
    assert config.config.model.init_args.config == {"n_head": 1, "n_layer": 1}


def test_a_run_of_one_epoch_has_a_curve(tmp_path, gpt2):
    result = experiment(
        experiment_file(tmp_path, gpt2), {"seeds": [0], "trainer.max_steps": -1, "data.max_documents": 400}
    )
    assert len(result.data["arms"]["real"]["curves"][0]) > 2


def test_no_arm_trains_on_what_it_is_scored_on(tmp_path, gpt2):
    records = tiny.records(80)
    source = tiny.write_jsonl(tmp_path / "long.jsonl", records)
    other = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.records(5, seed=1))
    data = {"data": {"train": source, "metadata.keys": ["title"], "validation_fraction": 0.2}}
    path = experiment_file(tmp_path, gpt2, arms={"a": "absent", "b": {"data.validation": other}})
    with pytest.raises(MetalmError, match="The arm b would train on the validation documents"):
        experiment(path, SHORT | data | {"data.validation": None})
    assert not Path("runs").exists()

    mixed = tiny.write_jsonl(tmp_path / "mixed.jsonl", [records[0], *tiny.records(3, seed=2), records[1]])
    report = experiment(path, SHORT | data | {"data.validation": mixed})
    assert set(report.tables["documents"]["record"]) == {1, 2, 3}
    assert any("2 of 5 validation documents" in note for note in report.data["notes"])
    arm = report.data["arms"]["a"]
    assert arm["curves"][0][-1][1] == pytest.approx(arm["loss"][0], rel=1e-5)


def test_a_report_shows_an_arms_settings_without_secrets():
    shown = settings_texts({"data.train": ["https://ann:key@example.org/a.jsonl?token=key"], "data.seq_len": 8})
    assert "example.org/a.jsonl" in shown["data.train"]
    assert "key" not in shown["data.train"]
    assert shown["data.seq_len"] == "8"


@pytest.mark.slow
def test_a_planted_effect_is_recovered_and_the_shuffled_control_shows_none(tmp_path):
    """A document has ten words of one of eight lists. Its list's name saves ln 8 nats, on the first word alone."""
    names = [" ".join([f"list{number}"] * (1 + number % 3)) for number in range(8)]  # Their lengths differ.
    lists = [[f"w{number}x{word}" for word in range(4)] for number in range(8)]
    words = ["<end>", "?", *sorted({name.split()[0] for name in names}), *itertools.chain(*lists)]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", unk_token="?").save_pretrained("tokenizer")
    rng = random.Random(0)
    records = [{"text": " ".join(rng.choices(lists[n], k=10)), "list": names[n]} for n in rng.choices(range(8), k=6300)]
    shape = {"model_type": "gpt2", "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = {
        "arms": ["absent", "real", "shuffled"],
        "seeds": [0, 1, 2],
        "curve_points": 1,
        "model": {"config": shape | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}, "learning_rate": 1e-2},
        "data": {
            "train": tiny.write_jsonl(tmp_path / "train.jsonl", records[300:]),
            "validation": tiny.write_jsonl(tmp_path / "validation.jsonl", records[:300]),
            "tokenizer": "tokenizer",
            "seq_len": 24,
            "batch_size": 32,
            "metadata": {"keys": ["list"], "labels": {"list": ""}, "prefix_end": " "},
        },
        "trainer": {"max_steps": 150, "accelerator": "cpu", "logger": False, "enable_progress_bar": False},
    }
    Path("planted.yaml").write_text(json.dumps(config))
    summary = experiment("planted.yaml").tables["summary"].set_index("arm")
    assert summary.loc["real", "verdict"] == "better"
    assert summary.loc["real", "difference"] == pytest.approx(-math.log(8) / 10, abs=0.015)
    assert summary.loc["shuffled", "difference"] == pytest.approx(0, abs=0.015)
    assert summary.loc["shuffled", "verdict"] in ("equivalent", "inconclusive")


def test_a_run_that_diverges_is_marked_and_the_others_go_on(tmp_path, gpt2):
    arms = {"huge": {"model.learning_rate": 1e30}, "none": "absent"}
    summary = experiment(documents_file(tmp_path, gpt2, arms=arms, baseline="none")).tables["summary"]
    assert dict(zip(summary["arm"], summary["verdict"], strict=True)) == {"huge": "diverged", "none": "baseline"}


class Replacing(L.Callback):
    def on_fit_end(self, trainer, module):
        tiny.write_jsonl(Path(trainer.datamodule.train), tiny.records(60, seed=7))


def test_a_source_that_is_replaced_between_two_runs_stops_the_experiment(tmp_path, gpt2):
    with pytest.raises(MetalmError, match="Since the experiment was started, the training data's text changed"):
        experiment(documents_file(tmp_path, gpt2), SHORT | {"trainer.callbacks": [f"{__name__}.Replacing"]})
    assert not Path("runs/experiment/real/seed-0/checkpoints").exists()
