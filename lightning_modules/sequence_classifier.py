"""A class or a number for a text, or for a pair of texts."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn
from torchmetrics import Metric

from datamodules.batches import ClassificationBatch
from datamodules.description import DataDescription, match_label
from datamodules.errors import MetalmError
from datamodules.lightning_internals import attached_trainer
from lightning_modules.attention.packed import PackedRunner
from lightning_modules.base import TaskModule
from lightning_modules.devices import readable
from lightning_modules.metrics import STAGES, ClassMetrics, LabelSetMetrics, RegressionMetrics
from lightning_modules.models.probes import gather, head_reads, run_head
from lightning_modules.saving.checkpoint import starts_from
from lightning_modules.settings import Lora, OptimizerName, ScheduleName, WeightsDtype

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MULTI_LABEL = "multi_label_classification"


class SequenceClassifier(TaskModule):
    """Any `AutoModelForSequenceClassification`, trained on the batches of `ClassificationDataModule`.

    A model that has named classes keeps them, and the data's labels are matched to them. Any other takes the data's.

    `forward` gives logits as [rows, slots, classes]. A packed row has a slot for each of its examples.

    Example:
        ```python
        model = metalm.SequenceClassifier("google-bert/bert-base-cased")
        metalm.Trainer(max_steps=100).fit(model, metalm.ClassificationDataModule("reviews.csv"))
        ```

    Args:
        new_head: Replace the last layer and its classes, to train a classifier for another task.
    """

    task: ClassVar[str] = "classification"
    auto_class: ClassVar[str] = "AutoModelForSequenceClassification"
    _classes: Tensor  # For each of the data's labels, the model's output.

    def __init__(
        self,
        name_or_path: str | Path | nn.Module | None = None,
        *,
        new_head: bool = False,
        config: dict[str, Any] | None = None,
        pretrained: bool = True,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        optimizer: OptimizerName | OptimizerCallable = "adamw",
        betas: tuple[float, float] | None = None,
        schedule: ScheduleName = "linear",
        warmup_steps: float = 0.05,
        min_lr_ratio: float = 0.0,
        decay_fraction: float = 0.2,
        lr_scheduler: LRSchedulerCallable | None = None,
        lr_scheduler_interval: Literal["epoch", "step"] = "epoch",
        max_grad_norm: float = 1.0,
        activation_checkpointing: bool = False,
        lora: Lora | None = None,
        compile: bool = False,
        weights_dtype: WeightsDtype = "float32",
        save_frozen_weights: bool = True,
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        super().__init__(locals())

    def forward(self, batch: ClassificationBatch) -> Tensor:
        """Logits as [rows, slots, classes], in the order of the model's `id2label`."""
        hidden = self.keep_hidden(self._hidden_states(batch)) if self._run.rows else None
        return self._run(self.model, batch, hidden).float()

    def default_labels(self) -> list[str]:
        """What a data module without training data takes as its classes."""
        settled = self._prepared or (has_own_labels(self.model) and not self.hparams["new_head"])
        return label_names(self.model) if settled and not self._regresses else []

    def predict_step(self, batch: ClassificationBatch, batch_idx: int) -> dict[int, dict[str, Any]]:
        """By example: the `label` and the `probabilities` of all classes, or the `value` of a regression.

        With several labels for an example, `labels` has those whose probability is over a half.
        """
        used = readable(batch.scored.long()).cpu().bool()
        outputs = map(self._output, readable(self(batch)).cpu()[used])
        return dict(zip(batch.info.examples.tolist(), outputs, strict=True))

    def _output(self, logits: Tensor) -> dict[str, Any]:
        names = label_names(self.model)
        if self._regresses:
            return {"value": float(logits[0])}
        if self._is_multi_label:
            labels = [name for name, logit in zip(names, logits, strict=True) if logit > 0]
            return {"labels": labels, "probabilities": dict(zip(names, logits.sigmoid().tolist(), strict=True))}
        probabilities = dict(zip(names, logits.softmax(0).tolist(), strict=True))
        return {"label": names[logits.argmax()], "probabilities": probabilities}

    def _check_checkpoint(self, part: Mapping[str, Any]) -> None:
        saved = part["model_config"]["id2label"]
        now = label_names(self.model)
        names = [saved[index] for index in sorted(saved, key=int)]
        if names != now:
            raise MetalmError(
                f"The checkpoint has the labels {names}, and this run has {now}. Set data.labels to those."
            )

    @property
    def _regresses(self) -> bool:
        return bool(self.model.config.num_labels == 1)

    @property
    def _is_multi_label(self) -> bool:
        return bool(self.model.config.problem_type == _MULTI_LABEL)

    def _metric(self) -> Metric:
        return RegressionMetrics(())  # Until the data says which labels there are.

    def _summed_loss(self, batch: ClassificationBatch, metric: Metric) -> Tensor:
        logits = self(batch)
        losses = self.example_losses(batch, logits).flatten()
        metric.update(losses, logits.flatten(0, 1), self._targets(batch), batch.scored.flatten())
        return losses.sum()

    def example_losses(self, batch: ClassificationBatch, logits: Tensor) -> Tensor:
        """As [rows, slots], and 0 in an empty slot. With several labels, the mean over classes, as in transformers."""
        logits = logits.flatten(0, 1)
        targets = self._targets(batch)
        if self._regresses:
            losses = (logits[:, 0] - targets).square()
        elif self._is_multi_label:
            losses = nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(dim=1)
        else:
            losses = nn.functional.cross_entropy(logits, targets, reduction="none")
        return losses.view_as(batch.scored) * batch.scored

    def _targets(self, batch: ClassificationBatch) -> Tensor:
        """One for each slot, in the order of the model's classes."""
        labels = batch.labels.flatten(0, 1)
        if self._is_multi_label:
            return labels.new_zeros(len(labels), self.model.config.num_labels).index_copy(1, self._classes, labels)
        return labels if self._regresses else self._classes.index_select(0, labels)

    def _adapt(self, data: DataDescription) -> None:
        super()._adapt(data)
        config = self.model.config
        new_head = self.hparams["new_head"]
        if self._is_multi_label and not data.multi_label and not new_head:
            raise MetalmError(
                "This model gives a text several labels, and here each has one. "
                "Set data.multi_label=true, or model.new_head=true."
            )
        names = ["value"] if data.regression else data.label_names
        # An evaluation set may lack some classes, and a trained head must not be thrown away for that.
        trainer = attached_trainer(self)
        is_scoring = trainer is not None and trainer.state.fn != "fit"
        is_trained = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
        scores_trained_head = is_scoring and is_trained
        keeps_labels = has_own_labels(self.model) or (scores_trained_head and len(names) != config.num_labels)
        if scores_trained_head and new_head and set(names) <= set(label_names(self.model)):
            raise MetalmError("model.new_head would replace this trained head with a random one. Set it to false.")
        if (new_head or not keeps_labels) and (data.regression or len(names) > 1):
            # A checkpoint brings a head of its own, and its labels are compared when it is loaded.
            scores_this_head = scores_trained_head and not new_head and not starts_from(self)
            if scores_this_head and data.labels_are_sorted and not _are_indices(names):
                raise MetalmError(
                    f"The model's classes have no names, so nothing says which of {names!s:.300} each one is. "
                    "List them in data.labels, in the model's order."
                )
            set_labels(self.model, names, _problem_type(data), new_head)
        if config.pad_token_id is None:
            config.pad_token_id = data.pad_id  # A decoder's head finds the last token by it.
        self._run = ClassifierRunner(self.model, compiled=self.settings.compile)

    def _check(self, data: DataDescription) -> None:
        super()._check(data)
        self._run.require_isolation(self.model, data.packed)
        head_labels = label_names(self.model)
        exact = {name: index for index, name in enumerate(head_labels)}
        classes = [exact[name] if name in exact else match_label(name, head_labels) for name in data.label_names]
        is_numbered = _are_indices(head_labels) and len(classes) == len(head_labels)
        if None in classes and is_numbered and not data.labels_are_sorted:
            classes = list(range(len(head_labels)))  # The model was trained on the numbers of these names.
        has_labels = data.regression or data.label_names
        is_other_problem = has_labels and data.regression != self._regresses
        labels_share_a_class = len(set(classes)) < len(classes)
        if is_other_problem or None in classes or labels_share_a_class:
            ours = "a number" if self._regresses else head_labels
            theirs = "a number" if data.regression else data.label_names
            raise MetalmError(
                f"The model predicts {ours!s:.300}, and the data has {theirs!s:.300}.\n"
                "Make the labels agree (data.labels, data.regression), or set model.new_head=true to train a new head."
            )
        if data.multi_label != self._is_multi_label:
            raise MetalmError(
                f"The model gives a text {'several labels' if self._is_multi_label else 'one label'}, "
                "and the data does not. Change data.multi_label, or set model.new_head=true to train a new head."
            )
        self.register_buffer("_classes", torch.tensor(classes or [0], device=self.device), persistent=False)
        positive = classes[1] if len(classes) == len(head_labels) == 2 else None
        default_metrics = [] if self._regresses else ["accuracy"]
        for stage in STAGES:
            names = data.metrics if stage != "train" and has_labels else default_metrics
            if self._is_multi_label:
                self.scoreboard[stage] = LabelSetMetrics(names, len(head_labels))
            elif self._regresses:
                self.scoreboard[stage] = RegressionMetrics(names)
            else:
                self.scoreboard[stage] = ClassMetrics(names, len(head_labels), positive)

    def _head_weights(self) -> list[str]:
        body = set(self.model.base_model.parameters())
        return [name for name, weight in self.model.named_parameters() if weight not in body]

    def _hidden_states(self, batch: ClassificationBatch) -> Tensor:
        return self._run.hidden_states(self.model, batch)


def _are_indices(names: list[str]) -> bool:
    return names == [str(index) for index in range(len(names))]


def _problem_type(data: DataDescription) -> str:
    if data.regression:
        return "regression"
    return _MULTI_LABEL if data.multi_label else "single_label_classification"


class ClassifierRunner:
    """Most heads read one token: the first in an encoder, and the last in a decoder. Those can take packed rows."""

    def __init__(self, model: "PreTrainedModel", compiled: bool) -> None:
        self.rows: PackedRunner | None = None
        for causal in (False, True):
            if head_reads(model, -1 if causal else 0, per_token=False):
                runner = PackedRunner(model, causal, compiled)
                if runner.isolates:
                    self.rows = runner
                    return

    def require_isolation(self, model: "PreTrainedModel", packed: bool) -> None:
        if packed and self.rows is None:
            raise MetalmError(
                f"This {model.config.model_type} classifier takes one example in a row. Set data.rows=buckets."
            )

    def hidden_states(self, model: "PreTrainedModel", batch: ClassificationBatch) -> Tensor:
        """The base model's output, as [rows, length, features]."""
        if self.rows is None:
            return model.base_model(**_padded_inputs(model, batch))[0]
        return self.rows(model.base_model, batch, **_token_types(model, batch))

    def __call__(self, model: "PreTrainedModel", batch: ClassificationBatch, hidden: Tensor | None) -> Tensor:
        """Logits as [rows, slots, classes]. A head that reads one token needs the `hidden` states."""
        if self.rows is None or hidden is None:
            return model(**_padded_inputs(model, batch)).logits[:, None]
        read = gather(hidden, batch.ends if self.rows.causal else batch.starts)
        return run_head(model, read.flatten(0, 1)[:, None]).view(*batch.scored.shape, -1)


def _token_types(model: "PreTrainedModel", batch: ClassificationBatch) -> dict[str, Tensor]:
    return {"token_type_ids": batch.token_type_ids} if getattr(model.config, "type_vocab_size", 0) > 1 else {}


def _padded_inputs(model: "PreTrainedModel", batch: ClassificationBatch) -> dict[str, Tensor]:
    """A filler row copies the first: some heads refuse a row without an EOS."""
    filled = batch.scored[:, :1]
    inputs = {"input_ids": batch.input_ids, "attention_mask": (batch.segment_ids > 0).long()}
    inputs |= _token_types(model, batch)
    return {name: rows.where(filled, rows[:1]) for name, rows in inputs.items()}


def label_names(model: "PreTrainedModel") -> list[str]:
    return [str(name) for _, name in sorted(model.config.id2label.items())]


def has_own_labels(model: "PreTrainedModel") -> bool:
    """Whether someone named the classes. transformers makes up LABEL_0 and so on."""
    return not all(re.fullmatch(r"LABEL_\d+", name) for name in label_names(model))


def set_labels(model: "PreTrainedModel", names: list[str], problem_type: str, afresh: bool) -> None:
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
