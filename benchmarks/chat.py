"""The assistant's tokens trained on per second, by metalm and by TRL's SFTTrainer, on the same conversations.

    python benchmarks/chat.py chats.jsonl

Both get the same model, optimizer, precision and tokens a step, and only conversations that fit a row. TRL runs packed,
and padded in batches of similar lengths, without activation checkpointing. The ratio is to the faster of the two.
Without a variable-length attention kernel, TRL's packed conversations can see each other. The target is 1.5.
"""

import json
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import transformers as hf
import trl
from jsonargparse import auto_cli

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import metalm
from benchmarks.suite import ours, peers
from benchmarks.suite.measure import Bench, Result, in_a_new_process


def with_metalm(bench: Bench, model: str, seq_len: int, rows: int) -> Result:
    data = metalm.ChatDataModule(
        bench.data, seq_len=seq_len, batch_size=rows, validation_fraction=0, cache_dir=bench.scratch / "cache"
    )
    return ours.rate(ours.train(bench, metalm.CausalLM(model), data, bench.steps))


def with_trl(bench: Bench, model: str, seq_len: int, rows: int, packing: bool) -> Result:
    """It is given finished labels, so it needs no generation marks, and its preparation is not timed."""
    datasets.disable_progress_bars()
    network, tokenizer = peers.load(hf.AutoModelForCausalLM, model)
    examples = labelled(bench, model, seq_len)
    mean_length = statistics.mean(len(example["input_ids"]) for example in examples)
    settings: dict[str, Any] = {"packing": True} if packing else {"train_sampling_strategy": "group_by_length"}
    size = rows if packing else max(round(rows * seq_len / mean_length), 1)
    arguments = peers.arguments(
        bench, trl.SFTConfig, size, bench.steps, max_length=seq_len, activation_checkpointing=False, **settings
    )
    trainer = trl.SFTTrainer(
        network, arguments, train_dataset=datasets.Dataset.from_list(examples), processing_class=tokenizer
    )
    return peers.run(bench, trainer, sum(label != -100 for example in examples for label in example["labels"]))


def labelled(bench: Bench, model: str, seq_len: int) -> list[dict[str, list[int]]]:
    data = metalm.ChatDataModule(
        bench.data, tokenizer=model, seq_len=seq_len, validation_fraction=0, cache_dir=bench.scratch / "cache"
    )
    split = data.pipeline.required_split("train")
    examples = []
    for index in range(len(split)):
        example = split.assemble([index])
        pairs = zip(example.tokens.tolist(), example.is_target, strict=True)
        labels = [token if is_target else -100 for token, is_target in pairs]
        examples.append({"input_ids": example.tokens.tolist(), "labels": labels})
    return examples


def main(
    conversations: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    seq_len: int = 1024,
    rows: int = 2,
    steps: int = 4,
    rounds: int = 3,
    device: str = "cpu",
    precision: str = "32-true",
) -> None:
    """Print each contender's rate in each round, and the ratio."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        settings = {"tokenizer": model, "seq_len": seq_len, "validation_fraction": 0, "cache_dir": scratch / "cache"}
        data = metalm.ChatDataModule(conversations, long_examples="skip", max_documents=2000, **settings)
        records = data.pipeline.required_split("train").records()
        (scratch / "fitting.jsonl").write_text("".join(json.dumps(dict(each.fields)) + "\n" for each in records))
        bench = Bench(scratch / "fitting.jsonl", scratch, device, precision, steps)

        shape = {"model": model, "seq_len": seq_len, "rows": rows}
        contenders = {
            "metalm": partial(with_metalm, **shape),
            "TRL, packed": partial(with_trl, **shape, packing=True),
            "TRL, padded": partial(with_trl, **shape, packing=False),
        }
        ratios = []
        for _ in range(rounds):
            rates = {name: in_a_new_process(contender, bench).rate for name, contender in contenders.items()}
            print("; ".join(f"{name}: {rate:,.1f} tokens/s" for name, rate in rates.items()), flush=True)
            ratios.append(rates.pop("metalm") / max(rates.values()))
    print(f"metalm over the faster TRL: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    auto_cli(main)
