"""Log generated text while training."""

from typing import Any

import lightning as L

from callbacks.generation import Writer
from callbacks.progress import log_text
from datamodules.errors import MetalmError, require_at_least
from datamodules.metadata.config import trained_format
from lightning_modules.causal_lm import CausalLM
from lightning_modules.devices import needs_fixed_shapes
from lightning_modules.metrics import ends_step


class Samples(L.Callback):
    """Write a sample for each set of metadata to TensorBoard. Training is not changed by it.

    Example:
        ```python
        trainer = metalm.Trainer(callbacks=[metalm.Samples([{"url": "https://go.dev/blog/"}, {}], prompt="Today")])
        ```

    Args:
        metadata: The sets of metadata, such as `[{"url": "https://go.dev/blog/"}, {}]`.
        prompt: The text to carry on from or, with conversations, the user's turn.
        every_n_steps: How often. The last step is always sampled.
        max_new_tokens: The longest sample.
    """

    def __init__(
        self, metadata: list[dict[str, Any]], prompt: str = "", every_n_steps: int = 200, max_new_tokens: int = 48
    ) -> None:
        require_at_least("every_n_steps", every_n_steps, 1)
        self.metadata = metadata
        self.prompt = prompt
        self.every_n_steps = every_n_steps
        self.max_new_tokens = max_new_tokens

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        sharded = any(hasattr(weight, "full_tensor") for weight in pl_module.parameters())
        if not isinstance(pl_module, CausalLM) or sharded or needs_fixed_shapes(pl_module.device):
            raise MetalmError(
                "Samples needs a CausalLM that is neither sharded nor on XLA. Use metalm generate afterwards."
            )
        data = trainer.datamodule  # type: ignore[attr-defined]
        template = data.spec.template(data.vocabulary)
        config = trained_format(data.describe().to_dict())
        self._writer = Writer(pl_module.model, data.vocabulary, config, data.seq_len, template)
        for values in self.metadata:  # A wrong key should stop the run now, not hours in.
            self._writer.tokens(values, self.prompt)

    def on_train_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if ends_step(trainer, batch_idx) and trainer.global_step % self.every_n_steps == 0:
            self._log(trainer)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.global_step % self.every_n_steps:
            self._log(trainer)

    def _log(self, trainer: L.Trainer) -> None:
        if not trainer.is_global_zero:
            return
        for number, values in enumerate(self.metadata):
            text = self._writer.write(values, self.prompt, max_new_tokens=self.max_new_tokens)
            between = "\n\n" if self._writer.template else ""
            log_text(trainer, f"samples/{number}", f"{values}\n\n{self.prompt}{between}{text}")
