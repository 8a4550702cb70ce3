"""Alternate metalm and each peer, each run in a new process, and print a Markdown table of the medians."""

import argparse
import os
import statistics
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from benchmarks.suite.measure import Bench, Result, in_a_new_process


def main() -> None:
    import torch

    from benchmarks.suite import xla
    from benchmarks.suite.rows import ROWS
    from metalm.doctor.environment import find_devices

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with corpus/, html/, glue/ and multi30k/")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), help="rows to run")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender")
    parser.add_argument("--steps", type=int, help="timed steps of a training run: 2 on CPU, 50 on a GPU")
    parser.add_argument("--precision", choices=["32-true", "bf16-mixed"], default="32-true")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "lightning", "transformers", "tokenizers", "trl")
    )
    hardware = ", ".join(found.name for found in find_devices() if found.device_type == device)
    print(f"{hardware}, {torch.get_num_threads()} threads, {options.precision}, {options.rounds} rounds. {packages}\n")
    print("| Row | Contender | Median (range) | Peak GB | metalm's speed | metalm's memory | |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(
            options.data, Path(scratch), device, options.precision, options.steps or (2 if device == "cpu" else 50)
        )
        for name in options.only:
            if name == "xla" and not xla.PYTHON.exists():
                print("| xla | not run: `make test-xla` builds its environment |")
                continue
            row = ROWS[name]
            results: dict[str, list[Result]] = {contender: [] for contender in row.contenders}
            for _ in range(options.rounds):
                for contender, work in row.contenders.items():
                    results[contender].append(in_a_new_process(work, bench))
            print(*_lines(name, row.unit, results), sep="\n", flush=True)


def _lines(name: str, unit: str, results: dict[str, list[Result]]) -> Iterator[str]:
    """A ratio is taken within each round, so that a machine whose speed drifts moves it less."""
    own = next(iter(results.values()))
    for who, runs in results.items():
        speed = _summary([ours.rate / theirs.rate for ours, theirs in zip(own, runs, strict=True)], "x")
        memory = _summary([ours.memory / theirs.memory for ours, theirs in zip(own, runs, strict=True)], "x")
        rate, peak = _summary([run.rate for run in runs], f" {unit}"), statistics.median(run.memory for run in runs)
        cells = [name, who, rate, f"{peak / 1e9:.2f}", *(["", ""] if runs is own else [speed, memory]), runs[-1].remark]
        yield f"| {' | '.join(cells)} |"


def _summary(values: list[float], unit: str) -> str:
    spread = f" ({_number(min(values))} to {_number(max(values))})" if len(values) > 1 else ""
    return _number(statistics.median(values)) + unit + spread


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.{1 if value >= 10 else 2}f}"


if __name__ == "__main__":
    main()
