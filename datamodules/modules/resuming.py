"""A data module's part of a checkpoint: where the run is, and what must be the same to carry on from there."""

from collections.abc import Mapping
from typing import Any

from datamodules.errors import MetalmError
from datamodules.metadata.config import without_misspellings
from datamodules.planning.run import Run
from datamodules.planning.steps import Cursor
from datamodules.specs.base import ORDER, DataSpec

# Checkpoints of format 1 are from runs without these.
_NOT_IN_FORMAT_1 = {"data.mixture": None, "data.stages": None}


def saved_state(cursor: Cursor, spec: DataSpec, identity: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: getattr(spec, name) for name in spec.kept_on_resume}
    return {
        "position": [cursor.epoch, cursor.step],
        "cursor": {"steps": cursor.steps, "text_tokens": cursor.text_tokens, "streams": dict(cursor.streams)},
        "order": spec.order,
        **({"kept": kept} if kept else {}),
        "identity": dict(identity),
    }


def settled_settings(state: Mapping[str, Any]) -> dict[str, Any]:
    """The spec's fields that the saved run settled when it began."""
    order = state.get("order", 1)
    if order > ORDER:
        raise MetalmError(f"Cannot resume: the checkpoint follows data order {order}. Upgrade metalm to resume it.")
    return {"order": order, **state.get("kept", {})}


def saved_cursor(state: Mapping[str, Any], run: Run) -> Cursor:
    epoch, step = state["position"]
    if "cursor" not in state:
        return run.cursor_at(epoch, step)
    return Cursor(epoch=epoch, step=step, **state["cursor"])


def require_same_identity(state: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    saved = state["identity"] if "order" in state else _NOT_IN_FORMAT_1 | state["identity"]
    saved = without_misspellings(saved, "data.metadata.")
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
