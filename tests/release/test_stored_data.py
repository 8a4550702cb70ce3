"""What commit 7f53269 wrote still opens, and its runs carry on with the same batches."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import metalm
from tests.release import cases

pytestmark = pytest.mark.usefixtures("v1")


@pytest.mark.parametrize("task", cases.RUNS)
def test_a_checkpoint_resumes_with_the_batches_that_followed_it(task):
    expected = cases.read(f"{task}.json")
    batches = cases.Batches()
    module = cases.fit(task, batches)
    names = expected["batches"][0].keys()
    assert [{name: batch[name] for name in names} for batch in batches.seen] == expected["batches"]
    assert cases.validation_loss(module, task) == pytest.approx(expected["final_loss"], rel=1e-3)


@pytest.mark.parametrize("task", cases.RUNS)
def test_a_checkpoint_and_an_export_give_their_loss(task):
    kind = getattr(metalm, cases.RUNS[task][0])
    (checkpoint,) = Path(f"runs/{task}/checkpoints").glob("*.ckpt")
    for module in (kind.load_from_checkpoint(checkpoint), kind(f"exports/{task}")):
        assert cases.validation_loss(module, task) == pytest.approx(cases.read(f"{task}.json")["loss"], rel=1e-5)


@pytest.mark.parametrize(("task", "file"), [("causal_lm", "documents.jsonl"), ("classification", "examples.jsonl")])
def test_a_checkpoint_still_notices_other_data(task, file):
    Path(file).write_text(Path(file).read_text().replace("ferry", "salt", 1))
    with pytest.raises(metalm.MetalmError, match="Cannot resume: the training data"):
        cases.fit(task)


@pytest.mark.parametrize("name", cases.ORDERS)
def test_settings_give_the_batches_that_they_gave(name):
    task, changes = cases.ORDERS[name]
    expected = cases.read("orders.json")[name]
    data = cases.data_module(task, **changes)
    if name == "no metadata":
        data.order = 1  # As in a resumed run. A new one writes a `prefix_start` that has no keys.
    assert cases.digest(data.train_dataloader(max_steps=10**6), expected["tensors"]) == expected["train"]
    assert cases.digest(data.val_dataloader(), expected["tensors"]) == expected["validation"]


def test_a_half_finished_experiment_carries_on_and_accepts_seeds():
    finished = {path: path.read_bytes() for path in Path("runs/study").glob("*/seed-0/result.json")}
    arms = metalm.experiment("experiment.yaml", {"seeds": [0, 1, 2]}).data["arms"]
    expected = cases.read("experiment.json")
    for arm in ("absent", "real"):
        assert len(arms[arm]["loss"]) == 3
        assert arms[arm]["loss"][:2] == pytest.approx([expected[f"{arm}/seed-{seed}"] for seed in (0, 1)], rel=1e-4)
    assert len(finished) == 2
    # The first seed's result.json has `tokens` too, where it counts the validation text.
    assert arms["absent"]["trained_tokens"] > np.mean([curve[-1][0] for curve in arms["absent"]["curves"]])
    assert all(path.read_bytes() == content for path, content in finished.items())


def test_a_finished_run_whose_checkpoints_were_removed_keeps_its_result():
    for folder in Path("runs/study").glob("*/seed-0/checkpoints"):
        shutil.rmtree(folder)
    arms = metalm.experiment("experiment.yaml", {"seeds": [0]}).data["arms"]
    assert arms["real"]["loss"] == pytest.approx([cases.read("experiment.json")["real/seed-0"]])
    assert arms["real"]["curves"] == [cases.read("runs/study/real/seed-0/result.json")["curve"]]
