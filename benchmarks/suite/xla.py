"""100 steps on XLA's CPU backend: fixed shapes beside stock Lightning padded to the longest.

It runs in the environment that `make test-xla` builds. The model is small, so compiling dominates.
"""

import json
import logging
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.suite.measure import Bench, Result, corpus

PYTHON = Path(".venv-xla/bin/python")
_ENVIRONMENT = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v4-8"}
_CONFIG = {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 128, "vocab_size": 1024}
_STEPS, _LENGTH, _ROWS = 100, 128, 4


def contender(bench: Bench, ours: bool) -> Result:
    command = [str(PYTHON), "-m", "benchmarks.suite.xla", str(bench.data), str(bench.scratch), str(int(ours))]
    done = subprocess.run(command, env=os.environ | _ENVIRONMENT, stdout=subprocess.PIPE, text=True, check=True)
    return Result(*json.loads(done.stdout.splitlines()[-1]))


def _fit(bench: Bench, ours: bool) -> Result:
    import lightning as L
    import torch
    import transformers as hf

    import metalm
    from benchmarks.suite.measure import peak
    from callbacks.xla_report import XLACounts
    from metalm.experiments.tokenizer import train_tokenizer

    records, folder, tokens = corpus(bench, paragraphs=True, count=100), bench.scratch / "tokenizer", []
    train_tokenizer((record["text"] for record in records), _CONFIG["vocab_size"], folder)
    options: dict[str, Any] = {"devices": 1, "max_steps": _STEPS, "logger": False, "enable_checkpointing": False}
    options |= {"enable_progress_bar": False, "enable_model_summary": False}
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)

    class Stock(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = hf.AutoModelForCausalLM.from_config(
                hf.AutoConfig.for_model(**_CONFIG, bos_token_id=0, eos_token_id=0)
            )

        def training_step(self, batch: Any) -> Any:
            return self.model(**batch, use_cache=False).loss

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), 5e-5)

    class AnyBackend(metalm.PJRTAccelerator):
        def setup(self, trainer: L.Trainer) -> None:
            """Ours insists on our strategy."""

    def collate(examples: list[Any]) -> Any:
        tokens.extend(len(example["input_ids"]) for example in examples)
        return dict(hf.DataCollatorForSeq2Seq(tokenizer)(examples))

    if ours:
        counter = L.pytorch.callbacks.LambdaCallback(
            on_train_batch_start=lambda *a: tokens.append(a[2].info.text_tokens)
        )
        trainer, module = (
            metalm.Trainer(accelerator="xla", callbacks=counter, **options),
            metalm.CausalLM(config=_CONFIG),
        )
        data = metalm.MetadataDataModule(
            records, tokenizer=folder, seq_len=_LENGTH, batch_size=_ROWS, validation_fraction=0, cache_dir=bench.scratch
        )
        data.setup()
    else:
        # Stock Lightning's accelerator counts TPU chips, so ours stands in for it. The strategy is Lightning's.
        strategy = L.pytorch.strategies.SingleDeviceXLAStrategy(device=0)
        trainer, module = L.Trainer(accelerator=AnyBackend(), strategy=strategy, **options), Stock()
        texts = tokenizer([record["text"] for record in records]).input_ids
        pieces = [text[start : start + _LENGTH] for text in texts for start in range(0, len(text), _LENGTH)]
        examples = [{"input_ids": piece, "labels": piece} for piece in pieces]
        data = torch.utils.data.DataLoader(examples, _ROWS, True, generator=torch.manual_seed(0), collate_fn=collate)
    start = time.perf_counter()
    trainer.fit(module, data)
    seconds = time.perf_counter() - start
    return Result(sum(tokens) / seconds, peak(bench), f"{XLACounts.read().compilations} compilations, {seconds:.0f} s")


if __name__ == "__main__":
    logging.disable(logging.INFO)
    print(json.dumps(_fit(Bench(Path(sys.argv[1]), Path(sys.argv[2]), "cpu", "32-true", _STEPS), sys.argv[3] == "1")))
