"""The runs that the fixtures in `v2` record. `record_v2.py` and the tests use these, through public names alone."""

import random
from typing import NamedTuple

import metalm
from tests import tiny

STOP_AT = 3
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
# Of about seven documents that are held out, three are scored.
_SPLIT = {"validation_fraction": 0.25, "max_held_out": 3, "seed": 1}
_DOCUMENTS = {"train": "documents.jsonl", "seq_len": 48, "batch_size": 4} | _SPLIT
# The examples have characters that the vocabularies lack, and targets that are longer than `target_len`.
_EXAMPLES = {"train": "examples.jsonl", "seq_len": 32, "batch_size": 2} | _SPLIT
_DRAWN = {"keys": ["title", "html", "source"], "probability": 0.7, "dropout": {"html": 0.3}, "cooldown": 0.25}
_SOURCE = {"metadata": {"keys": ["source"], "probability": 0.8}}
_TARGETS = {"target_template": "{target}", "target_len": 6, "buckets": 2}
_MIXTURE = {
    "train": None,
    "mixture": {
        "logs": {"source": "documents.jsonl", "weight": 3, "where": {"source": "log"}},
        "others": {"source": "others.jsonl", "weight": 1},
    },
    "stages": [{"share": 0.25}, {"share": 0.75, "weights": {"logs": 1, "others": 2}, "metadata": {"probability": 0.5}}],
}


def many_records():
    """More examples than are planned an epoch at a time."""
    rng = random.Random(0)
    return [{"text": f"{' '.join(rng.choices(tiny.WORDS[:12], k=rng.randint(1, 5)))} {n}"} for n in range(70_000)]


class Run(NamedTuple):
    module: str
    model: str
    data_module: str
    data: dict
    length: dict
    lora: dict | None = None


_EPOCHS, _STEPS = {"max_epochs": 2}, {"max_steps": 8}
RUNS = {
    "causal_lm": Run("CausalLM", "gpt2", "MetadataDataModule", _DOCUMENTS | {"metadata": _DRAWN}, _EPOCHS),
    "chat": Run("CausalLM", "chat", "ChatDataModule", _DOCUMENTS | _SOURCE | {"train": "chats.jsonl"}, _STEPS),
    "masked_lm": Run("MaskedLM", "roberta", "MaskedLMDataModule", _DOCUMENTS | {"metadata": _DRAWN}, _STEPS),
    "text_to_text": Run("Seq2SeqLM", "t5", "TextToTextDataModule", _EXAMPLES | _SOURCE | _TARGETS, _STEPS),
    "added_characters": Run(
        "Seq2SeqLM", "t5", "TextToTextDataModule", _EXAMPLES | _SOURCE | _TARGETS | {"add_characters": True}, _STEPS
    ),
    "span_corruption": Run("Seq2SeqLM", "t5", "SpanCorruptionDataModule", _EXAMPLES | _SOURCE, _STEPS),
    "classification": Run("SequenceClassifier", "bert", "ClassificationDataModule", _EXAMPLES | _SOURCE, _STEPS),
    "several_labels": Run(
        "SequenceClassifier",
        "bert",
        "ClassificationDataModule",
        _EXAMPLES | {"label_field": "tags", "multi_label": True},
        _STEPS,
    ),
    "mixture": Run("CausalLM", "gpt2", "MetadataDataModule", _DOCUMENTS | _SOURCE | _MIXTURE, _STEPS),
    "large": Run(
        "CausalLM",
        "gpt2",
        "MetadataDataModule",
        {"train": many_records, "seq_len": 32, "batch_size": 4, "validation_fraction": 0.01, "max_held_out": 20},
        _STEPS,
    ),
    "lora": Run("CausalLM", "gpt2", "MetadataDataModule", _DOCUMENTS | _SOURCE, _STEPS, lora={"rank": 2}),
    # It was saved by two ranks. Its model has no dropout, so one process reaches the same weights.
    "shards": Run("CausalLM", "chat", "MetadataDataModule", _DOCUMENTS | _SOURCE, _STEPS),
}
EXPERIMENT = {
    "name": "study",
    "arms": {"absent": "absent", "real": "real", "cooled": {"data.metadata.cooldown": 0.25}},
    "seeds": [0, 1],
    "curve_points": 2,
    "model": {"name_or_path": "models/gpt2", "learning_rate": 0.01},
    "data": _DOCUMENTS | {"metadata": {"keys": ["title"]}},
    "trainer": {"max_steps": 8} | QUIET,
}


def data_module(name, **changes):
    run = RUNS[name]
    settings = {key: value() if callable(value) else value for key, value in run.data.items()}
    return getattr(metalm, run.data_module)(**{"tokenizer": f"models/{run.model}"} | settings | changes)


def fit(name, *callbacks, ranks=1):
    """The named run `runs/<name>`, which carries on if it has a checkpoint."""
    run = RUNS[name]
    module = getattr(metalm, run.module)(f"models/{run.model}", learning_rate=0.01, lora=run.lora)
    saving = metalm.Checkpoints(every_n_steps=STOP_AT, monitor=None, sharded=ranks > 1)
    devices = {"devices": ranks, "strategy": "fsdp"} if ranks > 1 else {}
    trainer = metalm.Trainer(run_name=name, callbacks=[saving, *callbacks], **run.length, **devices, **QUIET)
    trainer.fit(module, data_module(name, batch_size=run.data["batch_size"] // ranks))
    return module, trainer


def validation_loss(module, name):
    """On a file of its own, whose every character is in the vocabularies, and whose targets are short."""
    file = {"chat": "scored-chats.jsonl"}.get(name, "scored.jsonl")
    data = data_module(name, train=None, mixture=None, stages=None, validation=file, tokenizer=None)
    trainer = metalm.Trainer(enable_checkpointing=False, **QUIET)
    return trainer.validate(module, data, verbose=False)[0]["val/loss"]
