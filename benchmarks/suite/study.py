"""The small model of `metadata_study`, from scratch and without metadata, on one thread as the recipe has it.

The loss to reach is what the recipe reaches. A rate that decays to zero gives its best loss at its end, so the peer is
given whole runs: three rates at one length, then other lengths at the best rate until two runs enclose that loss. The
length between them is interpolated, and that run is timed. One function scores both sides' models, off the clock.
"""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
import yaml

import metalm
from benchmarks.suite import kernels, ours, peers
from benchmarks.suite.measure import Bench, Result, corpus, lines, now
from metalm.experiments.tokenizer import train_tokenizer

_RECIPE = yaml.safe_load((Path(__file__).parents[2] / "configs/metadata_study.yaml").read_text())
_MODEL = _RECIPE["model"]["init_args"]
_LENGTH = _RECIPE["data"]["init_args"]["seq_len"]
_ROWS = _RECIPE["data"]["init_args"]["batch_size"]
_STEPS = _RECIPE["trainer"]["max_steps"]
_PEER_RATES = (6e-3, 1.2e-2, 2.4e-2)
_MOST_STEPS = 32 * _STEPS
_SEED = 0


class _Run(NamedTuple):
    steps: int
    learning_rate: float
    loss: float
    seconds: float

    def result(self) -> Result:
        remark = f"loss {self.loss:.3f} in {self.seconds:.0f} s, {self.steps} steps at {self.learning_rate:g}"
        return Result(3600 / self.seconds, remark=remark)


def our_flops(bench: Bench) -> Result:
    module, timer = _train_ours(bench, _STEPS // 3)
    return ours.flop_rate(module, timer)


def matrix_product(bench: Bench, by_onednn: bool = False) -> Result:
    torch.set_num_threads(_RECIPE["threads"])
    return kernels.matrix_product(bench, by_onednn)


def our_time(bench: Bench) -> Result:
    module, timer = _train_ours(bench, _STEPS)
    loss = _validation_loss(bench, module.model)
    (bench.scratch / "study-loss.json").write_text(json.dumps(loss))
    seconds = (timer.end - timer.start) * _STEPS / (_STEPS - 1)  # The timer leaves out the first step.
    return _Run(_STEPS, _MODEL["learning_rate"], loss, seconds).result()


def peer_time(bench: Bench) -> Result:
    found = bench.scratch / "study-peer.json"
    if not found.exists():
        target = json.loads((bench.scratch / "study-loss.json").read_text())
        found.write_text(json.dumps(_shortest_peer_run(bench, target)))
    steps, learning_rate = json.loads(found.read_text())
    return _train_peer(bench, steps, learning_rate).result()


def _shortest_peer_run(bench: Bench, target: float) -> tuple[int, float]:
    """The steps and the learning rate with which the peer reaches the target loss."""
    trials = [_train_peer(bench, 2 * _STEPS, rate) for rate in _PEER_RATES]
    latest = min(trials, key=lambda run: run.loss)
    needs_more = latest.loss > target
    while latest.steps < _MOST_STEPS:
        earlier = latest
        steps = earlier.steps * 2 if needs_more else earlier.steps // 2
        latest = _train_peer(bench, steps, earlier.learning_rate)
        if (latest.loss > target) != needs_more:
            share = (earlier.loss - target) / (earlier.loss - latest.loss)
            return math.ceil(earlier.steps * (latest.steps / earlier.steps) ** share), latest.learning_rate
    raise RuntimeError(f"The peer did not reach a loss of {target:.3f} in {latest.steps} steps.")


def _train_ours(bench: Bench, steps: int) -> tuple[metalm.CausalLM, ours.Timer]:
    torch.set_num_threads(_RECIPE["threads"])
    torch.manual_seed(_SEED)
    data = metalm.MetadataDataModule(
        str(bench.data / "corpus/train.jsonl.gz"),
        tokenizer=str(_tokenizer_folder(bench)),
        seq_len=_LENGTH,
        batch_size=_ROWS,
        validation_fraction=0,
        cache_dir=bench.scratch / "cache",
    )
    module = metalm.CausalLM(**_MODEL)
    return module, ours.train(bench, module, data, steps - 1)


def _train_peer(bench: Bench, steps: int, learning_rate: float) -> _Run:
    torch.set_num_threads(_RECIPE["threads"])
    torch.manual_seed(_SEED)
    config = hf.AutoConfig.for_model(**_MODEL["config"], vocab_size=_RECIPE["train_tokenizer"], use_cache=False)
    network = hf.AutoModelForCausalLM.from_config(config)
    settings = peers.arguments(
        bench,
        hf.TrainingArguments,
        _ROWS,
        steps - 1,
        learning_rate=learning_rate,
        weight_decay=_MODEL["weight_decay"],
        adam_beta2=_MODEL["betas"][1],
        lr_scheduler_type="linear",
        warmup_steps=steps // 20,
    )
    examples = [{"input_ids": row, "labels": row} for row in _rows(bench, "train")]
    trainer = hf.Trainer(network, settings, train_dataset=examples)
    trainer.remove_callback(hf.PrinterCallback)
    start = now(bench)
    trainer.train()
    seconds = now(bench) - start
    return _Run(steps, learning_rate, _validation_loss(bench, network), seconds)


@torch.no_grad()
def _validation_loss(bench: Bench, network: Any) -> float:
    network.to(bench.device).eval()
    rows = _rows(bench, "validation").to(bench.device)
    total = sum(network(input_ids=batch, labels=batch).loss.item() * len(batch) for batch in rows.split(_ROWS))
    return total / len(rows)


def _rows(bench: Bench, split: str) -> torch.Tensor:
    """A split's documents as one stream, cut into [rows, length]. Each row starts with BOS, as metalm's chunks do."""
    path = bench.scratch / f"study-{split}.npy"
    if not path.exists():
        tokenizer = hf.AutoTokenizer.from_pretrained(_tokenizer_folder(bench))
        texts = [json.loads(line)["text"] for line in lines(bench.data / f"corpus/{split}.jsonl.gz")]
        stream = np.concatenate([[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts).input_ids])
        width = _LENGTH - 1
        rows = stream[: len(stream) // width * width].reshape(-1, width)
        np.save(path, np.insert(rows, 0, tokenizer.bos_token_id, axis=1))
    return torch.from_numpy(np.load(path))


def _tokenizer_folder(bench: Bench) -> Path:
    folder = bench.scratch / "study-tokenizer"
    train_tokenizer((record["text"] for record in corpus(bench)), _RECIPE["train_tokenizer"], folder)
    return folder
