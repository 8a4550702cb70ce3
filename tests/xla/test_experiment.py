import pytest

import metalm
from metalm.experiments.findings import Findings
from tests.metalm.experiments.corpora import documents_file


def test_an_experiment_that_branches_gives_the_losses_of_the_cpu(tmp_path, gpt2, monkeypatch):
    monkeypatch.setattr(Findings, "save", lambda report, folder: None)
    path = documents_file(tmp_path, gpt2, arms={"url": "real", "cooled": {"data.metadata.cooldown": 0.25}})

    def losses(accelerator):
        arms = metalm.experiment(path, {"name": accelerator, "trainer.accelerator": accelerator}).data["arms"]
        return [arm["loss"][0] for arm in arms.values()]

    assert losses("xla") == pytest.approx(losses("cpu"), abs=1e-3)
    assert (tmp_path / "runs/xla/url/seed-0/forks/step-00000006.ckpt").exists()
