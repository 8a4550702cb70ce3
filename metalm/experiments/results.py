"""All that an experiment measured. The analysis needs nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from metalm.evaluation.losses import Scores
from metalm.evaluation.tasks import Answers

Curve = Sequence[Sequence[float]]  # Points of (text tokens trained on, validation loss).


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """One run. If it diverged, it has no scores, answers or curve, and its counts are None."""

    seed: int
    diverged: bool = False
    # By split and condition. Row i is the document in row i of the split's `documents`.
    scores: Mapping[tuple[str, str], Scores] = field(default_factory=dict)
    answers: Mapping[str, Answers] = field(default_factory=dict)  # By task.
    # Under the arm's `intended` condition, and from the run's start even if it branched from another run.
    # All of a setting's curves are empty if they were measured on different text.
    curve: Curve = ()
    tokens: int | None = None  # All that it trained on but padding: text, metadata, BOS and EOS.
    # Folders of formats 1 and 2 did not store these two.
    weights: int | None = None  # Besides the embeddings.
    flops: float | None = None  # Of the whole run.


@dataclass(frozen=True, kw_only=True)
class ArmResult:
    runs: Sequence[RunResult]  # In the order of the seeds.
    intended: str  # The condition that the arm is meant to be used under.
    views: Mapping[str, str]  # The arm's condition in `with_metadata`, if any arm has some, and in `without_metadata`.
    settings: Mapping[str, str] = field(default_factory=dict)  # What the arm overrides, as text that can be shared.
    history: Sequence[str] = ()  # Its model and tokens, if they are not the baseline's, and where it branched from.


@dataclass(frozen=True, kw_only=True)
class ScoredSplit:
    """The documents that every run is scored on. Those that an arm trains on are already left out."""

    documents: pd.DataFrame  # As `document_frame` makes it, with an index from 0.
    has_bytes: bool  # False for a masked model, which scores only some of the text.
    is_training_text: bool = False


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The baseline at one point of the grid in `tune`."""

    values: Mapping[str, Any]
    loss: float | None  # On the validation text. None if the run diverged.


@dataclass(frozen=True, kw_only=True)
class SettingResult:
    """All arms under one of the settings in `across`."""

    arms: Mapping[str, ArmResult]
    splits: Mapping[str, ScoredSplit]  # `validation`, and perhaps `test`.
    # By multiple of the baseline's length, seed by seed. They have the baseline's validation scores and answers.
    budgets: Mapping[float, Sequence[RunResult]] = field(default_factory=dict)
    trials: Sequence[Trial] = ()  # In the grid's order.
    tuned: Mapping[str, Any] = field(default_factory=dict)  # The values that all arms were trained with.
    overrides: Mapping[str, str] = field(default_factory=dict)  # What `across` sets, as text that can be shared.
    setup: Mapping[str, str] = field(default_factory=dict)  # In words: model, data, training, tasks and versions.
    passages: Mapping[str, Any] = field(default_factory=dict)  # By title.
    notes: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Results:
    settings: Mapping[str, SettingResult]  # Without `across` there is one, whose name is empty.
    baseline: str
    seeds: Sequence[int]
    effect: float = 0.01
    measure: str = "loss"  # Or `tasks`, a task's name, or a validation set's name.
    by: Sequence[str] = ()
    unit: str = "token"  # What a loss is the mean over. For a classifier, `example`.
