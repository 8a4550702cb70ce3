"""The recipe for one GPU, made small, with four workers on one simulated card."""

from pathlib import Path

import pytest

from tests import tiny
from tests.cuda.simulation import simulator_environment
from tests.distributed.processes import launch
from tests.metalm.experiments.test_parallel import results

pytestmark = pytest.mark.slow
SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}


def test_gpu_study_with_four_workers_on_one_card_gives_the_serial_results(tmp_path):
    def corpus(name, count, seed):
        records = [record | {"url": f"https://{len(record['text']) % 3}.org"} for record in tiny.records(count, seed)]
        return tiny.write_jsonl(tmp_path / name, records)

    settings = {f"model.config.{name}": value for name, value in SHAPE.items()} | {
        "data.train": corpus("train.jsonl", 80, 0),
        "data.validation": corpus("validation.jsonl", 8, 1),
        "data.seq_len": 64,
        "data.batch_size": 2,
        "model.warmup_steps": 1,
        "model.compile": False,  # The simulator runs no generated kernel.
        "trainer.max_steps": 8,
        "train_tokenizer": 300,
        "curve_points": 1,
        "seeds": [0],
        "threads": 1,
    }
    command = [
        "-m",
        "metalm",
        "experiment",
        "--config=gpu_study",
        *(f"--{name}={value}" for name, value in settings.items()),
    ]
    one_card = simulator_environment() | {"CUDA_VISIBLE_DEVICES": "0"}
    for workers in (1, 4):
        launch(tmp_path, [*command, f"--workers={workers}", f"--name={workers}-workers"], environment=one_card)
    assert results("4-workers") == results("1-workers") != {}
    logs = [path.read_text() for path in Path("runs/4-workers").rglob("output.log")]
    assert len(logs) == 8 and all("Simulated GPU" in log for log in logs)  # Three rates, three arms and two budgets.
    assert all("Steps are replayed" in log and "without CUDA graphs" not in log for log in logs)
