"""Passages in which each token carries its change in loss."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from datamodules.batches import Kind
from metalm.evaluation.losses import PASSAGE_TOKENS, Scores


def passages(data: Any, split: str, own: Sequence[Scores], reference: Sequence[Scores]) -> list[Any]:
    """The chunks that all the scorings kept. A token's gain is its mean loss in `reference`, less that in `own`."""

    def mean(scorings: Sequence[Scores], chunk: int, position: int) -> float:
        return float(np.mean([scores.passages[chunk][position] for scores in scorings]))

    if data.task not in ("causal_lm", "masked_lm"):
        return []  # What is scored is not the chunk's own tokens.
    found = []
    for chunk in sorted(set.intersection(*(set(scores.passages) for scores in (*own, *reference)))):
        gains = {at: mean(reference, chunk, at) - mean(own, chunk, at) for at in own[0].passages[chunk]}
        found.append(_passage(data, split, chunk, gains))
    return found


def _passage(data: Any, split: str, chunk: int, gains: Mapping[int, float]) -> list[tuple[str, Any]]:
    """The start of a chunk as (text, value) runs: a gain in nats, None for unscored text, or "metadata"."""
    assembled = data.pipeline.required_split(split).assemble(np.array([chunk]))
    decode = data.vocabulary.decode
    is_text = assembled.kinds == Kind.TEXT.value
    shown = np.flatnonzero(~np.isin(assembled.kinds, [Kind.BOS, Kind.EOS]) & (is_text.cumsum() <= PASSAGE_TOKENS))
    runs: list[tuple[str, Any]] = []
    waiting: list[int] = []
    for place, position in zip(shown.tolist(), (is_text.cumsum() - 1)[shown].tolist(), strict=True):
        waiting.append(place)
        # With the token before, since some tokenizers drop the space that starts a text.
        ids = assembled.tokens[[waiting[0] - 1, *waiting]].tolist()
        text = decode(ids).removeprefix(decode(ids[:1]))
        if text.endswith("\ufffd") and len(waiting) < 4:
            continue  # A character that takes several tokens is shown once, with their sum.
        if waiting[0] > 1 and decode(ids[:1]).endswith("\ufffd"):
            text = decode(ids[1:])
        scored = [gains[at] for at in range(position - len(waiting) + 1, position + 1) if at in gains]
        if assembled.kinds[place] == Kind.CONTEXT:
            runs.append((text, None))
        elif not is_text[place]:
            runs.append((text, "metadata"))
        else:
            runs.append((text, sum(scored) if scored else None))
        waiting = []
    return runs
