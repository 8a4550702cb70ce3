"""What was run, in words, for the head of a report."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from datamodules.redaction import shareable

_LONGEST_SETTING = 400


def settings_texts(settings: Mapping[str, Any]) -> dict[str, str]:
    """A report is passed around, so it has no secrets or folders, and little of a list of records."""
    texts = {}
    for key, value in shareable(settings).items():
        is_plain = isinstance(value, str) and value.isprintable() and value == value.strip() and value
        text = value if is_plain else json.dumps(value, ensure_ascii=False, default=str)
        texts[key] = text if len(text) <= _LONGEST_SETTING else text[:_LONGEST_SETTING] + "…"
    return texts


def training_text(results: Sequence[Mapping[str, Any]]) -> str:
    """Of one arm's runs, from what they stored."""
    identity = results[0]["identity"]
    optimizer = identity.get("model.optimizer")
    name = optimizer.get("class_path", optimizer) if isinstance(optimizer, dict) else optimizer
    length = f"{text_tokens(results):,.0f} text tokens"
    if "steps" in results[0]:
        length += f" in {results[0]['steps']:,} steps"
    start = "from pretrained weights" if _is_pretrained(identity) else "from scratch"
    rate = identity.get("model.learning_rate")
    if rate is None and isinstance(optimizer, dict):
        rate = optimizer.get("init_args", {}).get("lr")
    optimization = f"{name} at {rate}"
    if not identity.get("model.lr_scheduler"):
        optimization += f", {identity.get('model.schedule')} schedule"
    devices = sorted({result["devices"] for result in results if "devices" in result})
    return "; ".join([f"{length}, {start}", optimization, *devices])


def text_tokens(results: Sequence[Mapping[str, Any]]) -> float:
    """The mean over seeds. Format 1 has it only as the end of the curve."""
    counts = [result["text_tokens"] if "text_tokens" in result else result["curve"][-1][0] for result in results]
    return sum(counts) / len(counts)


def devices_text(trainer: Any) -> str:
    return f"{trainer.world_size} x {trainer.strategy.root_device.type}, {trainer.precision}"


def _is_pretrained(identity: Mapping[str, Any]) -> bool:
    return bool(identity.get("model.name_or_path") and identity.get("model.pretrained"))
