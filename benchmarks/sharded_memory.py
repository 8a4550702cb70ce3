"""Each rank's peak memory under FSDP on four CPU ranks, as a share of one process's. The target is under 45%.

    python -m benchmarks.sharded_memory

A Llama of 210M weights, stored in bfloat16, is loaded and trained in float32 with AdamW, on rows so short that only
weights, gradients and optimizer state count. A process's private memory is sampled every millisecond, and what it had
after its imports is subtracted. Pages of mapped files are left out: ranks share them, and the kernel may drop them.
Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import lightning as L
import torch
import transformers

import metalm
from benchmarks.saving_memory import resident
from benchmarks.synthetic import documents, word_tokenizer

SHAPE = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 16, "num_attention_heads": 8}
PHASES = ("loading", "training", "saving")


class Peaks(L.Callback):
    def __init__(self) -> None:
        self.bytes = dict.fromkeys(PHASES, 0)
        self._phase = "loading"
        self._before = resident("RssAnon")
        threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self) -> None:
        while True:
            self.bytes[self._phase] = max(self.bytes[self._phase], resident("RssAnon") - self._before)
            time.sleep(0.001)

    def on_fit_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self._phase = "training"

    def on_train_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self._phase = "saving"


def run(folder: Path, devices: int) -> None:
    data = metalm.MetadataDataModule(
        documents(16, 14), tokenizer=word_tokenizer(), seq_len=16, batch_size=1, validation_fraction=0, cache_dir=folder
    )
    # Their imports are not the model's memory.
    metalm.CausalLM(config={"model_type": "llama", **SHAPE, "num_hidden_layers": 0, "vocab_size": 8})
    metalm.ShardedStrategy()
    peaks = Peaks()
    trainer = metalm.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="fsdp" if devices > 1 else "auto",
        max_steps=2,
        default_root_dir=folder,
        run_name=f"run-{devices}",
        callbacks=[peaks, metalm.Checkpoints(sharded=devices > 1)],
        logger=False,
        enable_progress_bar=False,
    )
    with trainer.init_module():
        module = metalm.CausalLM(folder / "model")
    trainer.fit(module, data)
    (folder / f"{devices}-{trainer.global_rank}.json").write_text(json.dumps(peaks.bytes))
    trainer.strategy.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--run-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run_in:
        run(options.run_in, options.ranks)
        return
    with tempfile.TemporaryDirectory() as scratch:
        config = transformers.LlamaConfig(**SHAPE, vocab_size=2048)
        transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(f"{scratch}/model")
        for ranks in (1, options.ranks):
            command = [sys.executable, "-m", "benchmarks.sharded_memory", f"--ranks={ranks}", f"--run-in={scratch}"]
            subprocess.run(command, check=True, env=os.environ | {"MASTER_ADDR": "127.0.0.1"})
        alone = json.loads(Path(scratch, "1-0.json").read_text())
        print(f"| Peak GB | {' | '.join(PHASES)} |\n|---|---|---|---|")
        print(f"| One process | {' | '.join(f'{alone[phase] / 1e9:.2f}' for phase in PHASES)} |")
        for rank in range(options.ranks):
            own = json.loads(Path(scratch, f"{options.ranks}-{rank}.json").read_text())
            cells = [f"{own[phase] / 1e9:.2f} ({own[phase] / alone[phase]:.0%})" for phase in PHASES]
            print(f"| Rank {rank} of {options.ranks} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
