"""Text to text, with an encoder and a decoder."""

import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn
from torchmetrics import Metric

from datamodules.batches import IGNORE, Kind, Seq2SeqBatch
from datamodules.description import DataDescription
from datamodules.errors import MetalmError, require_at_least
from datamodules.lightning_internals import attached_trainer
from lightning_modules import devices
from lightning_modules.attention.packed import additive_mask
from lightning_modules.base import TaskModule
from lightning_modules.devices import cut_graph, readable
from lightning_modules.loss import VocabularyLoss
from lightning_modules.metrics import TargetMetrics
from lightning_modules.models.generation import stop_tokens, target_settings
from lightning_modules.models.probes import gather, probe_ids, replaced
from lightning_modules.settings import Lora, OptimizerName, ScheduleName, WeightsDtype

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel

# Their decoders take the position from a tensor. The others read it on the host, so they go without a cache.
_CACHED_TYPES = ("t5", "mt5")
_CHECK_EVERY = 8  # Tokens between checks of whether all rows have finished. Each check waits for the device.
# Settings that `greedy` cannot honour, each with the value at which it does nothing.
_UNSUPPORTED = {
    "num_beams": 1,
    "do_sample": False,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
}


class _Truncated(str):
    """An output that reached the longest length before it had ended."""


class Seq2SeqLM(TaskModule):
    """Any `AutoModelForSeq2SeqLM`, trained on the batches of `TextToTextDataModule` or `SpanCorruptionDataModule`.

    `forward` gives `total`, the summed loss, and `each`, the loss of each target token as [rows, target length].

    Example:
        ```python
        model = metalm.Seq2SeqLM("google-t5/t5-small")
        metalm.Trainer(max_steps=100).fit(model, metalm.TextToTextDataModule("pairs.tsv"))
        ```

    Args:
        label_smoothing: The share of each target that is spread over the vocabulary. `loss` stays the plain loss, and
            `smoothed_loss` is logged beside it.
        generate: Whether validation and testing also generate, for exact match, BLEU and chrF.
        beams: The width of the search. 1 is greedy. It is short for `generation: {num_beams: ...}`.
        generation: Settings of transformers' `GenerationConfig`, for generating and for the export.
    """

    task: ClassVar[str] = "text_to_text"
    auto_class: ClassVar[str] = "AutoModelForSeq2SeqLM"
    generates: ClassVar[bool] = True
    evaluates_loss_only = False  # The Trainer sets it for a pass in which generating would cost too much.

    def __init__(
        self,
        name_or_path: str | Path | nn.Module | None = None,
        *,
        label_smoothing: float = 0.0,
        generate: bool = True,
        beams: int = 1,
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
        if isinstance(label_smoothing, str) or not 0 <= label_smoothing < 1:
            raise MetalmError(f"model.label_smoothing is {label_smoothing!r}. Give a number from 0 to below 1.")
        require_at_least("model.beams", beams, 1)
        if generation and (generation.get("num_return_sequences") or 1) > 1:
            raise MetalmError("Each input is scored by one output. Remove model.generation.num_return_sequences.")
        self._smoothing = label_smoothing
        super().__init__(locals())

    def forward(self, batch: Seq2SeqBatch, excluded: tuple[int, ...] = (), *, generate: bool = False) -> Any:
        """The `TokenLosses` of the targets or, with `generate`, each example's output as text."""
        batch = self._trimmed(batch)
        if generate:
            outputs = [output for part in self._parts(batch) for output in self._generate(part).cpu().tolist()]
            texts = zip(self._decoded(outputs[: len(batch.references)]), outputs, strict=False)
            return [_Truncated(text) if self._is_truncated(output) else text for text, output in texts]
        inputs = self._inputs(batch)
        return self._loss(self.model, lambda: self.model(**inputs).logits, batch.labels, self._smoothing, excluded)

    def _is_truncated(self, output: list[int]) -> bool:
        """Whether the output was stopped by its length. A model may then be forced to end it with EOS."""
        config = self.model.generation_config
        written = output[1:]
        limit = config.max_new_tokens or config.max_length - 1
        if config.forced_eos_token_id is not None:
            written = written[: limit - 1]
        return set(written).isdisjoint(stop_tokens(self.model, None))

    def _decoded(self, outputs: list[list[int]]) -> list[str]:
        """Without special tokens, but for those that the data allows."""
        assert self.description is not None
        allowed = set(self.description.allowed_special)
        if allowed:
            added = self._tokenizer.added_tokens_decoder.items()
            skipped = {index for index, token in added if token.special and token.content not in allowed}
            outputs = [[token for token in output if token not in skipped] for output in outputs]
        return self._tokenizer.batch_decode(
            outputs, skip_special_tokens=not allowed, clean_up_tokenization_spaces=False
        )

    def _inputs(self, batch: Seq2SeqBatch) -> dict[str, Any]:
        targets = batch.target_ids
        mask = self._input_mask(batch)
        start = torch.full_like(targets[:, :1], self.model.generation_config.decoder_start_token_id)
        # The masks are 4D, since transformers would read a 2D one on the host.
        return {
            "input_ids": batch.input_ids,
            "attention_mask": mask,
            "decoder_input_ids": torch.cat([start, targets[:, :-1]], dim=1),
            "decoder_attention_mask": causal_mask(targets.shape[1], mask),
            "use_cache": False,
        }

    def _hidden_states(self, batch: Seq2SeqBatch) -> Tensor:
        return self.model(**self._inputs(batch), output_hidden_states=True).decoder_hidden_states[-1]

    def predict_step(self, batch: Seq2SeqBatch, batch_idx: int) -> dict[int, dict[str, Any]]:
        """By example: the generated `text`, and `truncated` if it reached the longest length without ending."""
        outputs = [
            {"text": str(text), "truncated": True} if isinstance(text, _Truncated) else {"text": text}
            for text in self(batch, generate=True)
        ]
        return dict(zip(batch.info.examples.tolist(), outputs, strict=True))

    def _setup_run(self, stage: str) -> None:
        if str(self.trainer.precision).startswith("16") and "t5" in self.model.config.model_type:
            raise MetalmError("T5's activations overflow in fp16. Set trainer.precision to bf16-mixed or 32-true.")
        generates = self.hparams["generate"] or stage == "predict"
        if generates and devices.needs_fixed_shapes(self.trainer.strategy.root_device):
            require_plain_greedy(self.model.generation_config)

    def _generation_settings(self, data: DataDescription) -> dict[str, Any]:
        tokenizer = self._tokenizer if data == self.description else data.load_tokenizer()
        return target_settings(self.model, data, tokenizer, is_trained=self.trained_on is not None)

    def _trimmed(self, batch: Seq2SeqBatch) -> Seq2SeqBatch:
        """Where a new shape costs nothing, drop the filler rows and the columns that are all padding."""
        if devices.needs_fixed_shapes(self.device):
            return batch
        rows = max(len(batch.references), 1)
        length, target_length = batch.longest
        inputs = {name: getattr(batch, name)[:rows, : max(length, 1)] for name in ("input_ids", "kinds")}
        targets = {name: getattr(batch, name)[:rows, : max(target_length, 1)] for name in ("target_ids", "labels")}
        return batch._replace(**inputs, **targets)

    def _parts(self, batch: Seq2SeqBatch) -> list[Seq2SeqBatch]:
        """Split a batch for generation, so that it keeps to the token budget.

        A bucket is sized by the length of its references, but each output may grow to the whole `target_len`.
        """
        trainer = attached_trainer(self)
        batch_size = getattr(getattr(trainer, "datamodule", None), "batch_size", None)
        data = self.description
        if batch_size is None or data is None or devices.needs_fixed_shapes(self.device) or self._is_sharded:
            return [batch]
        rows, length = batch.input_ids.shape
        target_len = data.target_len or 0
        token_budget = batch_size * (data.seq_len + target_len)
        rows_per_part = max(token_budget // (length + target_len), 1)
        parts = (slice(first, first + rows_per_part) for first in range(0, rows, rows_per_part))
        return [batch._replace(input_ids=batch.input_ids[part], kinds=batch.kinds[part]) for part in parts]

    @property
    def _is_sharded(self) -> bool:
        trainer = attached_trainer(self)
        if trainer is None:
            return False
        return devices.strategy_traits(trainer).shard_weights or "FSDP" in type(trainer.strategy).__name__

    def _input_mask(self, batch: Seq2SeqBatch) -> Tensor:
        dtype = devices.autocast_dtype(self.device, default=self.model.dtype)
        return additive_mask(self._visible(batch), dtype)[:, None, None]

    def _visible(self, batch: Seq2SeqBatch) -> Tensor:
        # A filler row sees its first column: attention to nothing at all can give NaN.
        first = torch.arange(batch.kinds.shape[1], device=self.device) == 0
        return (batch.kinds != Kind.PADDING.value) | first

    def _generate(self, batch: Seq2SeqBatch) -> Tensor:
        if devices.needs_fixed_shapes(self.device):
            mask = self._input_mask(batch)
            fillers = batch.kinds[:, 0] == Kind.PADDING.value
            return greedy(self.model, batch.input_ids, mask, fillers)
        return self.model.generate(
            input_ids=batch.input_ids,
            attention_mask=self._visible(batch).long(),
            use_cache=True,
            # Sharded layers are gathered for each token, so no rank may stop before the others.
            synced_gpus=self._is_sharded,
        )

    def _metric(self) -> Metric:
        return TargetMetrics(smoothed=self._smoothing > 0)

    def _summed_loss(self, batch: Seq2SeqBatch, metric: Metric) -> Tensor:
        losses = self(batch)
        metric.update(losses.each.sum(), losses.total, (batch.labels != IGNORE).sum())
        return losses.total

    @property
    def generates_to_evaluate(self) -> bool:
        is_pretraining = self.description is not None and self.description.objective == "span_corruption"
        return self.hparams["generate"] and not is_pretraining

    def _evaluate(self, batch: Seq2SeqBatch, metric: Any) -> None:
        super()._evaluate(batch, metric)
        if self.generates_to_evaluate and not self.evaluates_loss_only:
            outputs = self(batch, generate=True)
            metric.add_texts(self._spaced(outputs), self._spaced(batch.references))

    def _spaced(self, texts: Sequence[str]) -> Sequence[str]:
        """With one space on each side of the allowed special tokens, since tokenising loses what was there."""
        if self.description is None or not self.description.allowed_special:
            return texts
        alternatives = "|".join(map(re.escape, self.description.allowed_special))
        special = re.compile(f"({alternatives})")
        spaced = []
        for text in texts:
            pieces = [piece.strip() for piece in special.split(text)]
            spaced.append(" ".join(piece for piece in pieces if piece))
        return spaced

    def _adapt(self, data: DataDescription) -> None:
        model = self.model
        config = model.config
        is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        if not is_tied and getattr(config, "scale_decoder_outputs", True) is False:
            config.tie_word_embeddings = False  # As Flan-T5's config was published. transformers sets it on loading.
        super()._adapt(data)
        # A config made by hand has the defaults of someone else's tokenizer, or none.
        if self._opened.is_new and self.settings.name_or_path is None:
            users_config = self.settings.config or {}
            for name in {"pad_token_id", "decoder_start_token_id"} - set(users_config):
                setattr(config, name, data.pad_id)
            config.eos_token_id = users_config.get("eos_token_id", data.eos_id)
        ids = probe_ids(model.device)
        self._loss = VocabularyLoss(
            model, lambda: model(input_ids=ids, decoder_input_ids=ids, use_cache=False).logits, self.settings.compile
        )

    def _check(self, data: DataDescription) -> None:
        super()._check(data)
        positions = getattr(self.model.config, "max_position_embeddings", None)
        if positions and data.target_len and data.target_len > positions:
            raise MetalmError(
                f"data.target_len is {data.target_len}, and the model has {positions} positions. Lower it."
            )
        if data != self.description:
            self._tokenizer = data.load_decoder()


# Greedy decoding in shapes that do not change from token to token. transformers' `generate` grows its tensors with
# each token, and XLA would compile a graph for each length.


def causal_mask(length: int, like: Tensor) -> Tensor:
    places = torch.arange(length, device=like.device)
    return additive_mask(places[:, None] >= places, like.dtype)[None, None]


def require_plain_greedy(generation: "GenerationConfig") -> None:
    for name, idle in _UNSUPPORTED.items():
        if getattr(generation, name, None) not in (None, idle):
            setting = "model.beams" if name == "num_beams" else name
            raise MetalmError(
                f"On XLA, generation is plain greedy search, and cannot honour {setting}. "
                "Unset it in model.generation, or set model.generate=false and score the export on another device."
            )


def greedy(model: "PreTrainedModel", input_ids: Tensor, mask: Tensor, finished: Tensor) -> Tensor:
    """What `model.generate` gives, padded. `mask` is additive, [rows, 1, 1, input length]. `finished` marks fillers."""
    generation = model.generation_config
    length = generation.max_new_tokens or generation.max_length - 1
    pad = generation.pad_token_id
    ends = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    forced = {0: generation.forced_bos_token_id, length - 1: generation.forced_eos_token_id}
    device = input_ids.device
    rows = len(input_ids)
    encoded = model.get_encoder()(input_ids=input_ids, attention_mask=mask)
    places = torch.arange(length + 1, device=device)
    tokens = torch.where(places == 0, generation.decoder_start_token_id, pad).expand(rows, -1).contiguous()
    step = torch.zeros(1, dtype=torch.long, device=device)
    if model.config.model_type in _CACHED_TYPES:
        next_logits = _cached(model, encoded, mask, length)
    else:
        next_logits = _uncached(model, encoded, mask, length)
    cut_graph(device)
    for count in range(1, length + 1):
        chosen = next_logits(tokens[:, :-1], step).argmax(dim=-1)
        for place, token in forced.items():
            if token is not None:
                chosen = torch.where(step == place, token, chosen)
        chosen = torch.where(finished, pad, chosen)
        for end in ends:
            finished = finished | (chosen == end)
        step = step + 1
        tokens = torch.where(places == step, chosen[:, None], tokens)
        all_finished = finished.all()
        cut_graph(device)
        if count % _CHECK_EVERY == 0 and all_finished.cpu():
            break
    return readable(tokens)


def _cached(model: "PreTrainedModel", encoded: Any, mask: Tensor, length: int) -> Callable[[Tensor, Tensor], Tensor]:
    from transformers import DynamicCache, EncoderDecoderCache, StaticCache

    cache = EncoderDecoderCache(StaticCache(model.get_decoder().config, max_cache_len=length), DynamicCache())
    # transformers is renaming this argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def next_logits(tokens: Tensor, step: Tensor) -> Tensor:
        seen = additive_mask(torch.arange(length, device=step.device) <= step, mask.dtype)[None, None, None]
        inputs = {"decoder_input_ids": tokens.index_select(1, step), "decoder_attention_mask": seen, name: cache}
        return model(encoder_outputs=encoded, attention_mask=mask, use_cache=True, **inputs).logits[:, 0]

    return next_logits


def _uncached(model: "PreTrainedModel", encoded: Any, mask: Tensor, length: int) -> Callable[[Tensor, Tensor], Tensor]:
    head = model.get_output_embeddings()
    project = head.forward

    def next_logits(tokens: Tensor, step: Tensor) -> Tensor:
        inputs = {"decoder_input_ids": tokens, "decoder_attention_mask": causal_mask(length, mask)}
        with replaced(head, lambda hidden: project(gather(hidden, step.expand(len(tokens), 1)))):
            return model(encoder_outputs=encoded, attention_mask=mask, use_cache=False, **inputs).logits[:, 0]

    return next_logits
