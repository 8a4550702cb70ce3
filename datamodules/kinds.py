"""The kinds of token in a row."""

import enum


class Kind(enum.IntEnum):
    """What a position in a row holds."""

    PADDING = 0
    BOS = 1
    PREFIX = 2
    TAG = 3
    TEXT = 4
    SUFFIX = 5
    EOS = 6
    CONTEXT = 7  # A chat template's tokens, the turns that are not trained on, and sentinels.
