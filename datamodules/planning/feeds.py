"""Feeds give row after row: of one pass over a source, or of several sources in their shares, for ever."""

from collections.abc import Mapping, Sequence
from typing import Any

from datamodules.planning.steps import Weights
from datamodules.planning.windows import Row, SourceWindows, Window


class PassFeed:
    """Every example of a source once. The epoch's rows to spare are spread over its windows as padding."""

    def __init__(self, source: SourceWindows, epoch: int, order: int, state: Mapping[str, Any]) -> None:
        self._source = source
        self._epoch = epoch
        self._order = order
        self._window_number, self._row, self._rows_before = state.get("place", (0, 0, 0))
        self._tokens_before = state.get("tokens_before", 0)
        self._window: Window | None = None

    def take(self) -> Row | None:
        if self._window_number == self._source.count:
            return None
        if self._window is None:
            self._window = self._source.window(self._epoch, self._window_number, self._quota)
        row = self._window.row(self._row)
        self._row += 1
        if self._row == len(self._window):
            self._rows_before += self._row
            self._tokens_before += self._window.full_tokens
            self._window_number += 1
            self._row = 0
            self._window = None
        return row

    def state(self) -> dict[str, Any]:
        return {"place": [self._window_number, self._row, self._rows_before], "tokens_before": self._tokens_before}

    def _quota(self, tokens: int) -> int:
        """The rows left for a window of so many tokens, once those that the later windows may need are set aside."""
        source = self._source
        rows = source.rows_for(0, 0)
        if self._order == 2:
            return rows * (self._window_number + 1) // source.count - self._rows_before
        return rows - self._rows_before - source.rows_for(self._window_number + 1, self._tokens_before + tokens)


class _EndlessSource:
    """A source that starts again, in a new order, when it runs out."""

    def __init__(self, source: SourceWindows, place: Sequence[int]) -> None:
        self._source = source
        self._epoch, self._window_number, self._row = place
        self._window: Window | None = None
        self._next: Row | None = None

    @property
    def place(self) -> list[int]:
        return [self._epoch, self._window_number, self._row]

    def peek(self) -> Row:
        if self._window is None:
            self._window = self._source.window(self._epoch, self._window_number)
        if self._next is None:
            self._next = self._window.row(self._row)
        return self._next

    def take(self) -> Row:
        row = self.peek()
        self._next = None
        self._row += 1
        if self._row == len(self._window or ()):
            windows_done = self._epoch * self._source.count + self._window_number + 1
            self._epoch, self._window_number = divmod(windows_done, self._source.count)
            self._row = 0
            self._window = None
        return row


class MixtureFeed:
    """Worst-case fair weighted queueing (Bennett and Zhang, 1996), with text tokens in place of bytes.

    Of the sources that are not ahead of their share, the one whose next row is due first gives it. So no source is
    ever more than one row's text tokens from its share.
    """

    def __init__(self, sources: Mapping[str, SourceWindows], state: Mapping[str, Any]) -> None:
        places = state.get("places", {})
        self._names = list(sources)
        self._sources = [_EndlessSource(source, places.get(name, (0, 0, 0))) for name, source in sources.items()]
        self.weights: Weights = tuple(state.get("weights", ()))
        self._taken: list[int] = list(state.get("taken", ()))

    def reweigh(self, weights: Weights) -> None:
        """Count the shares from here. Each source carries on where it is."""
        self.weights = weights
        self._taken = [0] * len(weights)

    def take(self) -> Row:
        # The margin is for rounding: one source at least is always within its share.
        total = sum(self._taken) * (1 + 1e-12)
        candidates = []
        for index, (source, weight, taken) in enumerate(zip(self._sources, self.weights, self._taken, strict=True)):
            if weight and taken <= weight * total:
                due = (taken + _cost(source.peek())) / weight
                candidates.append((due, index))
        _, chosen = min(candidates)
        row = self._sources[chosen].take()
        self._taken[chosen] += _cost(row)
        return row

    def state(self) -> dict[str, Any]:
        places = {name: source.place for name, source in zip(self._names, self._sources, strict=True)}
        return {"places": places, "weights": list(self.weights), "taken": list(self._taken)}


def _cost(row: Row) -> int:
    return max(row.text_tokens, 1)
