"""G15: a config's identity changes with whatever may change the weights, and with nothing else."""

import json
import shutil
from pathlib import Path

import lightning as L
import pytest

from datamodules.identity import RunIdentity
from datamodules.upgrading import stored_identity
from metalm.run_config import RunConfig
from metalm.runs.identity import config_identity


class Decay(L.Callback):
    def __init__(self, rate: float = 0.1, api_token: str = ""):
        self.rate = rate


def identity(model, *flags, **decay):
    callback = json.dumps({"class_path": f"{__name__}.Decay", "init_args": decay})
    flags = [f"--model.name_or_path={model}", f"--trainer.callbacks+={callback}", *flags]
    return config_identity(RunConfig("fit", flags).config)


def test_a_users_callback_counts_by_its_arguments_and_one_that_only_watches_does_not(gpt2):
    saved = identity(gpt2, api_token="first")
    watching = ["--trainer.callbacks+=metalm.Throughput", "--trainer.callbacks+=LearningRateMonitor"]
    assert saved.diff(identity(gpt2, *watching, "--model.learning_rate=5e-5", api_token="second")) == []
    assert [change.key for change in saved.diff(identity(gpt2, rate=0.2))] == ["trainer.user_callbacks"]


def test_a_models_folder_may_move_but_not_change(gpt2):
    saved = identity(gpt2)
    moved = Path(shutil.copytree(gpt2, "moved"))
    assert saved.diff(identity(moved)) == []
    (moved / "config.json").write_text((moved / "config.json").read_text() + "\n")
    assert [change.key for change in saved.diff(identity(moved))] == ["model.name_or_path"]


def test_two_hub_models_with_one_last_name_differ():
    first, second = (RunIdentity({"model.name_or_path": name, "digest.model": None}) for name in ("a/gpt2", "b/gpt2"))
    assert first.diff(second)


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_a_released_experiments_identity_is_read_with_machine_keys(release):
    record = json.loads(next((Path(__file__).parents[1] / "release" / release).rglob("result.json")).read_text())
    upgraded = stored_identity(record)
    assert not [key for key in upgraded if " " in key]
    assert upgraded["digest.text"] == record["identity"]["training data's text"]
    assert upgraded["step.rows"] == 4
    assert upgraded["data.stages"] == record["identity"].get("data.stages")
