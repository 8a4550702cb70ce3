"""The runs that the fixtures in `v1` record. Both `record.py` and the tests use these, through public names alone."""

import hashlib
import inspect
import json
from pathlib import Path

import lightning as L
import torch

import metalm

STOP_AT = 3
_DOCUMENTS = {"train": "documents.jsonl", "seq_len": 48, "batch_size": 4, "validation_fraction": 0.2, "seed": 1}
_EXAMPLES = {"train": "examples.jsonl", "seq_len": 32, "batch_size": 2, "validation_fraction": 0.2, "seed": 1}
_DRAWN = {"keys": ["title", "html", "source"], "probability": 0.7, "dropout": {"html": 0.3}, "cooldown": 0.25}
# For each task: the module, the data module and the data's settings.
RUNS = {
    "causal_lm": ("CausalLM", "MetadataDataModule", _DOCUMENTS | {"metadata": _DRAWN | {"train_on": ["html"]}}),
    "masked_lm": ("MaskedLM", "MaskedLMDataModule", _DOCUMENTS | {"metadata": _DRAWN}),
    "text_to_text": (
        "Seq2SeqLM",
        "TextToTextDataModule",
        _EXAMPLES | {"target_template": "{target}", "target_len": 8, "buckets": 2, "metadata": {"keys": ["source"]}},
    ),
    "classification": (
        "SequenceClassifier",
        "ClassificationDataModule",
        _EXAMPLES | {"pair_field": "other", "metadata": {"keys": ["source"], "probability": 0.5}},
    ),
}
# Changes to a task's data, for which only a digest of the first epoch's batches is kept.
ORDERS = {
    **{rows: ("causal_lm", {"rows": rows}) for rows in ("max_length", "buckets", "longest")},
    **{name: ("causal_lm", {"metadata": _DRAWN | {"condition": name}}) for name in ("absent", "noise", "shuffled")},
    "sentences": ("causal_lm", {"long_documents": "sentences", "min_last_chunk": 5, "seq_len": 24}),
    "first": ("causal_lm", {"long_documents": "first", "metadata": {"keys": ["url"], "suffix_keys": ["url"]}}),
    "no metadata": ("causal_lm", {"metadata": {"prefix_start": "Note"}, "seq_len": 9, "min_last_chunk": 3}),
    "matched": ("causal_lm", {"matched_with": [metalm.MetadataConfig(keys=["url", "entity"], announce=True)]}),
    "bad records": ("causal_lm", {"train": ["damaged.jsonl", "documents.jsonl"], "on_bad_record": "skip"}),
    "max documents": ("causal_lm", {"train": ["documents.jsonl", "documents.jsonl"], "max_documents": 30}),
    "whole words": ("masked_lm", {"whole_words": True, "mask_probability": 0.3}),
    "skipped": ("classification", {"long_examples": "skip", "rows": "buckets"}),
    "regression": ("classification", {"label_field": "score", "regression": True}),
}
EXPERIMENT = {
    "name": "study",
    "arms": ["absent", "real"],
    "seeds": [0, 1],
    "curve_points": 2,
    "model": {"name_or_path": "models/causal_lm", "learning_rate": 0.01},
    "data": _DOCUMENTS | {"metadata": {"keys": ["title"]}},
    "trainer": {"max_steps": 6, "accelerator": "cpu", "logger": False, "enable_progress_bar": False},
}


def data_module(task, **changes):
    _, name, settings = RUNS[task]
    return getattr(metalm, name)(tokenizer=f"models/{task}", **settings | changes)


def fit(task, *callbacks):
    """Two epochs of the named run `runs/<task>`, which carries on if it has a checkpoint."""
    module = getattr(metalm, RUNS[task][0])(f"models/{task}", learning_rate=0.01)
    quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    saving = metalm.Checkpoints(every_n_steps=STOP_AT, monitor=None)
    trainer = metalm.Trainer(run_name=task, max_epochs=2, callbacks=[saving, *callbacks], **quiet)
    trainer.fit(module, data_module(task))
    return module


def validation_loss(module, task):
    trainer = metalm.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False)
    return trainer.validate(module, data_module(task), verbose=False)[0]["val/loss"]


def tensors(batch):
    return {name: value.tolist() for name, value in batch._asdict().items() if isinstance(value, torch.Tensor)}


def digest(batches, names):
    """Of the tensors with these names, so that a later release may add others."""
    content = [[tensors(batch)[name] for name in names] for batch in batches]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


class Batches(L.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.seen.append(tensors(batch))


def arguments(thing):
    """Each argument's default and whether it may be positional, with those that `**kwargs` passes to a base."""
    found = {}
    owners = [base for base in thing.__mro__[:-1] if "__init__" in vars(base)] if inspect.isclass(thing) else []
    functions = [owner.__init__ for owner in owners] if inspect.isclass(thing) else [thing]
    for number, function in enumerate(filter(inspect.isfunction, functions)):
        parameters = inspect.signature(function).parameters.values()
        for place, parameter in enumerate(parameters):
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                positional = parameter.kind == parameter.POSITIONAL_OR_KEYWORD and number == 0
                default = "required" if parameter.default is parameter.empty else repr(parameter.default)
                found.setdefault(parameter.name, {"default": default, "position": place if positional else None})
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            break
    return found


def read(path):
    return json.loads(Path(path).read_text())
