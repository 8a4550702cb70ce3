"""Open a conversation with its metadata. The prefix is tokenised as running text, as a chat template's output is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datamodules.chat.template import ChatTemplate
from datamodules.metadata.config import MetadataConfig, closing
from datamodules.metadata.formats import format_of

NO_KEY = -1


class Opening(NamedTuple):
    """The tokens that stand in place of a conversation's lead."""

    ids: np.ndarray
    in_prefix: np.ndarray
    keys: np.ndarray  # The index of the key whose entry a token is in, or `NO_KEY`.
    in_value: np.ndarray

    def within(self, length: int) -> "Opening":
        """Cut to `length` by dropping the entries' last tokens. The tokens that close the prefix are kept."""
        order = np.lexsort((-np.arange(len(self.ids)), ~self.in_prefix, self.keys == NO_KEY))
        dropped = order[: max(len(self.ids) - length, 0)]
        return Opening(*(np.delete(column, dropped) for column in self))


def opening(
    template: ChatTemplate, config: MetadataConfig, values: Sequence[str | None], lead: Sequence[int], first_word: str
) -> Opening:
    """`values` has each key's value as it is written, or None. The rest is from the encoded conversation."""
    swapped = template.controls.swapped
    text = swapped(template.bos)
    entries = []
    opener = config.prefix_start
    for index, (key, value) in enumerate(zip(config.keys, values, strict=True)):
        if value is None:
            continue
        if key == "timestamp":  # Its month and day follow separators, which may be control tokens.
            value = value.replace(config.separator, swapped(config.separator))
        head = swapped(opener + format_of(key).label(key, config))
        value_start = len(text) + len(head)
        entries.append((index, len(text), value_start, value_start + len(value)))
        text += head + value
        opener = config.separator
    text += swapped(("" if entries else config.prefix_start) + closing(config))
    stop = len(text)
    text += first_word or "".join(template.controls.stand_ins[token] for token in lead[bool(template.bos) :])

    ((ids, ranges),) = template.controls.encode([text])
    token_starts, token_stops = ranges.T
    keys = np.full(len(ids), NO_KEY)
    in_value = np.zeros(len(ids), bool)
    for index, entry_start, value_start, entry_stop in entries:
        keys[(token_stops > entry_start) & (token_starts < entry_stop)] = index
        in_value |= (token_stops > value_start) & (token_starts < entry_stop)
    is_after_bos = np.arange(len(ids)) >= bool(template.bos)
    return Opening(ids, is_after_bos & (token_stops <= stop), keys, in_value)
