"""Make one example of each paired record, cutting or skipping those that are too long."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from datamodules.encoder import Encoder
from datamodules.examples.building import Block, Tally
from datamodules.store.pairs import lacks_label, stored_text

LongExamples = Literal["cut", "skip"]

LISTED_PLACES = 5


@dataclass(frozen=True, kw_only=True)
class FitPolicy:
    seq_len: int
    special_tokens: int  # Those that the tokenizer puts around an input.
    target_len: int | None = None  # Where the second text has a row of its own.
    target_special_tokens: int = 0
    # The closing tokens that a truncated target goes without. They would teach the model to stop in mid-sentence.
    dropped_after_truncation: int = 0
    long_examples: LongExamples
    skip_empty: bool
    skip_unlabelled: bool = False

    @property
    def affix_cap(self) -> int:
        return (self.seq_len - self.special_tokens) // 2

    def examples(self, block: Block, encoder: Encoder, tally: Tally) -> np.ndarray:
        rows = block.rows
        offsets = block.text["second_offsets"]
        first = rows["stop"].astype(np.int64)
        second = offsets[block.in_text_store + 1] - offsets[block.in_text_store]
        budget = self.seq_len - self.special_tokens - block.affix_budget
        if self.target_len is None:
            rows["stop"], rows["second_length"] = share_budget(first, second, budget)
            rows["bare_length"] = self.special_tokens + rows["stop"] + rows["second_length"]
            is_empty = first + second == 0
        else:
            rows["stop"] = np.minimum(first, budget)
            rows["second_length"] = np.minimum(second, self.target_len - self.target_special_tokens)
            rows["bare_length"] = self.special_tokens + rows["stop"]
            dropped = self.dropped_after_truncation * (rows["second_length"] < second)
            rows["target_length"] = self.target_special_tokens + rows["second_length"] - dropped
            is_empty = (first == 0) | (second == 0)
        rows["text_tokens"] = rows["stop"] + rows["second_length"]
        rows["full_length"] = rows["bare_length"] + block.affix_budget

        is_unlabelled = lacks_label(block.text, block.in_text_store) & self.skip_unlabelled
        is_empty &= self.skip_empty & ~is_unlabelled
        is_usable = ~is_empty & ~is_unlabelled
        is_long = is_usable & (rows["text_tokens"] < first + second)
        reported = {"long_examples": is_long, "empty_examples": is_empty, "unlabelled_examples": is_unlabelled}
        for name, found in reported.items():
            tally.counts[name] += int(found.sum())
            listed = block.in_text_store[found][: LISTED_PLACES - len(tally.places[name])]
            tally.places[name] += [stored_text(block.text, "place", document) for document in listed]
        if self.long_examples == "skip":
            return rows[is_usable & ~is_long]
        return rows[is_usable]


def share_budget(first: np.ndarray, second: np.ndarray, budget: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that each text of a pair keeps. The longer gives way first, as in transformers.

    >>> [kept.tolist() for kept in share_budget(np.array([9, 9, 2]), np.array([2, 8, 3]), np.array([7, 7, 7]))]
    [[5, 4, 2], [2, 3, 3]]
    """
    shorter = np.minimum(np.minimum(first, second), budget // 2)
    longer = np.minimum(np.maximum(first, second), budget - shorter)
    return np.where(first > second, longer, shorter), np.where(first > second, shorter, longer)
