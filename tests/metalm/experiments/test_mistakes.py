"""What an experiment refuses, or does again, so that it never answers another question than the one asked."""

import pandas as pd
import pytest

from metalm import MetalmError, experiment
from metalm.evaluation.breakdowns import SET
from metalm.experiments.config import ExperimentConfig
from metalm.experiments.planning import Plan
from tests import tiny
from tests.metalm.experiments.corpora import documents_file

pytestmark = pytest.mark.usefixtures("unsaved_reports")
AVERAGING = {"class_path": "lightning.pytorch.callbacks.EMAWeightAveraging", "init_args": {"decay": 0.5}}
PAIRS = [{"sentence_good": f"the ferry {word}", "sentence_bad": f"{word} ferry the"} for word in ("left", "salt")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data.metadata.keys": []}, "there is no metadata"),
        ({"arms": {"small": "real", "large": {"train_tokenizer": 400}}}, "train_tokenizer, which all arms share"),
        ({"trainer.fast_dev_run": True}, "saves nothing to score"),
        ({"trainer.limit_val_batches": 0}, "leaves nothing to score"),
        ({"data.train": pd.DataFrame(PAIRS)}, "is a DataFrame"),
        pytest.param({"tasks": {"pairs": PAIRS}, "shots": 5}, "shots is 5", marks=pytest.mark.slow),
    ],
)
def test_it_is_refused_before_any_training(tmp_path, gpt2, change, message):
    with pytest.raises(MetalmError, match=message):
        experiment(documents_file(tmp_path, gpt2), change)
    assert not list(tmp_path.glob("runs/**/*.ckpt"))


def test_an_arm_may_name_a_class(tmp_path, gpt2):
    sgd = {"class_path": "torch.optim.SGD", "init_args": {"momentum": 0.5}}
    path = documents_file(tmp_path, gpt2, arms={"a": {"trainer.callbacks": [AVERAGING]}, "b": {"model.optimizer": sgd}})
    parsed = ExperimentConfig.parse(["--config", str(path)])
    configs = {name: parsed.run_config(arm) for name, arm in parsed.arms.items()}
    assert configs["a"].config.trainer.callbacks[0].init_args.decay == 0.5
    assert configs["b"].config.model.init_args.optimizer.init_args.momentum == 0.5


def test_a_deeper_and_longer_arm_counts_for_more_of_the_time_left(tmp_path, gpt2):
    arms = {"one": {"model.config.n_layer": 1}, "many": {"model.config.n_layer": 50, "data.batch_size": 8}}
    setting = Plan(ExperimentConfig.parse(["--config", str(documents_file(tmp_path, gpt2, arms=arms))])).setting("", {})
    one, many = (runs[0].arm.step_cost for runs in setting.arms.values())
    assert 2 * 20 < many / one < 2 * 50  # Twice the rows, and fifty times the weights but for the embeddings.


@pytest.mark.slow
def test_stored_results_stand_only_for_what_was_run(tmp_path, gpt2):
    arms = {"absent": "absent", "cooled": {"data.metadata.cooldown": 0.5}}
    path = documents_file(tmp_path, gpt2, arms=arms, tasks={"pairs": PAIRS})
    short = tiny.write_jsonl(tmp_path / "short.jsonl", [{"text": f"salt {number}"} for number in range(3)])
    long = tiny.write_jsonl(tmp_path / "long.jsonl", [{"text": f"the gulls left Oban {number}"} for number in range(3)])

    def tokens(validation):
        documents = experiment(path, {"data.validation": validation}).tables["documents"]
        return documents.groupby(SET)["tokens"].sum().to_dict()

    first = tokens({"a": short, "b": long})
    assert tokens({"b": short, "a": long}) == {"a": first["b"], "b": first["a"]}

    def bits(**options):
        arms = experiment(path, options).data["tasks"]["pairs"]["arms"]
        return [arm["bits_per_byte"]["values"] for arm in arms.values()]

    plain, prefixed = bits(), bits(task_metadata={"title": "ferry"})
    assert plain[0] == prefixed[0]
    assert plain[1] != prefixed[1]
    with pytest.raises(MetalmError, match=r"another trainer\.callbacks"):
        experiment(path, {"trainer.callbacks": [AVERAGING]})
