"""transformers' and TRL's side of the training rows.

A few steps stand for an epoch: they are spread evenly over its batches by size, and are credited with the epoch's mean
useful tokens per step. Batches are made before the clock starts, which favours the peers.
"""

from typing import Any

import numpy as np
import torch
import transformers as hf

from benchmarks.suite.measure import Bench, Result, corpus, lines, now

DOCUMENTS = 200
TRANSLATE = "translate English to German: "
LENGTH = 512
_EXAMPLES = 6400


class _Timer(hf.TrainerCallback):
    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(now(self.bench))


def arguments(bench: Bench, kind: Any, batch_size: int, steps: int, **more: Any) -> Any:
    return kind(
        output_dir=str(bench.scratch / "peer"),
        per_device_train_batch_size=batch_size,
        max_steps=1 + steps,
        optim="adamw_torch_fused",
        use_cpu=bench.device == "cpu",
        bf16=bench.precision == "bf16-mixed",
        tf32=True if bench.device == "cuda" else None,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=bench.device == "cuda",
        **more,
    )


def run(bench: Bench, trainer: Any, useful_tokens: int) -> Result:
    batches = sorted(trainer.get_train_dataloader(), key=lambda b: b["input_ids"].numel() + b["labels"].numel())
    steps = trainer.args.max_steps - 1
    chosen = [batches[int(share * len(batches))] for share in (0.5, *((np.arange(steps) + 0.5) / steps))]
    trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(chosen, batch_size=None, collate_fn=dict)
    timer = _Timer(bench)
    trainer.add_callback(timer)
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    return Result(useful_tokens / len(batches) / np.diff(timer.times).mean())


def load(auto: Any, name: str) -> tuple[Any, Any]:
    tokenizer = hf.AutoTokenizer.from_pretrained(name, model_max_length=10**9)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = auto.from_pretrained(name, dtype=torch.float32, use_kernels=False, use_safetensors=True)
    model.config.use_cache = False
    return model, tokenizer


def prefix_of(record: dict[str, Any]) -> str:
    entries = [f"{label}: {record[key]}" for key, label in (("url", "url"), ("title", "Title")) if record[key]]
    return " | ".join(entries) + " ||| "


def _prefixed_chunks(bench: Bench, tokenizer: Any, paragraphs: bool) -> tuple[list[dict[str, list[int]]], int]:
    examples = []
    useful = 0
    for record in corpus(bench, paragraphs, DOCUMENTS):
        prefix, text = tokenizer([prefix_of(record), record["text"]], add_special_tokens=False).input_ids
        prefix = prefix[: LENGTH // 2]
        useful += len(text)
        room = LENGTH - len(prefix)
        for piece in (text[start : start + room] for start in range(0, len(text), room)):
            examples.append({"input_ids": prefix + piece, "labels": [-100] * len(prefix) + piece})
    return examples, useful


def _padding(length: int | None) -> dict[str, Any]:
    return {"padding": "max_length", "max_length": length} if length else {"padding": "longest"}


def causal(bench: Bench, model: str, paragraphs: bool, to_length: bool, same_tokens: bool = False) -> Result:
    """With `same_tokens`, a batch has as many examples as fill four rows on average."""
    network, tokenizer = load(hf.AutoModelForCausalLM, model)
    examples, useful = _prefixed_chunks(bench, tokenizer, paragraphs)
    grouped = {} if to_length else {"train_sampling_strategy": "group_by_length"}
    size = round(4 * LENGTH / np.mean([len(example["input_ids"]) for example in examples])) if same_tokens else 4
    steps = bench.steps * (1 if to_length else 2 if same_tokens else 3)
    settings = arguments(bench, hf.TrainingArguments, size, steps, **grouped)
    collator = hf.DataCollatorForSeq2Seq(tokenizer, **_padding(LENGTH if to_length else None))
    return run(bench, hf.Trainer(network, settings, collator, examples), useful)


def trl_packed(bench: Bench, model: str, paragraphs: bool) -> Result:
    """TRL's default loss is its chunked one."""
    import datasets
    import trl

    datasets.disable_progress_bars()
    network, tokenizer = load(hf.AutoModelForCausalLM, model)
    examples, useful = _prefixed_chunks(bench, tokenizer, paragraphs)
    settings = arguments(
        bench, trl.SFTConfig, 4, bench.steps, packing=True, max_length=LENGTH, activation_checkpointing=False
    )
    trainer = trl.SFTTrainer(
        network, settings, train_dataset=datasets.Dataset.from_list(examples), processing_class=tokenizer
    )
    return run(bench, trainer, useful)


def masked(bench: Bench, model: str) -> Result:
    network, tokenizer = load(hf.AutoModelForMaskedLM, model)
    texts = tokenizer([record["text"] for record in corpus(bench, count=DOCUMENTS)], add_special_tokens=False).input_ids
    examples = [
        {"input_ids": [tokenizer.cls_token_id, *text[start : start + LENGTH - 2], tokenizer.sep_token_id]}
        for text in texts
        for start in range(0, len(text), LENGTH - 2)
    ]
    settings = arguments(bench, hf.TrainingArguments, 4, bench.steps)
    trainer = hf.Trainer(network, settings, hf.DataCollatorForLanguageModeling(tokenizer), examples)
    return run(bench, trainer, sum(map(len, texts)))


def classification(bench: Bench, model: str, length: int | None) -> Result:
    network, tokenizer = load(hf.AutoModelForSequenceClassification, model)
    rows = [
        line.split("\t") for line in (bench.data / "glue/SST-2/train.tsv").read_text().splitlines()[1 : _EXAMPLES + 1]
    ]
    examples = [{**tokenizer(text), "labels": int(label)} for text, label in rows]
    settings = arguments(bench, hf.TrainingArguments, 32, bench.steps * (1 if length else 2))
    trainer = hf.Trainer(network, settings, hf.DataCollatorWithPadding(tokenizer, **_padding(length)), examples)
    return run(bench, trainer, sum(len(example["input_ids"]) - 2 for example in examples))


def translation(bench: Bench, model: str) -> Result:
    network, tokenizer = load(hf.AutoModelForSeq2SeqLM, model)
    pairs = zip(*(lines(bench.data / f"multi30k/train.{side}.gz")[:_EXAMPLES] for side in ("en", "de")), strict=True)
    examples = [tokenizer(TRANSLATE + english, text_target=german) for english, german in pairs]
    settings = arguments(bench, hf.Seq2SeqTrainingArguments, 32, 2 * bench.steps)
    trainer = hf.Seq2SeqTrainer(network, settings, hf.DataCollatorForSeq2Seq(tokenizer, network), examples)
    return run(bench, trainer, sum(len(example["input_ids"]) + len(example["labels"]) - 2 for example in examples))
