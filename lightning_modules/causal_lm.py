"""Next-token prediction."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any, ClassVar, Literal

from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torchmetrics import Metric

from datamodules.batches import TokenBatch
from datamodules.description import DataDescription
from datamodules.errors import MetalmError, require_choice
from lightning_modules.attention.packed import BranchingBatch, PackedRunner
from lightning_modules.base import TaskModule
from lightning_modules.loss import Head, TokenLosses, find_head, head_loss, is_plain_linear, logits_loss
from lightning_modules.metrics import LanguageModelMetrics
from lightning_modules.models.generation import causal_settings
from lightning_modules.settings import Lora, OptimizerName, ScheduleName, WeightsDtype


class CausalLM(TaskModule):
    """Any `AutoModelForCausalLM`, trained on the batches of `MetadataDataModule`.

    `forward` takes a batch of [rows, length] and gives `total`, the summed loss, and `each`, the loss of each
    position's next token as [rows, length].

    Example:
        ```python
        model = metalm.CausalLM("distilbert/distilgpt2", learning_rate=5e-5)
        data = metalm.MetadataDataModule("train.jsonl", metadata={"keys": ["url"]}, seq_len=128)
        metalm.Trainer(max_steps=100).fit(model, data)
        model.export("exported")
        ```

    Args:
        loss: `chunked` never builds the full logits. `full` takes them from the model. The result is the same.
        generation: Settings of transformers' `GenerationConfig`, for generating and for the export.
    """

    task: ClassVar[str] = "causal_lm"
    auto_class: ClassVar[str] = "AutoModelForCausalLM"
    generates: ClassVar[bool] = True

    def __init__(
        self,
        name_or_path: str | Path | nn.Module | None = None,
        *,
        loss: Literal["chunked", "full"] = "chunked",
        generation: dict[str, Any] | None = None,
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
        require_choice("model.loss", loss, ("chunked", "full"))
        super().__init__(locals())
        self._head: Head | None = None

    def forward(self, batch: TokenBatch | BranchingBatch, excluded: tuple[int, ...] = ()) -> TokenLosses:
        """The loss of each position's next token. The `excluded` tokens are taken out of the softmax."""
        # Asked for each time, because LoRA or sharding may replace the layer.
        layer = self.model.get_output_embeddings()
        if self._head is None or not is_plain_linear(layer):
            return logits_loss(self.runner(self.model, batch), batch.labels, excluded=excluded)
        hidden = self.keep_hidden(self.runner(self.model.base_model, batch))
        head = self._head._replace(layer=layer, compiled=self.settings.compile)
        return head_loss(hidden, head, batch.labels, excluded=excluded)

    def _hidden_states(self, batch: TokenBatch) -> Tensor:
        return self.runner(self.model.base_model, batch)

    def _step_shape(self, batch: TokenBatch) -> Hashable:
        return self.runner.chunk_bounds(batch) if self.runner.packed and isinstance(batch, TokenBatch) else None

    def _generation_settings(self, data: DataDescription) -> dict[str, Any]:
        return causal_settings(self.model, data)

    def _metric(self) -> Metric:
        return LanguageModelMetrics()

    def _summed_loss(self, batch: TokenBatch, metric: Metric) -> Tensor:
        losses = self(batch)
        metric.update(losses.each, batch.scored, batch.text_bytes)
        return losses.total

    def _adapt(self, data: DataDescription) -> None:
        super()._adapt(data)
        config = self.model.config
        if getattr(config, "is_decoder", True) is False and hasattr(self.model.base_model, "encoder"):
            raise MetalmError(f"{config.model_type} sees the tokens it should predict. Train it with metalm.MaskedLM.")
        if getattr(config, "output_router_logits", False):
            raise MetalmError(
                "This model adds a router loss, which metalm does not compute. "
                "To train without it, set model.config.output_router_logits=false."
            )
        self.runner = PackedRunner(self.model, causal=True, compiled=self.settings.compile)
        if self.hparams["loss"] == "full":
            return
        self._head = find_head(self.model)
        if self._head is None:
            rank_zero_info(f"The chunked loss cannot reproduce this {config.model_type} head, so full logits are used.")

    def _check(self, data: DataDescription) -> None:
        super()._check(data)
        self.runner.require_isolation(self.model, data.packed)
