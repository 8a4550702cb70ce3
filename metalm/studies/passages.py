"""Passages in which each token carries its change in loss."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from datamodules.batches import Kind
from metalm.evaluation.losses import PASSAGE_TOKENS, Scores

_INCOMPLETE_CHARACTER = "\ufffd"  # What a tokenizer decodes part of a character's bytes to.
_MOST_TOKENS_IN_A_CHARACTER = 4


def passages(data: Any, split: str, own: Sequence[Scores], reference: Sequence[Scores]) -> list[Any]:
    """The chunks that all the scorings kept. A token's gain is its mean loss in `reference`, minus that in `own`."""

    def mean(scorings: Sequence[Scores], chunk: int, position: int) -> float:
        return float(np.mean([scores.passages[chunk][position] for scores in scorings]))

    if data.task not in ("causal_lm", "masked_lm"):
        return []  # What is scored is not the chunk's own tokens.
    kept = [set(scores.passages) for scores in (*own, *reference)]
    found = []
    for chunk in sorted(set.intersection(*kept)):
        gains = {at: mean(reference, chunk, at) - mean(own, chunk, at) for at in own[0].passages[chunk]}
        found.append(_passage(data, split, chunk, gains))
    return found


def _passage(data: Any, split: str, chunk: int, gains: Mapping[int, float]) -> list[tuple[str, Any]]:
    """The start of a chunk as (text, value) spans: a gain in nats, None for unscored text, or "metadata"."""
    assembled = data.pipeline.required_split(split).assemble(np.array([chunk]))
    decode = data.vocabulary.decode
    is_text = assembled.kinds == Kind.TEXT.value
    text_positions = is_text.cumsum() - 1
    is_bos_or_eos = np.isin(assembled.kinds, [Kind.BOS, Kind.EOS])
    shown = np.flatnonzero(~is_bos_or_eos & (text_positions < PASSAGE_TOKENS))
    spans: list[tuple[str, Any]] = []
    pending: list[int] = []  # The indices of the tokens of the next span.
    for index, position in zip(shown.tolist(), text_positions[shown].tolist(), strict=True):
        pending.append(index)
        # Decode with the token before, since some tokenizers drop the space that starts a text.
        ids = assembled.tokens[[pending[0] - 1, *pending]].tolist()
        before = decode(ids[:1])
        text = decode(ids).removeprefix(before)
        if text.endswith(_INCOMPLETE_CHARACTER) and len(pending) < _MOST_TOKENS_IN_A_CHARACTER:
            continue  # A character that takes several tokens is shown once, with the sum of their gains.
        if pending[0] > 1 and before.endswith(_INCOMPLETE_CHARACTER):
            text = decode(ids[1:])
        first_position = position - len(pending) + 1
        scored = [gains[at] for at in range(first_position, position + 1) if at in gains]
        if assembled.kinds[index] == Kind.CONTEXT:
            spans.append((text, None))
        elif not is_text[index]:
            spans.append((text, "metadata"))
        else:
            spans.append((text, sum(scored) if scored else None))
        pending = []
    return spans
