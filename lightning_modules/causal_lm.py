"""Next-token prediction."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torchmetrics import Metric

from datamodules.batches import TokenBatch
from datamodules.description import DataDescription
from datamodules.errors import MetalmError, require_choice
from lightning_modules.base import TaskModule
from lightning_modules.network.branches import BranchingBatch
from lightning_modules.network.head_loss import Head, TokenLosses, find_head, head_loss, logits_loss
from lightning_modules.network.packed import PackedRunner
from lightning_modules.training.metrics import LanguageModelMetrics


class CausalLM(TaskModule):
    """Any `AutoModelForCausalLM`, trained on the batches of `MetadataDataModule`.

    It also takes what every module does: `learning_rate`, `schedule`, `lora` and more. See docs/configuration.md.

    Args:
        loss: `chunked` never builds the full logits. `full` takes them from the model. The result is the same.
    """

    _task: ClassVar[str] = "causal_lm"
    _auto_class: ClassVar[str] = "AutoModelForCausalLM"

    def __init__(
        self, name_or_path: str | Path | None = None, *, loss: Literal["chunked", "full"] = "chunked", **kwargs: Any
    ) -> None:
        require_choice("model.loss", loss, ("chunked", "full"))
        super().__init__(name_or_path, **kwargs)
        self._settings["loss"] = loss
        self._head: Head | None = None

    def forward(self, batch: TokenBatch | BranchingBatch, excluded: tuple[int, ...] = ()) -> TokenLosses:
        """The loss of each position's next token. The `excluded` tokens are taken out of the softmax."""
        if self._head is None:
            return logits_loss(self.runner(self.model, batch), batch.labels, excluded=excluded)
        # Asked for each time, because growing the vocabulary or sharding may replace the layer.
        head = self._head._replace(layer=self.model.get_output_embeddings())
        return head_loss(self.runner(self.model.base_model, batch), head, batch.labels, excluded=excluded)

    def _metric(self, stage: str) -> Metric:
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
        self.runner = PackedRunner(self.model, causal=True, per_chunk=not self._settings["compile"])
        if self._settings["loss"] == "full":
            return
        adapts_head = self._lora and any("head" in name or "embed_out" in name for name in self._lora.targets or ())
        self._head = None if adapts_head else find_head(self.model)
        if self._head is None:
            rank_zero_info(f"The chunked loss cannot reproduce this {config.model_type} head, so full logits are used.")

    def _check(self, data: DataDescription) -> None:
        super()._check(data)
        self.runner.require_isolation(self.model, data.packed)
