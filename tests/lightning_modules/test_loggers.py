"""`hparams` and figures reach Lightning's loggers."""

import csv
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

from metalm import CausalLM, Checkpoints, Lora
from tests.lightning_modules.runs import small_data
from tests.training import trainer


def fit(gpt2, **options):
    run = trainer(max_steps=1, **options)
    run.fit(CausalLM(gpt2, learning_rate=0.25, lora=Lora(rank=2)), small_data(metadata={"keys": ["url"]}))
    return run


def assert_has_both(hparams):
    assert (hparams["learning_rate"], hparams["lora"]["rank"]) == (0.25, 2)
    assert (hparams["seq_len"], hparams["metadata"]["keys"]) == (64, ["url"])


def test_csv(gpt2):
    folder = fit(gpt2, logger=CSVLogger("logs")).logger.log_dir
    assert_has_both(yaml.safe_load(Path(folder, "hparams.yaml").read_text()))


@pytest.mark.parametrize("make_logger", [lambda: None, lambda: TensorBoardLogger("logs")], ids=["default", "given"])
def test_tensorboard(gpt2, make_logger):
    folder = fit(gpt2, logger=make_logger()).logger.log_dir
    assert_has_both(yaml.safe_load(Path(folder, "hparams.yaml").read_text()))
    content = EventAccumulator(folder).Reload().PluginTagToContent("hparams")[SESSION_START_INFO_TAG]
    shown = parse_session_start_info_plugin_data(content).hparams
    assert (shown["learning_rate"].number_value, shown["lora/rank"].number_value) == (0.25, 2)
    assert (shown["seq_len"].number_value, shown["metadata/keys"].string_value) == (64, "['url']")


@pytest.mark.slow
def test_wandb_offline(gpt2, monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    logger = WandbLogger(offline=True, save_dir=tmp_path)
    try:
        run = fit(gpt2, logger=logger)
        assert_has_both(logger.experiment.config.as_dict())
        assert logger.experiment.summary["train/loss"] == pytest.approx(run.callback_metrics["train/loss"].item())
    finally:
        wandb.finish()
        wandb.teardown()


@pytest.mark.parametrize("run_name", ["named", None])
def test_resuming_keeps_a_csv_loggers_rows(gpt2, run_name):
    path = None
    for steps in (2, 4):
        saving = Checkpoints(monitor=None)
        options = {"enable_checkpointing": True, "callbacks": saving, "run_name": run_name, "log_every_n_steps": 1}
        run = trainer(max_steps=steps, logger=CSVLogger("logs", version=0), **options)
        run.fit(CausalLM(gpt2), small_data(), ckpt_path=None if run_name else path)
        path = saving.last_model_path
    with open("logs/lightning_logs/version_0/metrics.csv") as file:
        assert [row["step"] for row in csv.DictReader(file) if row["train/loss"]] == ["1", "2", "3", "4"]
