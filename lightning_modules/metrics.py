"""Each task's metrics, and the scoreboard that logs them.

They are sums, which stay on the device until they are logged, and do not depend on how the data was batched.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import lightning as L
import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torchmetrics import Metric

from datamodules.errors import Diverged
from lightning_modules import devices
from lightning_modules.devices import needs_fixed_shapes, readable, sum_dtype

_BLEU_COUNTS = 10
_CHRF_COUNTS = 18
STAGES = ("train", "val", "test")
# fp16's scale starts at 2^16 and is halved at each skipped step. After this many, no scale is going to help.
_MOST_SKIPPED = 32


class SumMetric(Metric):
    """Keeps float `sums` and integer `counts`. A subclass adds to them, and makes ratios of them on the host."""

    full_state_update = False
    sums: Tensor
    counts: Tensor

    def __init__(self, sums: int, counts: int) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(sums), dist_reduce_fx="sum")
        self.add_state("counts", torch.zeros(counts, dtype=torch.int64), dist_reduce_fx="sum")

    def add(self, sums: Sequence[Tensor], counts: Sequence[Tensor]) -> None:
        self.sums = self.sums + torch.stack(list(sums)).detach().to(sum_dtype(self.sums.device))
        self.counts = self.counts + torch.stack(list(counts))

    def reset(self) -> None:
        super().reset()
        device = self.sums.device
        if needs_fixed_shapes(device):
            # Sent from the host. Copying the zeros on the device is one more graph, first met at the first logged step.
            self.sums = torch.zeros(self.sums.shape, dtype=self.sums.dtype).to(device)
            self.counts = torch.zeros(self.counts.shape, dtype=self.counts.dtype).to(device)

    def read(self) -> tuple[list[float], list[int]]:
        return self.sums.cpu().tolist(), self.counts.cpu().tolist()


class LanguageModelMetrics(SumMetric):
    """Loss, perplexity and bits per byte over text tokens alone."""

    def __init__(self) -> None:
        super().__init__(sums=1, counts=2)

    def update(self, losses: Tensor, scored: Tensor, text_bytes: Tensor) -> None:
        # Weight instead of index: a boolean index has a data-dependent shape, and XLA would recompile.
        self.add([(losses * scored).sum()], [scored.sum(), text_bytes.sum()])

    def compute(self) -> dict[str, float]:
        (loss,), (tokens, text_bytes) = self.read()
        return language_model_metrics(loss, tokens, text_bytes)


def language_model_metrics(loss: float, tokens: int, size: int) -> dict[str, float]:
    """From a summed loss in nats, its tokens, and their UTF-8 bytes."""
    mean = loss / max(tokens, 1)
    bits_per_byte = loss / math.log(2) / max(size, 1)
    return {"loss": mean, "perplexity": math.exp(min(mean, 80)), "bits_per_byte": bits_per_byte, "tokens": tokens}


class StepCounts(NamedTuple):
    healthy: bool  # Whether every loss and gradient has been finite, but for the gradients of skipped steps.
    steps: int  # The steps before the first with a non-finite loss or gradient.
    skipped: int  # How many of the latest steps, in a row, fp16's scaler left out.


class FiniteSteps(Metric):
    """Counts optimizer steps up to the first with a non-finite loss or gradient, without reading from the device."""

    full_state_update = False
    healthy: Tensor
    steps: Tensor
    skipped: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("healthy", torch.ones(1, dtype=torch.int64), dist_reduce_fx="min")
        self.add_state("steps", torch.zeros(1, dtype=torch.int64), dist_reduce_fx="min")
        self.add_state("skipped", torch.zeros(1, dtype=torch.int64), dist_reduce_fx="max")

    def update(self, value: Tensor, ends_step: bool, may_overflow: bool = False) -> None:
        # Multiply instead of branching, which would read from the device.
        is_finite = value.detach().isfinite()
        if may_overflow:
            self.skipped = (self.skipped + 1) * ~is_finite
        else:
            self.healthy = self.healthy * is_finite
        if ends_step:
            self.steps = self.steps + self.healthy

    def compute(self) -> StepCounts:
        healthy, steps, skipped = (count.cpu().item() for count in (self.healthy, self.steps, self.skipped))
        return StepCounts(bool(healthy), int(steps), int(skipped))


class MaskedMetrics(SumMetric):
    """Loss, perplexity and accuracy over the hidden tokens."""

    def __init__(self) -> None:
        super().__init__(sums=1, counts=2)

    def update(self, losses: Tensor, correct: Tensor, scored: Tensor) -> None:
        self.add([losses.sum()], [scored.sum(), correct.sum()])

    def compute(self) -> dict[str, float]:
        (loss,), (tokens, correct) = self.read()
        mean = loss / max(tokens, 1)
        return {
            "loss": mean,
            "perplexity": math.exp(min(mean, 80)),
            "accuracy": correct / max(tokens, 1),
            "tokens": tokens,
        }


class TargetMetrics(SumMetric):
    """The plain loss for each target token, and sacrebleu's BLEU and chrF with its default settings.

    Both scores are functions of n-gram counts that add up over sentences, so no text is kept or sent between ranks.
    """

    def __init__(self, smoothed: bool) -> None:
        from sacrebleu.metrics import BLEU, CHRF

        # The target tokens, the examples, the exact matches, BLEU's counts and chrF's.
        super().__init__(sums=2, counts=3 + _BLEU_COUNTS + _CHRF_COUNTS)
        self._smoothed = smoothed
        # `force` only silences a warning about text that looks tokenised.
        self._bleu = BLEU(force=True)
        self._chrf = CHRF()

    def update(self, plain: Tensor, smoothed: Tensor, tokens: Tensor) -> None:
        other_counts = [torch.zeros_like(tokens)] * (len(self.counts) - 1)
        self.add([plain, smoothed], [tokens, *other_counts])

    def add_texts(self, outputs: Sequence[str], references: Sequence[str]) -> None:
        counts = np.zeros(len(self.counts), np.int64)
        if references:
            exact = sum(output.strip() == wanted.strip() for output, wanted in zip(outputs, references, strict=True))
            bleu = np.sum(self._bleu._extract_corpus_statistics(outputs, [references]), axis=0)
            chrf = np.sum(self._chrf._extract_corpus_statistics(outputs, [references]), axis=0)
            counts += np.concatenate([[0, len(references), exact], bleu, chrf])
        self.counts = self.counts + torch.from_numpy(counts).to(self.counts.device)

    def compute(self) -> dict[str, float]:
        (plain, smoothed), (tokens, examples, exact, *ngrams) = self.read()
        metrics = {"loss": plain / max(tokens, 1)}
        if self._smoothed:
            metrics["smoothed_loss"] = smoothed / max(tokens, 1)
        if examples:
            metrics["exact_match"] = exact / examples
            metrics["bleu"] = self._bleu._compute_score_from_stats(ngrams[:_BLEU_COUNTS]).score
            metrics["chrf"] = self._chrf._compute_score_from_stats(ngrams[_BLEU_COUNTS:]).score
        return metrics


class ClassMetrics(SumMetric):
    """Accuracy, F1 and Matthews' correlation. F1 is that of the class `positive`, or else the mean over classes."""

    def __init__(self, names: Sequence[str], classes: int, positive: int | None) -> None:
        super().__init__(sums=1, counts=0)
        self._names = names
        self._positive = positive
        # For each class, its true, predicted and right examples.
        self.add_state("counts", torch.zeros(3, classes, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, losses: Tensor, logits: Tensor, labels: Tensor, scored: Tensor) -> None:
        """`logits` are [examples, classes], and the others [examples]."""
        classes = torch.arange(logits.shape[-1], device=logits.device)
        true = (labels[:, None] == classes) & scored[:, None]
        predicted = (logits.argmax(dim=-1)[:, None] == classes) & scored[:, None]
        self.add([losses.sum()], [true.sum(dim=0), predicted.sum(dim=0), (true & predicted).sum(dim=0)])

    def compute(self) -> dict[str, float]:
        (loss,), counts = self.read()
        true, predicted, right = np.array(counts, np.float64)
        total = true.sum()
        seen = true + predicted > 0
        f1 = 2 * right / np.maximum(true + predicted, 1)
        spread = math.sqrt((total**2 - true @ true) * (total**2 - predicted @ predicted))
        metrics = {
            "accuracy": right.sum() / max(total, 1),
            "f1": f1[seen].sum() / max(seen.sum(), 1) if self._positive is None else f1[self._positive],
            "matthews": (right.sum() * total - true @ predicted) / spread if spread else 0.0,
        }
        return {"loss": loss / max(total, 1)} | {name: float(metrics[name]) for name in self._names}


class LabelSetMetrics(SumMetric):
    """For several labels: the share of examples with exactly theirs, and F1 as the mean over classes and pooled."""

    def __init__(self, names: Sequence[str], classes: int) -> None:
        # The examples, the exact ones, and for each class its true, predicted and right examples.
        super().__init__(sums=1, counts=2 + 3 * classes)
        self._names = names

    def update(self, losses: Tensor, logits: Tensor, labels: Tensor, scored: Tensor) -> None:
        """`logits` and `labels` are [examples, classes], and the others [examples]."""
        true = (labels > 0) & scored[:, None]
        predicted = (logits > 0) & scored[:, None]
        exact = (true == predicted).all(dim=1) & scored
        columns = torch.cat([scored[:, None], exact[:, None], true, predicted, true & predicted], dim=1)
        self.add([losses.sum()], columns.sum(dim=0).unbind())

    def compute(self) -> dict[str, float]:
        (loss,), (examples, exact, *counts) = self.read()
        true, predicted, right = np.array(counts, np.float64).reshape(3, -1)
        either = true + predicted
        metrics = {
            "accuracy": exact / max(examples, 1),
            "f1": (2 * right / np.maximum(either, 1)).sum() / max(np.count_nonzero(either), 1),
            "micro_f1": 2 * right.sum() / max(either.sum(), 1),
        }
        return {"loss": loss / max(examples, 1)} | {name: float(metrics[name]) for name in self._names}


class RegressionMetrics(SumMetric):
    """The mean squared error. The correlations need every prediction, which is kept only if they are named."""

    pairs: list[Tensor] | Tensor

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(sums=1, counts=1)
        self._names = names
        if names:
            self.add_state("pairs", [], dist_reduce_fx="cat")

    def update(self, losses: Tensor, logits: Tensor, labels: Tensor, scored: Tensor) -> None:
        self.add([losses.sum()], [scored.sum()])
        if self._names and isinstance(self.pairs, list):
            self.pairs.append(readable(torch.stack([logits[:, 0].detach(), labels.float(), scored.float()], dim=1)))

    def compute(self) -> dict[str, float]:
        from scipy.stats import rankdata

        (loss,), (count,) = self.read()
        metrics = {"loss": loss / max(count, 1)}
        if not self._names or not count:
            return metrics
        # Joined on the host, where a new length compiles nothing.
        parts = self.pairs if isinstance(self.pairs, list) else [self.pairs]
        rows = torch.cat([part.cpu() for part in parts]).double().numpy()
        _, _, scored = rows.T
        predicted, true, _ = rows[scored > 0].T
        correlations = {"pearson": _pearson(predicted, true), "spearman": _pearson(rankdata(predicted), rankdata(true))}
        return metrics | {name: correlations[name] for name in self._names}


def _pearson(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.corrcoef(one, other)[0, 1]) if one.std() and other.std() else 0.0


class _Tee:
    """Passes each call on to two metrics."""

    def __init__(self, *metrics: Metric) -> None:
        self._metrics = metrics

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: [getattr(metric, method)(*arguments) for metric in self._metrics]


class Scoreboard(nn.Module):
    """A metric for each stage, and a watch for losses and gradients that are not finite."""

    def __init__(self, make_metric: Callable[[], Metric]) -> None:
        super().__init__()
        # `train` is a method of every module, and so cannot be a key.
        self._metrics = nn.ModuleDict({f"{stage}_": make_metric() for stage in STAGES})
        self._finite = FiniteSteps()
        self._sets: dict[str, Metric] = {}  # Named validation sets, during a pass.
        # Stays on the host, outside the module's tree, because copying a metric on XLA would compile a graph.
        self._blank = {"val": make_metric()}
        # None if there has been a batch since they were read.
        self._counts: StepCounts | None = StepCounts(healthy=True, steps=0, skipped=0)
        self._training_device = torch.device("cpu")
        self._first_step = 0
        self._learning_rate = 0.0
        self._gradient_norm: Tensor | None = None

    def __getitem__(self, stage: str) -> Any:
        return self._metrics[f"{stage}_"]

    def __setitem__(self, stage: str, metric: Metric) -> None:
        """`metric` is new, and on the host."""
        self._blank[stage] = metric.clone()
        self._metrics[f"{stage}_"] = metric.to(self._finite.device)

    def start_training(self, step: int) -> None:
        self._first_step = step
        self._finite.reset()
        self._counts = StepCounts(healthy=True, steps=0, skipped=0)
        self._training_device = self._finite.device
        self["train"].reset()

    def start_validation(self, set_names: Sequence[str]) -> None:
        self["val"].reset()  # An interrupted pass leaves its sums.
        self._sets = {name: self._blank["val"].clone().to(self._finite.device) for name in set_names}

    def for_validation(self, set_name: str | None) -> Any:
        """The validation metric. For a named set, what is added to it is added to the set's own too."""
        return _Tee(self["val"], self._sets[set_name]) if set_name in self._sets else self["val"]

    def note_loss(self, loss: Tensor) -> None:
        self._finite.update(loss, ends_step=False)
        self._counts = None

    def note_step(self, learning_rate: float, gradient_norm: Tensor, may_overflow: bool) -> None:
        """Under fp16 an infinite gradient is how the scaler finds its scale, and that step is skipped."""
        self._finite.update(gradient_norm, ends_step=True, may_overflow=may_overflow)
        self._counts = None
        self._learning_rate = learning_rate
        self._gradient_norm = gradient_norm

    def _read_counts(self) -> StepCounts:
        """The counts over all ranks. They are cached, so that one rank alone may export after a fit."""
        if self._counts is None:
            # After an interrupted fit the module is back on the host, whose tensors NCCL does not take.
            if self._finite.device != self._training_device:
                self._finite.to(self._training_device)
            self._counts = self._finite.compute()
        return self._counts

    def require_finite(self) -> None:
        counts = self._read_counts()
        if not counts.healthy:
            raise Diverged(
                f"The loss or its gradient was not finite at step {self._first_step + counts.steps + 1}, so the run "
                "stops, and its checkpoints stay as they were.\n"
                "Lower model.learning_rate, or use bf16-mixed or 32-true precision."
            )
        if counts.skipped >= _MOST_SKIPPED:
            raise Diverged(
                f"The gradient has overflowed fp16 in each of the last {counts.skipped} steps, however the loss was "
                "scaled, so the run stops, and its checkpoints stay as they were.\n"
                "Use bf16-mixed or 32-true precision."
            )

    def end_training(self) -> None:
        self.require_finite()
        counts = self._read_counts()
        if counts.steps > 0 and counts.skipped == counts.steps:
            rank_zero_warn(
                f"The gradient overflowed fp16 in all {counts.steps} steps, so no weight has changed. "
                "Train for longer, or use bf16-mixed or 32-true precision."
            )

    def log_training(self, trainer: L.Trainer) -> None:
        if self._gradient_norm is None:
            return
        self.require_finite()
        metrics = self._take("train")
        metrics["train/learning_rate"] = self._learning_rate
        metrics["train/grad_norm"] = self._gradient_norm.cpu().item()
        log_scalars(trainer, metrics)

    def log_evaluation(self, module: L.LightningModule, stage: str) -> None:
        # Lightning warns of a value that is not synchronised even in a group of one rank.
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        metrics = self._take(stage)
        for set_name, metric in self._sets.items():
            if metric.update_called:
                metrics |= {f"{stage}/{set_name}/{name}": value for name, value in metric.compute().items()}
        self._sets = {}
        for name, value in metrics.items():
            tensor = torch.tensor(value, dtype=devices.sum_dtype(module.device))
            if has_ranks:
                tensor = tensor.to(module.device)
            # Every rank has the same value, and the maximum leaves it exact.
            module.log(name, tensor, reduce_fx="max", sync_dist=has_ranks, batch_size=1)

    def _take(self, stage: str) -> dict[str, float]:
        if not self[stage].update_called:
            return {}  # A subclass has a step of its own.
        metrics = {f"{stage}/{name}": value for name, value in self[stage].compute().items()}
        self[stage].reset()
        return metrics


def ends_step(trainer: L.Trainer, batch_idx: int) -> bool:
    """Whether this batch is the last of its optimizer step."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch


def ends_run(trainer: L.Trainer) -> bool:
    """For `on_train_batch_end`: whether the run has reached its last step or the end of its last epoch."""
    ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
    return trainer.global_step == trainer.max_steps or ends_last_epoch


def logs_now(trainer: L.Trainer, batch_idx: int) -> bool:
    """For `on_train_batch_end`: whether a step has just ended that should be logged. The last one always is."""
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return ends_step(trainer, batch_idx) and every > 0 and (trainer.global_step % every == 0 or ends_run(trainer))


def log_scalars(trainer: L.Trainer, values: Mapping[str, float]) -> None:
    """`LightningModule.log` would send each number to the device and read it back, which XLA has to compile."""
    trainer.callback_metrics.update({name: torch.tensor(float(value)) for name, value in values.items()})
    if "train/loss" in values:
        trainer.progress_bar_metrics["loss"] = values["train/loss"]
    for logger in trainer.loggers:
        logger.log_metrics(dict(values), step=trainer.global_step)
