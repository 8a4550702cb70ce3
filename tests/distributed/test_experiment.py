from functools import partial

import pytest

import metalm
from tests import tiny
from tests.distributed.processes import run_jobs
from tests.metalm.experiments.corpora import documents_file

pytestmark = pytest.mark.slow


def figures(config, overrides):
    data = metalm.experiment(config, overrides).data
    losses = {name: arm["loss"][0] for name, arm in data["arms"].items()}
    return losses | {"task": data["tasks"]["quiz"]["arms"]["cooled"]["bits_per_byte"]["values"][0]}


def test_an_experiment_that_branches_gives_on_two_ranks_what_it_gives_on_one(tmp_path, gpt2):
    quiz = tiny.write_jsonl(tmp_path / "quiz.jsonl", [{"query": "the", "choices": ["ferry", "salt"], "gold": 0}])
    arms = {"url": "real", "cooled": {"data.metadata.cooldown": 0.25}}
    config = str(documents_file(tmp_path, gpt2, arms=arms, tasks={"quiz": quiz}))
    halves = {"name": "two", "trainer.devices": 2, "data.batch_size": 2}
    ranks = run_jobs(tmp_path, {"experiment": partial(figures, config=config, overrides=halves)})["experiment"]
    assert ranks == [pytest.approx(figures(config, {}), abs=1e-3)] * 2
    assert (tmp_path / "runs/two/url/seed-0/forks/step-00000006.ckpt").exists()
