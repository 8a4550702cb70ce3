"""The way in to lm-evaluation-harness, which is an extra and so is imported only when it is asked for."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning as L

from datamodules.errors import missing_extra
from lightning_modules.causal_lm import CausalLM
from metalm.evaluation.scorer import BATCH_TOKENS, Scorer


def harness_model(
    model: CausalLM | str | Path,
    metadata: Mapping[str, Any] | None = None,
    *,
    seq_len: int | None = None,
    batch_tokens: int = BATCH_TOKENS,
    trainer: L.Trainer | None = None,
) -> Any:
    """Run lm-evaluation-harness's tasks with a metadata prefix.

    The result is the `model` to pass to `lm_eval.simple_evaluate`.

    Args:
        model: A module, a checkpoint, an export, or a Hub name.
        metadata: The values of the prefix. By default there is none.
        seq_len: The longest input. By default that of training, or else the model's positions up to 2,048.
        batch_tokens: The size of a batch on each device.
        trainer: Chooses the device and the precision. By default, as the model last ran.
    """
    if importlib.util.find_spec("lm_eval") is None:
        raise missing_extra("harness_model needs lm-evaluation-harness", "harness")
    from metalm.evaluation.harness_adapter import HarnessAdapter

    scorer = Scorer(model, metadata or (), seq_len=seq_len, batch_tokens=batch_tokens, trainer=trainer)
    return HarnessAdapter(scorer, metadata or {})
