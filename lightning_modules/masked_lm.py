"""Predicting hidden tokens."""

import math
from pathlib import Path
from typing import Any, ClassVar, Literal

from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn
from torchmetrics import Metric

from datamodules.batches import MaskedBatch
from datamodules.description import DataDescription
from lightning_modules.attention.packed import PackedRunner
from lightning_modules.base import TaskModule
from lightning_modules.loss import TokenLosses, VocabularyLoss
from lightning_modules.metrics import MaskedMetrics
from lightning_modules.models.probes import gather, head_reads, probe_ids, run_head
from lightning_modules.settings import Lora, OptimizerName, ScheduleName, WeightsDtype


class MaskedLM(TaskModule):
    """Any `AutoModelForMaskedLM`, trained on the batches of `MaskedLMDataModule`.

    `forward` takes a batch of [rows, length] and gives `total`, the summed loss, and `each`, the loss of each
    hidden token as [rows, slots].

    Example:
        ```python
        model = metalm.MaskedLM("FacebookAI/roberta-base")
        metalm.Trainer(max_steps=100).fit(model, metalm.MaskedLMDataModule("train.jsonl", seq_len=128))
        ```

    Args:
    """

    task: ClassVar[str] = "masked_lm"
    auto_class: ClassVar[str] = "AutoModelForMaskedLM"

    def __init__(
        self,
        name_or_path: str | Path | nn.Module | None = None,
        *,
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

    def forward(self, batch: MaskedBatch, excluded: tuple[int, ...] = (), *, fill: bool = False) -> Any:
        """The `TokenLosses` of the hidden tokens, with the `excluded` tokens taken out of the softmax.

        With `fill`, the logits of the hidden tokens instead, as [tokens, vocabulary] on the host.
        """
        if fill:
            # The slots of a batch to fill are as many as its columns, and few of them are in use.
            scored = batch.scored.cpu()
            most_in_a_row = max(int(scored.sum(dim=1).max()), 1)
            slots = 8 * math.ceil(most_in_a_row / 8)
            logits = self._logits(batch, batch.columns[:, :slots]).float().cpu()
            return logits[scored[:, :slots]]
        return self._loss(self.model, lambda: self._logits(batch, batch.columns), batch.labels, 0.0, excluded)

    def predict_step(self, batch: MaskedBatch, batch_idx: int) -> dict[int, dict[str, Any]]:
        """By chunk: the likeliest `tokens` for its masks, and their `probabilities`."""
        probabilities, tokens = self(batch, fill=True).softmax(dim=-1).max(dim=-1)
        scored = batch.scored.cpu()
        chunks_per_row = batch.segment_ids.cpu().amax(dim=1)
        chunks_before_row = chunks_per_row.cumsum(0) - chunks_per_row
        chunk_of_slot = chunks_before_row[:, None] + batch.scored_segments.cpu() - 1
        chunk_of_token = chunk_of_slot[scored]
        predictions = {}
        for chunk, example in enumerate(batch.info.examples.tolist()):
            in_chunk = chunk_of_token == chunk
            predictions[example] = {
                "tokens": [self._tokenizer.decode([token]).strip() for token in tokens[in_chunk].tolist()],
                "probabilities": probabilities[in_chunk].tolist(),
            }
        return predictions

    def _setup_run(self, stage: str) -> None:
        if stage == "predict" and self.description:
            self._tokenizer = self.description.load_tokenizer()

    def _logits(self, batch: MaskedBatch, columns: Tensor) -> Tensor:
        if self._head_is_per_token:
            return run_head(self.model, gather(self.keep_hidden(self._hidden_states(batch)), columns))
        return gather(self._run(self.model, batch), columns)

    def _hidden_states(self, batch: MaskedBatch) -> Tensor:
        return self._run(self.model.base_model, batch)

    def _metric(self) -> Metric:
        return MaskedMetrics()

    def _summed_loss(self, batch: MaskedBatch, metric: Metric) -> Tensor:
        losses: TokenLosses = self(batch)
        metric.update(losses.each, losses.correct, batch.scored)
        return losses.total

    def _adapt(self, data: DataDescription) -> None:
        super()._adapt(data)
        model = self.model
        ids = probe_ids(model.device)
        self._head_is_per_token = head_reads(model, column=2, per_token=True)
        self._loss = VocabularyLoss(model, lambda: model(input_ids=ids).logits, self.settings.compile)
        self._loss.is_chunked &= self._head_is_per_token
        self._run = PackedRunner(model, causal=False, compiled=self.settings.compile)

    def _check(self, data: DataDescription) -> None:
        super()._check(data)
        self._run.require_isolation(self.model, data.packed)
