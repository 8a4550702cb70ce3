from pathlib import Path

import pytest
import torch
import yaml

from metalm import MetalmError, experiment
from metalm.cli.main import main
from metalm.experiments import branching
from tests import tiny
from tests.metalm.experiments.corpora import documents_file
from tests.metalm.experiments.watching import Watch, final_checkpoint, final_weights

pytestmark = pytest.mark.usefixtures("unsaved_reports")


def assert_same_weights(one, other):
    torch.testing.assert_close(final_weights(Path(one)), final_weights(Path(other)), atol=0, rtol=0)


def annealing(source):
    return {"data.stages": [{"share": 0.75, "weights": {"web": 1}}, {"share": 0.25, "weights": {source: 1}}]}


MIXTURE = {name: {"source": f"{name}.jsonl", "weight": 1} for name in ("web", "books", "news")}
WSD = {"model.schedule": "wsd", "model.warmup_steps": 1, "model.decay_fraction": 0.5}
# The arms, and the steps that each trains.
CASES = {
    "cooldown": ({"url": "real", "cooled": {"data.metadata.cooldown": 0.25}}, [8, 2]),
    "annealing": ({"books": annealing("books"), "news": annealing("news")}, [8, 2]),
    # The rate of the shorter run is at its peak up to step 3, counted from 0.
    "length": ({"long": WSD, "short": WSD | {"trainer.max_steps": 6}}, [8, 2]),
}


@pytest.mark.parametrize(
    "case", ["cooldown", *(pytest.param(name, marks=pytest.mark.slow) for name in ("annealing", "length"))]
)
def test_a_shared_beginning_is_trained_once_and_changes_no_weight(tmp_path, watch, monkeypatch, case):
    arms, steps = CASES[case]
    model = tiny.save_causal_lm(tmp_path / "model", resid_pdrop=0.1)
    path = documents_file(tmp_path, model, arms=arms)
    options = {"model.optimizer": "muon", "trainer.callbacks": [watch], "trainer.accumulate_grad_batches": 2}
    if case == "annealing":
        for seed, name in enumerate(MIXTURE, 2):
            tiny.write_jsonl(tmp_path / f"{name}.jsonl", tiny.records(20, seed))
        options |= {"data.train": None, "data.mixture": MIXTURE}
    first, second = arms
    report = experiment(path, options)
    assert Watch.steps() == [2 * count for count in steps]
    assert report.data["setup"]["arms"][second]["history"][-1].startswith(f"branched from {first} at step")

    monkeypatch.setattr(branching, "shared_steps", lambda one, other: 0)
    apart = experiment(path, options | {"name": "apart"})
    if case == "cooldown":  # Its curve is without metadata from the start, though its first steps are another arm's.
        branched, whole = (each.data["arms"][second]["curves"][0] for each in (report, apart))
        assert len(whole) == 2
        torch.testing.assert_close(branched, whole, atol=1e-5, rtol=0)
    for arm in arms:
        assert_same_weights(f"runs/experiment/{arm}/seed-0", f"runs/apart/{arm}/seed-0")
    with pytest.raises(AssertionError):
        assert_same_weights(f"runs/experiment/{first}/seed-0", f"runs/experiment/{second}/seed-0")


@pytest.mark.slow
def test_arms_that_differ_from_the_first_step_share_nothing(tmp_path, gpt2, watch):
    arms = {"real": "real", "absent": "absent", "slower": {"model.learning_rate": 1e-3}}
    experiment(documents_file(tmp_path, gpt2, arms=arms), {"trainer.callbacks": [watch], "trainer.max_steps": 3})
    assert Watch.steps() == [3, 3, 3]


@pytest.fixture
def users_run(tmp_path, gpt2):
    """A run of eight steps, and an experiment with its settings that branches from step 4."""
    path = documents_file(tmp_path, gpt2, branch_from="runs/own/checkpoints/step-00000004.ckpt")
    config = {part: yaml.safe_load(path.read_text())[part] for part in ("model", "data", "trainer")}
    saving = {"class_path": "metalm.Checkpoints", "init_args": {"every_n_steps": 4}}
    config["trainer"] |= {"run_name": "own", "callbacks": [saving]}
    Path("own.yaml").write_text(yaml.safe_dump(config))
    main(["fit", "--config", "own.yaml"])
    return path


@pytest.mark.slow
def test_runs_carry_on_from_a_users_checkpoint_with_its_optimizer_state(users_run, watch):
    arms = {"same": "real", "absent": "absent", "still": {"model.learning_rate": 0}}
    report = experiment(users_run, {"arms": arms, "seeds": [0, 1], "trainer.callbacks": [watch]})
    in_order, reordered = (curve[-1][0] for curve in report.data["arms"]["same"]["curves"])
    assert reordered == pytest.approx(in_order, rel=0.15)
    assert Watch.steps() == [4] * 6
    assert_same_weights("runs/experiment/same/seed-0", "runs/own")
    assert Watch.runs[0]["text"] == Watch.runs[1]["text"] != Watch.runs[3]["text"] == Watch.runs[4]["text"]
    start = torch.load("runs/own/checkpoints/step-00000004.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(final_weights(Path("runs/experiment/still/seed-1")), start)

    last = str(final_checkpoint(Path("runs/own")))
    for change, message in (
        ({"branch_from": last, "name": "late"}, "is at step 8"),
        ({"branch_from": last, "arms": arms}, "another branch_from"),
        ({"model.optimizer": "muon", "name": "muon"}, r"model\.optimizer = 'adamw'"),
        ({"data.validation": None, "name": "leak"}, "may have trained on documents that this experiment holds out"),
    ):
        with pytest.raises(MetalmError, match=message):
            experiment(users_run, change)
