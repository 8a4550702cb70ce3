from pathlib import Path

import pytest

from metalm import experiment
from metalm.experiments.config import ExperimentConfig
from metalm.experiments.training import name_loggers
from tests.metalm.experiments.corpora import documents_file

pytestmark = pytest.mark.usefixtures("unsaved_reports")
RUNS = [("absent", 0), ("real", 0), ("absent", 1), ("real", 1)]


def logger(kind, **options):
    return {"class_path": f"lightning.pytorch.loggers.{kind}", "init_args": options}


@pytest.mark.slow
def test_each_run_has_a_folder_that_names_its_arm_and_seed(tmp_path, gpt2):
    loggers = [logger("CSVLogger", save_dir="csv"), logger("TensorBoardLogger", save_dir="board", name="mine")]
    experiment(documents_file(tmp_path, gpt2), {"trainer.logger": loggers, "trainer.max_steps": 2})
    assert {str(path.parent) for path in Path("csv").rglob("metrics.csv")} == {
        "csv/experiment/absent/seed-0",
        "csv/experiment/real/seed-0",
    }
    assert {str(path.parent) for path in Path("board").rglob("events.*")} == {
        "board/mine/absent/seed-0",
        "board/mine/real/seed-0",
    }


def test_mlflow_gets_a_run_name(tmp_path, gpt2):
    arguments = ["--config", str(documents_file(tmp_path, gpt2)), "--trainer.logger=MLFlowLogger"]
    settings = ExperimentConfig.parse(arguments).base.config.trainer.logger
    name_loggers(settings, "runs/titles/real/seed-3", "real/seed-3")
    assert settings.init_args.run_name == "titles/real/seed-3"


@pytest.mark.slow
def test_each_run_is_its_own_in_weights_and_biases(tmp_path, gpt2, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    wandb = pytest.importorskip("wandb")
    opened = []
    usual = wandb.init

    def init(**options):
        run = usual(**options)
        opened.append((run.name, run.group, run.id))
        return run

    monkeypatch.setattr(wandb, "init", init)
    options = {"trainer.logger": logger("WandbLogger", offline=True), "trainer.max_steps": 2, "seeds": [0, 1]}
    try:
        experiment(documents_file(tmp_path, gpt2), options)
    finally:
        wandb.teardown()
    names, groups, ids = zip(*opened, strict=True)
    assert list(names) == [f"experiment/{arm}/seed-{seed}" for arm, seed in RUNS]
    assert set(groups) == {"experiment/absent", "experiment/real"}
    assert len(set(ids)) == len(list(Path("wandb").glob("offline-run-*"))) == 4
