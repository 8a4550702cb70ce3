import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_gpu_benchmark_gives_a_rate_for_each_contender_in_its_rehearsal():
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--steps", "2"]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    rows = [line.split(" | ") for line in ran.stdout.splitlines() if line.startswith("| ")][1:]
    rates = [float(rate.replace(",", "")) for _, contender, rate, *_ in rows if "Liger" not in contender]
    assert len(rates) == 8 and min(rates) > 0
