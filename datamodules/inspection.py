"""Measure what a split's batches hold, and what a run will take from each source."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from datamodules.display.preview import Preview, batch_rows, sequences
from datamodules.kinds import Kind
from datamodules.loader import Loader, Placement
from datamodules.pipeline import Pipeline
from datamodules.planning.run import Run, RunSettings
from datamodules.planning.steps import Cursor
from datamodules.splits.split import Split

_MEASURED_STEPS = 4000
_LISTED_SHAPES = 8


def preview(pipeline: Pipeline, name: str, settings: RunSettings, rows: int) -> Preview:
    """A split's summary and first rows. A run without a length is taken to be one epoch."""
    split = pipeline.required_split(name)
    summary = split.summary()
    if name == "train":
        if not settings.has_length:
            settings = dataclasses.replace(settings, max_epochs=1)
        loader = pipeline.train_loader(settings, Placement(), Cursor())
        summary |= _run_summary(split, loader.run)
    else:
        loader = pipeline.evaluation_loader(name, np.arange(len(split)), settings.devices, Placement())
        if any(split.source_names):
            for source, source_name in enumerate(split.source_names):
                summary[f"set {source_name}"] = f"{split.table.total('text_tokens', source):,} text tokens"
    summary |= _measured(loader, is_shuffled=name == "train")
    batches = (loader.batch(step) for step in loader.run.steps(Cursor()))
    shown = (row for batch in batches for row in batch_rows(batch, pipeline.vocabulary))
    return Preview(name, summary, list(itertools.islice(shown, rows)))


def _measured(loader: Loader, is_shuffled: bool) -> dict[str, Any]:
    """Batch shapes and each kind of token's share, from a shuffled epoch's first steps or else evenly spread ones."""
    steps = loader.run.planned_steps(0)
    stride = 1 if is_shuffled else math.ceil(steps / _MEASURED_STEPS)
    most = _MEASURED_STEPS
    if len(loader.run.stage_starts) > 1:
        # Past the end of a short run, all steps would be in its last stage.
        most = min(most, loader.run.total_steps)
    counts = np.zeros(len(Kind), np.int64)
    shapes = []
    for step in itertools.islice(loader.run.steps(Cursor()), 0, stride * most, stride):
        shapes.append(step.rows.shape)
        for part in range(loader.accumulation):
            for _, kinds in sequences(loader.batch(step, part)):
                counts += np.bincount(kinds.ravel(), minlength=len(Kind))
    by_kind = counts / counts.sum()
    shares = {"text": float(by_kind[Kind.TEXT])}
    if counts[Kind.CONTEXT]:
        shares["context"] = float(by_kind[Kind.CONTEXT])
    shares["metadata"] = float(by_kind[[Kind.PREFIX, Kind.TAG, Kind.SUFFIX]].sum())
    shares["start and end"] = float(by_kind[[Kind.BOS, Kind.EOS]].sum())
    shares["padding"] = float(by_kind[Kind.PADDING])
    listed_shapes = sorted(set(shapes))[:_LISTED_SHAPES]
    return {
        "steps_per_epoch": steps,
        "shapes": " ".join("x".join(map(str, shape)) for shape in listed_shapes),
        "share": shares,
        "shares_measured_on": f"{len(shapes):,} of {steps:,} steps" if len(shapes) < steps else None,
    }


def _run_summary(split: Split, run: Run) -> dict[str, Any]:
    """Each stage's steps, and each source's share of the run and how often it is gone through."""
    stages = split.spec.stage_settings()
    if not split.spec.mixture and len(stages) == 1:
        return {}
    edges = [*run.stage_starts, run.total_steps]
    summary: dict[str, Any] = {"steps_in_the_run": run.total_steps}
    taken = np.zeros(len(split.source_names))
    for number, (stage, (first, stop)) in enumerate(zip(stages, itertools.pairwise(edges), strict=True)):
        if len(stages) > 1:
            summary[f"stage {number}"] = f"steps {first + 1:,} to {stop:,}" if stop > first else "no steps"
        if split.spec.mixture:
            taken += (stop - first) * run.tokens_per_step(number) * np.array(stage.weights)
    for source, name in enumerate(split.spec.mixture or ()):
        tokens = split.table.total("text_tokens", source)
        share = taken[source] / taken.sum()
        summary[f"source {name}"] = f"{tokens:,} text tokens, share {share:.1%}, repeats {taken[source] / tokens:,.3f}"
    return summary
