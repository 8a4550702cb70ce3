"""metalm's side of the training rows: its defaults, through its own Trainer, logging included."""

from typing import Any

import lightning as L

import metalm
from benchmarks.suite.measure import Bench, Result, corpus, now
from benchmarks.suite.peers import DOCUMENTS, TRANSLATE
from callbacks.throughput import flops_per_token


class Timer(L.Callback):
    """The first step is a warm-up."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.tokens = 0
        self.computed = 0

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self.end = now(self.bench)
        if trainer.global_step == 1:
            self.start = self.end
        else:
            self.tokens += batch.info.text_tokens
            self.computed += batch.info.positions - batch.info.padding


def train(bench: Bench, module: Any, data: Any, steps: int) -> Timer:
    timer = Timer(bench)
    trainer = metalm.Trainer(
        accelerator=bench.device,
        devices=1,
        precision=bench.precision,
        max_steps=1 + steps,
        callbacks=timer,
        default_root_dir=bench.scratch,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, data)
    return timer


def rate(timer: Timer) -> Result:
    return Result(timer.tokens / (timer.end - timer.start))


def flop_rate(module: Any, timer: Timer) -> Result:
    """GFLOP/s of the products with weights. The head counts for text tokens alone, since the CPU skips it elsewhere."""
    head = flops_per_token(module.model.get_output_embeddings())
    flops = timer.computed * (flops_per_token(module) - head) + timer.tokens * head
    return Result(flops / (timer.end - timer.start) / 1e9)


def _common(bench: Bench) -> dict[str, Any]:
    return {"cache_dir": bench.scratch / "cache", "validation_fraction": 0}


def causal(bench: Bench, model: str, paragraphs: bool = False, as_flops: bool = False, compile: bool = False) -> Result:
    metadata = metalm.MetadataConfig(keys=["url", "title"])
    data = metalm.MetadataDataModule(
        corpus(bench, paragraphs, DOCUMENTS), batch_size=4, metadata=metadata, **_common(bench)
    )
    module = metalm.CausalLM(model, compile=compile)
    timer = train(bench, module, data, bench.steps)
    return flop_rate(module, timer) if as_flops else rate(timer)


def masked(bench: Bench, model: str) -> Result:
    data = metalm.MaskedLMDataModule(corpus(bench, count=DOCUMENTS), batch_size=4, **_common(bench))
    return rate(train(bench, metalm.MaskedLM(model), data, bench.steps))


def classification(bench: Bench, model: str) -> Result:
    # Four packed rows hold about as many sentences as the peers' batch of 32.
    source = bench.data / "glue/SST-2/train.tsv"
    data = metalm.ClassificationDataModule(
        source, text_field="sentence", rows="packed", seq_len=128, batch_size=4, **_common(bench)
    )
    return rate(train(bench, metalm.SequenceClassifier(model), data, 2 * bench.steps))


def translation(bench: Bench, model: str) -> Result:
    # This token budget gives about as many pairs a step as the peer's batch of 32.
    data = metalm.TextToTextDataModule(
        str(bench.data / "multi30k/train.en.gz"),
        train_target=str(bench.data / "multi30k/train.de.gz"),
        input_template=TRANSLATE + "{text}",
        seq_len=96,
        target_len=96,
        batch_size=8,
        buckets=6,
        **_common(bench),
    )
    return rate(train(bench, metalm.Seq2SeqLM(model), data, 2 * bench.steps))
