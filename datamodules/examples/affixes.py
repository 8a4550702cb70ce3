"""The tokens of prefixes and suffixes, and their lengths for any choice of keys."""

from typing import NamedTuple

import numpy as np

from datamodules.encoder import Encoder
from datamodules.metadata.config import MetadataConfig, closing, has_constant_prefix
from datamodules.store.metadata import GLOBAL, LOCAL, split_label


class Shown(NamedTuple):
    """Which metadata each of n examples has."""

    keys: np.ndarray | bool = True  # [n, K]
    any: np.ndarray | bool = True  # [n]: whether it has a prefix that is the same for all.


EVERYTHING = Shown()


class AffixLengths(NamedTuple):
    """For n examples and K keys."""

    entries: np.ndarray  # [n, K]: the tokens that each key gets, after the cap.
    first: np.ndarray  # [n, K]: whether the key opens the prefix or the suffix.
    end: np.ndarray  # [n]: the tokens that close the prefix.
    capped: np.ndarray  # [n]: whether the cap cut anything.

    @property
    def total(self) -> np.ndarray:
        return self.entries.sum(axis=1) + self.end


class Affixes:
    """An entry is a head (separator and label, or an announcement) and a stored value.

    Heads are tokenised both as the first entry and as a later one, so any subset of keys reads naturally.
    The methods take rows of the table of examples, and read their `presence` and `value_lengths`.
    """

    def __init__(self, encoder: Encoder, config: MetadataConfig, cap: int) -> None:
        self.cap = cap
        self.width = len(config.keys)
        self.in_suffix = np.array([key in config.suffix_keys for key in config.keys], bool)
        self._order = np.argsort(self.in_suffix, kind="stable")
        self._announce = config.announce
        # Indexed by the key, then by its presence (MISSING, GLOBAL or LOCAL), then by whether it is the first entry.
        self.heads = [self._heads(key, encoder, config) for key in config.keys]
        lengths = [len(head) for key in self.heads for presence in key for head in presence]
        self._head_lengths = np.array(lengths, np.int64).reshape(self.width, 3, 2)
        self._is_constant = has_constant_prefix(config)
        start = config.prefix_start if self._is_constant else ""
        self.end = np.concatenate(encoder.encode_markup([start, closing(config)]), dtype=np.int64, casting="unsafe")
        self.slack = self._slack()

    def lengths(self, examples: np.ndarray, shown: Shown = EVERYTHING) -> AffixLengths:
        presence = examples["presence"]
        written = shown.keys & ((presence == GLOBAL) | ((presence == LOCAL) & self._announce))
        before = written & ~self.in_suffix
        after = written & self.in_suffix
        opens_prefix = before & (before.cumsum(axis=1) == 1)
        opens_suffix = after & (after.cumsum(axis=1) == 1)
        first = opens_prefix | opens_suffix
        heads = self._head_lengths[np.arange(self.width), presence, first.astype(np.int8)]
        entries = written * (heads + examples["value_lengths"])
        has_prefix = before.any(axis=1) | (self._is_constant & shown.any)
        end = has_prefix * min(len(self.end), self.cap)
        capped = entries.sum(axis=1) + has_prefix * len(self.end) > self.cap
        if capped.any():
            # The end of the prefix survives a cap, so that the model can tell where the text starts.
            reached = np.minimum(entries[:, self._order].cumsum(axis=1), (self.cap - end)[:, None])
            entries[:, self._order] = np.diff(reached, axis=1, prepend=0)
        return AffixLengths(entries, first, end, capped)

    def budget(self, examples: np.ndarray, shown: Shown = EVERYTHING) -> np.ndarray:
        """The tokens to set aside: enough for these keys, and for any subset of them."""
        total = self.lengths(examples, shown).total
        return np.minimum(total + self.slack * (total > 0), self.cap)

    @staticmethod
    def _heads(key: str, encoder: Encoder, config: MetadataConfig) -> list[list[np.ndarray]]:
        start = config.suffix_start if key in config.suffix_keys else config.prefix_start
        label, _ = split_label(key, config)
        announcement = config.announce_markers.get(key, key) if config.announce else ""
        by_presence = ["", label, announcement]
        texts = [opener + name for name in by_presence for opener in (config.separator, start)]
        heads = [np.array(head, np.int64) for head in encoder.encode_markup(texts)]
        return [[as_later, as_first] for as_later, as_first in zip(heads[::2], heads[1::2], strict=True)]

    def _slack(self) -> int:
        """Dropping the first key makes the next one first, and with an odd tokenizer that could be longer."""
        written = [GLOBAL, LOCAL] if self._announce else [GLOBAL]
        heads = self._head_lengths[:, written]
        slack = 0
        for group in (heads[self.in_suffix], heads[~self.in_suffix]):
            if len(group) > 1:
                as_later = group[:, :, 0]
                as_first = group[:, :, 1]
                most_gained = (as_first[1:] - as_later[1:]).max()
                least_dropped = as_first[:-1].min()
                slack += max(0, int(most_gained - least_dropped))
        return slack
