import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

TARGETS = {
    ("gpu_study", "metalm, compiled"): "Trainer, compiled",
    ("GPT-2 124M", "metalm, compiled"): "",
    ("Llama 1B", "metalm"): "Trainer",
    ("Llama 1B", "metalm, compiled, 8 batches a step"): "metalm, compiled",
    ("Llama 1B, packed", "metalm, compiled"): "TRL, padding-free" if importlib.util.find_spec("trl") else "",
}
SWITCHES = {"CUDA graphs", "cuDNN and sdpa", "the lean softmax", "large loss blocks", "fused clipping"}


@pytest.mark.slow
def test_the_gpu_benchmarks_rehearsal_gives_a_figure_for_every_row():
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--steps", "2", "--minutes", "20"]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    _, study, *lines = [line[2:].split(" | ") for line in ran.stdout.splitlines() if line.startswith("| ")]
    assert study[0] == "metadata_study" and re.match(r"\d+ s from the command to the report", study[-1])
    rows = {(shape.rpartition(", ")[0], contender): cells for shape, contender, *cells in lines}
    rates = [float(cells[0].replace(",", "")) for cells in rows.values() if "it needs trl" not in cells[-1]]
    assert len(rates) >= 15 and min(rates) > 0
    assert {row: rows[row][3].partition(" x ")[2] for row in TARGETS} == TARGETS
    assert {contender.partition("without ")[2] for _, contender in rows} == SWITCHES | {""}
