"""Examples a second in training on SST-2: the recipe `sst2`, which packs, against `sst2_mlu`, which pads to 128.

    python benchmarks/sst2_padding.py SST-2/train.tsv

Both run on one CPU process, one after the other, and their first step is not timed. The padded recipe computes its
padding here, as it does on an MLU or a TPU; on a CPU, metalm would otherwise drop it. The target is a ratio of 6.
"""

import argparse
import time
from typing import Any

import lightning as L

from metalm.run_config import RunConfig


class Stopwatch(L.Callback):
    def __init__(self, computes_padding: bool) -> None:
        self.computes_padding = computes_padding
        self.marks: list[tuple[float, float]] = []
        self.batches: list[Any] = []

    def on_fit_start(self, trainer: L.Trainer, module: Any) -> None:
        if self.computes_padding:
            module._run.rows.per_chunk = False

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.marks.append((time.perf_counter(), time.process_time()))
        self.batches.append(batch.info)


def measure(recipe: str, steps: int, options: list[str]) -> tuple[float, float]:
    """Examples for each second of wall time, and of CPU time."""
    trainer = {"accelerator": "cpu", "devices": 1, "max_steps": steps + 1, "limit_val_batches": 0, "callbacks": []}
    trainer |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    config = RunConfig("fit", ["--config", recipe, *options, *(f"--trainer.{k}={v}" for k, v in trainer.items())])
    runner, watch = config.build("trainer"), Stopwatch(computes_padding=recipe == "sst2_mlu")
    runner.callbacks.append(watch)
    runner.fit(config.build("model"), config.build("data"))
    timed = watch.batches[1:]
    examples = sum(len(info.examples) for info in timed)
    padding = sum(info.padding for info in timed) / sum(info.positions for info in timed)
    wall, cpu = (examples / (last - first) for first, last in zip(watch.marks[0], watch.marks[-1], strict=True))
    print(f"{recipe:<9}{examples:>5} examples, {padding:4.0%} padding: {wall:.2f} a second, {cpu:.2f} a CPU second")
    return wall, cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", help="SST-2's train.tsv")
    parser.add_argument("--model", default="google-bert/bert-base-cased")
    parser.add_argument("--packed_steps", type=int, default=20)
    parser.add_argument("--padded_steps", type=int, default=3)
    parser.add_argument("--padded_batch_size", type=int, default=32)
    arguments = parser.parse_args()
    options = [f"--data.train={arguments.train}", f"--model.name_or_path={arguments.model}"]
    packed = measure("sst2", arguments.packed_steps, options)
    padded = measure("sst2_mlu", arguments.padded_steps, [*options, f"--data.batch_size={arguments.padded_batch_size}"])
    wall, cpu = (fast / slow for fast, slow in zip(packed, padded, strict=True))
    print(f"Packing is {wall:.1f} times as fast by wall time, and {cpu:.1f} times by CPU time.")


if __name__ == "__main__":
    main()
