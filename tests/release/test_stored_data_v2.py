"""What commit aef5631 wrote still opens, and its runs carry on with their own tokenizer, hold-out and order."""

from pathlib import Path

import pytest

import metalm
from tests.distributed.processes import needs_fsdp
from tests.release import cases_v2
from tests.release.cases import Batches, read

pytestmark = pytest.mark.usefixtures("v2")
NAMES = [pytest.param(name, marks=[needs_fsdp] if name == "shards" else []) for name in cases_v2.RUNS]


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_resumes_with_the_batches_that_followed_it(name):
    expected = read(f"{name}.json")
    batches = Batches()
    _, trainer = cases_v2.fit(name, batches)
    names = expected["batches"][0].keys()
    assert [{name: batch[name] for name in names} for batch in batches.seen] == expected["batches"]
    assert trainer.callback_metrics["val/loss"].item() == pytest.approx(expected["final_loss"], rel=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_and_an_export_give_their_loss(name):
    kind = getattr(metalm, cases_v2.RUNS[name].module)
    (checkpoint,) = Path(f"runs/{name}/checkpoints").glob("*.ckpt")
    exported = [kind(str(folder)) for folder in Path("exports").glob(name)]
    for module in (kind.load_from_checkpoint(checkpoint), *exported):
        assert cases_v2.validation_loss(module, name) == pytest.approx(read(f"{name}.json")["loss"], rel=1e-5)


@pytest.mark.parametrize(("name", "file"), [("mixture", "others.jsonl"), ("text_to_text", "examples.jsonl")])
def test_a_checkpoint_still_notices_other_data(name, file):
    Path(file).write_text(Path(file).read_text().replace("ferry", "salt"))
    with pytest.raises(metalm.MetalmError, match=r"Cannot resume: .*the training data"):
        cases_v2.fit(name)


def test_a_branched_and_half_finished_experiment_carries_on_and_accepts_seeds():
    finished = {path: path.read_bytes() for path in Path("runs/study").glob("*/*/result.json")}
    arms = metalm.experiment("experiment.yaml", {"seeds": [0, 1, 2]}).data["arms"]
    for arm, expected in read("report.json")["arms"].items():
        assert len(arms[arm]["loss"]) == 3
        assert arms[arm]["loss"][:2] == pytest.approx(expected["loss"], rel=1e-4)
        assert arms[arm]["curves"][0] == expected["curves"][0]
    assert read("runs/study/cooled/seed-1/result.json")["branched"] == {"from": "real", "step": 6}
    assert len(finished) == 4
    assert all(path.read_bytes() == content for path, content in finished.items())
