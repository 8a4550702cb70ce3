"""All that an experiment measured, as plain arrays. The analysis needs nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from metalm.evaluation.tasks import Answers
from metalm.studies.curves import Curve


@dataclass(frozen=True, kw_only=True)
class SplitLosses:
    """One split's documents, in one order throughout."""

    documents: pd.DataFrame  # What identifies each document.
    tokens: np.ndarray
    text_bytes: np.ndarray | None  # None for a masked model, which scores only some of the text.
    nats: Mapping[tuple[str, str], np.ndarray]  # By arm and condition: [seeds, documents].
    groups: Mapping[str, Mapping[str, np.ndarray]] = field(default_factory=dict)  # By field and value: the documents.
    is_training_text: bool = False


@dataclass(frozen=True, kw_only=True)
class Outcomes:
    baseline: str
    seeds: list[int]
    intended: Mapping[str, str]  # For each arm, the condition that it is meant to be used under.
    views: Mapping[str, Mapping[str, str]]  # For each table of losses, the condition of each arm.
    splits: Mapping[str, SplitLosses]
    answers: Mapping[str, Mapping[str, Sequence[Answers]]]  # By task and arm, seed by seed.
    curves: Mapping[str, Sequence[Curve]]  # By arm, seed by seed. Empty if they cannot be compared.
    passages: Mapping[str, Any]
    setup: Mapping[str, Any]
    notes: list[str]
    unit: str = "token"  # What a loss is the mean over. For a classifier, `example`.
