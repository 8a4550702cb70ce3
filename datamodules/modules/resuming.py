"""A data module's part of a checkpoint: where the run is, and what must be the same to carry on from there."""

from collections.abc import Mapping
from typing import Any

from datamodules.errors import MetalmError
from datamodules.planning.run import Run
from datamodules.planning.steps import Cursor
from datamodules.specs.base import ORDER

# Checkpoints of format 1 are from runs without these.
_NOT_IN_FORMAT_1 = {"data.mixture": None, "data.stages": None}


def saved_state(cursor: Cursor, order: int, identity: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "position": [cursor.epoch, cursor.step],
        "cursor": {"steps": cursor.steps, "text_tokens": cursor.text_tokens, "streams": dict(cursor.streams)},
        "order": order,
        "identity": dict(identity),
    }


def saved_order(state: Mapping[str, Any]) -> int:
    order = state.get("order", 1)
    if order > ORDER:
        raise MetalmError(f"Cannot resume: the checkpoint follows data order {order}. Upgrade metalm to resume it.")
    return order


def saved_cursor(state: Mapping[str, Any], run: Run) -> Cursor:
    epoch, step = state["position"]
    if "cursor" not in state:
        return run.cursor_at(epoch, step)
    return Cursor(epoch=epoch, step=step, **state["cursor"])


def require_same_identity(state: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    saved = state["identity"] if "order" in state else _NOT_IN_FORMAT_1 | state["identity"]
    changes = []
    for name in now:
        if name not in saved or saved[name] == now[name]:
            continue
        is_digest = name.startswith("the ")  # Such as "the tokenizer". Its value would tell a reader nothing.
        changes.append(f"{name} changed" if is_digest else f"{name} was {saved[name]!r} and is {now[name]!r}")
    if changes:
        raise MetalmError(
            f"Cannot resume: {'; '.join(changes)}.\n"
            "Undo the change, or start a new run from an export of the checkpoint."
        )
