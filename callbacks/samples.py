"""Log generated text while training."""

import contextlib
from collections.abc import Iterator
from typing import Any

import lightning as L
import numpy as np
import torch

from callbacks.generation import Writer
from callbacks.progress import log_text, shows_text
from callbacks.schedule import planned_steps
from datamodules.base import DataModule, evenly_spaced
from datamodules.batches import IGNORE, Kind, Seq2SeqBatch, TokenBatch
from datamodules.batching.loader import Placement
from datamodules.errors import MetalmError, require_at_least
from datamodules.metadata.config import trained_format
from datamodules.store.vocabulary import Vocabulary
from lightning_modules.causal_lm import CausalLM
from lightning_modules.devices import needs_fixed_shapes
from lightning_modules.metrics import ends_step
from lightning_modules.seq2seq_lm import Seq2SeqLM

_PREDICTIONS = 3
_OPENING_TOKENS = 8
_SAMPLE_TOKENS = 32
# The default samples are taken at validations, about ten times in a run and never more often than this.
_LEAST_STEPS_APART = 20
_MOST_SAMPLINGS = 12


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
        if not isinstance(pl_module, CausalLM) or not _can_generate_alone(pl_module):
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


class DefaultSamples(L.Callback):
    """Show in TensorBoard what the model makes of a few fixed validation examples, now and then and at the end."""

    def __init__(self) -> None:
        self._batches: list[Any] = []
        self._steps_apart = _LEAST_STEPS_APART
        self._logged_step: int | None = None

    def on_train_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        self._batches = []
        self._logged_step = None
        data = trainer.datamodule
        is_text_to_text = isinstance(pl_module, Seq2SeqLM) and pl_module.generates_to_evaluate
        if not (is_text_to_text or isinstance(pl_module, CausalLM)) or not isinstance(data, DataModule):
            return
        is_replaced = any(isinstance(callback, Samples) for callback in trainer.callbacks)
        # A compiled model would be compiled again for the shapes of generation.
        if is_replaced or not shows_text(trainer) or not _can_generate_alone(pl_module) or pl_module.hparams["compile"]:
            return
        role = "validation" if data.pipeline.split("validation") else "train"
        examples = np.arange(min(len(data.pipeline.required_split(role)), 1000))
        chosen = evenly_spaced(examples, _PREDICTIONS if is_text_to_text else 1)
        self._batches = list(data.pipeline.evaluation_loader(role, chosen, 1, Placement()))
        self._steps_apart = max((planned_steps(trainer) or 0) // _MOST_SAMPLINGS, _LEAST_STEPS_APART)
        if (planned_steps(trainer) or 0) < self._steps_apart:
            self._logged_step = 0  # So short a run shows only its end.

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._logged_step is None or trainer.global_step >= self._logged_step + self._steps_apart:
            self._log(trainer, pl_module)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._logged_step != trainer.global_step:
            self._log(trainer, pl_module)
        self._batches = []

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self._batches = []

    def _log(self, trainer: Any, module: L.LightningModule) -> None:
        if not self._batches:
            return
        self._logged_step = trainer.global_step
        vocabulary = trainer.datamodule.vocabulary
        batches = [trainer.strategy.batch_to_device(batch) for batch in self._batches]
        with _leaving_no_trace(module), trainer.precision_plugin.forward_context():
            if isinstance(module, CausalLM):
                log_text(trainer, "sample", _continued(module, batches[0], vocabulary))
            else:
                log_text(trainer, "predictions", "\n".join(_predicted(module, each, vocabulary) for each in batches))


def _can_generate_alone(module: L.LightningModule) -> bool:
    """Sharded weights need every rank, and XLA would compile a graph for each length."""
    is_sharded = any(hasattr(weight, "full_tensor") for weight in module.parameters())
    return not (is_sharded or "FSDP" in type(module.trainer.strategy).__name__ or needs_fixed_shapes(module.device))


@contextlib.contextmanager
def _leaving_no_trace(module: L.LightningModule) -> Iterator[None]:
    """Without dropout or gradients. Each layer's mode and the random streams are put back afterwards."""
    modes = {layer: layer.training for layer in module.modules()}
    device = module.device
    accelerators = [] if device.type == "cpu" else [device.index]
    module.eval()
    try:
        with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"), torch.no_grad():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def _continued(module: CausalLM, batch: TokenBatch, vocabulary: Vocabulary) -> str:
    """The model is given the example's metadata and first words or, in a conversation, all up to the first answer."""
    assert module.description is not None
    is_target = (batch.labels[0] != IGNORE) & batch.scored[0]
    given = int(is_target.int().argmax()) + 1
    if module.description.objective != "chat":
        given += min(_OPENING_TOKENS, int(is_target.sum()) // 2)
    prompt = batch.input_ids[:1, :given]
    written = module.model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=True,
        max_new_tokens=max(min(_SAMPLE_TOKENS, module.description.seq_len - given), 1),
        max_length=None,
        pad_token_id=vocabulary.pad_id,
    )
    given_text, written_text = (vocabulary.decode(tokens.tolist()) for tokens in (prompt[0], written[0, given:]))
    return f"Prompt: {given_text}\nSample: {written_text}"


def _predicted(module: L.LightningModule, batch: Seq2SeqBatch, vocabulary: Vocabulary) -> str:
    is_shown = (batch.kinds != Kind.PADDING.value) & (batch.kinds != Kind.EOS.value)
    inputs = [vocabulary.decode(row[shown].tolist()) for row, shown in zip(batch.input_ids, is_shown, strict=True)]
    rows = zip(inputs, batch.references, module(batch, generate=True), strict=False)  # Filler rows have no target.
    return "\n".join(
        f"Input:      {text}\nTarget:     {target}\nPrediction: {output}\n" for text, target, output in rows
    )
