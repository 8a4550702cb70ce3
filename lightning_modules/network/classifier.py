"""Run a transformers classifier on packed rows, and fit its last layer to the labels."""

import re
from typing import Any

from torch import Tensor, nn

from datamodules.batches import ClassificationBatch
from datamodules.errors import MetalmError
from lightning_modules.network.bypass import gather, head_reads, run_head
from lightning_modules.network.packed import PackedRunner


class ClassifierRunner:
    """Most heads read one token: the first in an encoder, and the last in a decoder. Those can take packed rows."""

    def __init__(self, model: Any, compiled: bool) -> None:
        self.rows: PackedRunner | None = None
        for causal in (False, True):
            if head_reads(model, -1 if causal else 0, per_token=False):
                runner = PackedRunner(model, causal, compiled)
                if runner.isolates:
                    self.rows = runner
                    return

    def require_isolation(self, model: Any, packed: bool) -> None:
        if packed and self.rows is None:
            raise MetalmError(
                f"This {model.config.model_type} classifier takes one example in a row. Set data.rows=buckets."
            )

    def hidden_states(self, model: Any, batch: ClassificationBatch) -> Tensor:
        """The base model's output, as [rows, length, features]."""
        if self.rows is None:
            return model.base_model(**_padded_inputs(model, batch))[0]
        return self.rows(model.base_model, batch, **_token_types(model, batch))

    def __call__(self, model: Any, batch: ClassificationBatch, hidden: Tensor | None) -> Tensor:
        """Logits as [rows, slots, classes]. A head that reads one token needs the `hidden` states."""
        if self.rows is None or hidden is None:
            return model(**_padded_inputs(model, batch)).logits[:, None]
        read = gather(hidden, batch.ends if self.rows.causal else batch.starts)
        return run_head(model, read.flatten(0, 1)[:, None]).view(*batch.scored.shape, -1)


def _token_types(model: Any, batch: ClassificationBatch) -> dict[str, Tensor]:
    return {"token_type_ids": batch.token_type_ids} if getattr(model.config, "type_vocab_size", 0) > 1 else {}


def _padded_inputs(model: Any, batch: ClassificationBatch) -> dict[str, Tensor]:
    """A filler row copies the first: some heads refuse a row without an EOS."""
    filled = batch.scored[:, :1]
    inputs = {"input_ids": batch.input_ids, "attention_mask": (batch.segment_ids > 0).long()}
    inputs |= _token_types(model, batch)
    return {name: rows.where(filled, rows[:1]) for name, rows in inputs.items()}


def label_names(model: Any) -> list[str]:
    return [str(name) for _, name in sorted(model.config.id2label.items())]


def has_own_labels(model: Any) -> bool:
    """Whether someone named the classes. transformers makes up LABEL_0 and so on."""
    return not all(re.fullmatch(r"LABEL_\d+", name) for name in label_names(model))


def set_labels(model: Any, names: list[str], problem_type: str, afresh: bool) -> None:
    """Name the outputs. The last layer is made anew if it is of another size, or if `afresh`."""
    config = model.config
    if afresh or config.num_labels != len(names):
        body = set(model.base_model.modules())
        candidates = [
            (name, layer)
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear) and layer not in body and layer.out_features == config.num_labels
        ]
        name, old = candidates[-1]
        new = nn.Linear(old.in_features, len(names), old.bias is not None, old.weight.device, old.weight.dtype)
        nn.init.normal_(new.weight, std=getattr(config, "initializer_range", 0.02))
        if new.bias is not None:
            nn.init.zeros_(new.bias)
        model.set_submodule(name, new)
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}
    config.problem_type = problem_type
    model.num_labels = len(names)
