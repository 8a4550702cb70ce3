"""Metrics of hidden tokens and of generated text, kept as sums."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_modules.training.metrics import SumMetric

_BLEU_COUNTS = 10
_CHRF_COUNTS = 18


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
        figures = {"loss": plain / max(tokens, 1)}
        if self._smoothed:
            figures["smoothed_loss"] = smoothed / max(tokens, 1)
        if examples:
            figures["exact_match"] = exact / examples
            figures["bleu"] = self._bleu._compute_score_from_stats(ngrams[:_BLEU_COUNTS]).score
            figures["chrf"] = self._chrf._compute_score_from_stats(ngrams[_BLEU_COUNTS:]).score
        return figures
