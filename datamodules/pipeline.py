"""From a spec and a vocabulary to batches. Nothing here, or below here, knows of Lightning."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from datamodules.batches import Kind, Preview, batch_rows, sequences
from datamodules.batching.assembly import Assembler
from datamodules.batching.collation import Objective
from datamodules.batching.loader import EpochLoader, Loader, Placement
from datamodules.batching.packing import Cursor, Measures, Order, WholeEpochOrder
from datamodules.batching.run import RunPlan, RunSettings, StageSettings
from datamodules.batching.streams import MixtureOrder, SourceOrder
from datamodules.batching.widening import Overflow, WiderRows, measure_overflow
from datamodules.description import DataDescription, ModelDefaults
from datamodules.errors import MetalmError
from datamodules.identity import RunIdentity
from datamodules.metadata.config import format_settings, trained_format
from datamodules.metadata.formats import is_custom
from datamodules.spec import DataSpec
from datamodules.split import (
    ScoredExamples,
    Split,
    built_sources,
    choose_hold_out,
    has_unpinned_format,
    prepare,
    thinned,
    without_copies,
    without_documents,
)
from datamodules.store.builder import StoreBuilder
from datamodules.store.cache import cache_folder
from datamodules.store.examples import common_values, share_below
from datamodules.store.vocabulary import Vocabulary

# A plain source with at most this many examples is planned an epoch at a time. That takes about as long as packing the
# sample from which a larger source's epoch length is estimated.
MOST_PLANNED_WHOLE = 65_536

_MEASURED_STEPS = 4000
_LISTED_SHAPES = 8


class Pipeline:
    """Each split is prepared, or found in the cache, when it is first needed.

    Args:
        spec: The settings.
        vocabulary: The spec's tokenizer, with its markers.
        model: What the model offers, and the stage that the data is for.
        executor: Runs the preparation of shards. The default is all local cores.
    """

    def __init__(
        self, spec: DataSpec, vocabulary: Vocabulary, model: ModelDefaults, executor: Executor | None = None
    ) -> None:
        self.spec = spec
        self.vocabulary = vocabulary
        self.model = model
        self.builder = StoreBuilder(cache_folder(spec.cache_dir), spec.encoder(vocabulary), executor)
        self._splits: dict[str, Split | None] = {}
        self._scored: dict[str, ScoredExamples] = {}
        self._run: RunPlan | None = None

    def split(self, name: str) -> Split | None:
        """`train`, `validation` or `test`, or None if there is no such split."""
        if name not in self._splits:
            self._splits[name] = self.prepare(name)
        return self._splits[name]

    def prepare(self, name: str) -> Split | None:
        return prepare(self.spec, name, self.vocabulary, self.builder)

    def required_split(self, name: str) -> Split:
        split = self.split(name)
        if split is None:
            raise MetalmError(f"There is no {name} data. Set data.{name}.")
        return split

    def has_opened(self, name: str) -> bool:
        return name in self._splits

    def run(self, settings: RunSettings) -> RunPlan:
        """The steps of training. What is planned for the latest settings is kept."""
        if self._run is None or self._run.settings != settings:
            text_tokens = self.required_split("train").table.total("text_tokens")
            stages = self.spec.stage_settings()
            self._run = RunPlan(self._training_order, stages, settings, self.spec.batch_size, text_tokens)
        return self._run

    def train_loader(self, settings: RunSettings, placement: Placement, start: Cursor) -> Loader:
        """The batches from `start` to the end of its epoch."""
        return Loader(self.run(settings), self._training_objectives, placement, start)

    def epoch_loader(self, settings: RunSettings, placement: Placement) -> EpochLoader:
        """Each pass over it is the next epoch."""
        self.run(settings).require_steps_in_each_stage()
        return EpochLoader(self.run(settings), self._training_objectives, placement, Cursor())

    def evaluation_loader(self, name: str, indices: np.ndarray, devices: int, placement: Placement) -> Loader:
        """These examples of a split, in their own order and always with the same draws."""
        split = self.required_split(name)
        (objective,) = self._widened([self.objective(split, split.assembler(self.spec.written_metadata))])
        order = WholeEpochOrder(self._measures(split, [objective]), indices, seed=None)
        text_tokens = split.table.total("text_tokens")
        stage = StageSettings(1.0, (1.0,), self.spec.written_metadata)
        run = RunPlan(order, [stage], RunSettings(devices=devices), self.spec.batch_size, text_tokens)
        return Loader(run, [objective], placement, Cursor())

    def scored(self, name: str) -> ScoredExamples:
        """The examples of `validation` or `test` that count in a score."""
        if name not in self._scored:
            split = self.required_split(name)
            if self.spec.unscored is not None or self.spec.source("train") is None or self.spec.order < 3:
                self._scored[name] = without_documents(split, (self.spec.unscored or {}).get(name, ()))
            else:
                self._scored[name] = without_copies(split, self._seen_text(split))
            if self.spec.scored_rows:
                self._scored[name] = thinned(split, self._scored[name], self.spec.scored_rows)
        return self._scored[name]

    def require_answers(self, name: str) -> None:
        """Refuse to score data that can only be predicted."""
        self.spec.require_answers(self.required_split(name).sources)

    def held_out_shares(self) -> dict[str, float]:
        """For each training source, the share of the range of hashes that is not trained on."""
        if not self.spec.holds_out:
            return {}
        sources = built_sources(self.spec, "train", self.vocabulary, self.builder)
        trained = choose_hold_out(self.spec, sources).trained
        return {source.origin.name: share_below(hashes.low) for source, hashes in zip(sources, trained, strict=True)}

    def _seen_text(self, scored: Split) -> Split:
        """The training data. A model that trained on other text may have seen the files named for scoring, too."""
        train = self.required_split("train")
        seen = self.spec.seen_by_model
        if seen is None or scored.is_held_out or seen.digest == train.digests()["text"]:
            return train
        whole = dataclasses.replace(self.spec, validation=None, test=None, validation_fraction=0)
        builder = StoreBuilder(self.builder.cache, self.builder.encoder)
        builder.share = self.builder.share
        return prepare(whole, "train", self.vocabulary, builder) or train

    def describe(self) -> DataDescription:
        """What a model keeps of this data. The training split is prepared for it only if the model is being trained."""
        spec = self.spec
        vocabulary = self.vocabulary
        trains = self.model.stage == "fit" and spec.source("train") is not None
        task_fields: dict[str, Any] = {"tokenizer_files": vocabulary.files, **spec.described(vocabulary)}
        return DataDescription(
            task=spec.task,
            objective=spec.variant,
            vocab_size=vocabulary.size,
            added_tokens=vocabulary.markers,
            bos_id=vocabulary.bos_id,
            eos_id=vocabulary.eos_id,
            pad_id=vocabulary.pad_id,
            seq_len=spec.seq_len,
            packed=spec.rows == "packed",
            metadata=spec.written_metadata.to_dict(),
            custom_formats=[key for key in spec.metadata.keys if is_custom(key)],
            held_out=spec.validation_fraction if spec.holds_out else 0.0,
            held_out_by_source=self.held_out_shares() if trains else {},
            training_text=self.required_split("train").digests()["text"] if trains else "",
            common_values=self._common_values() if trains else {},
            adds_characters=bool(vocabulary.new_characters) or self.model.has_added_characters,
            new_characters=vocabulary.new_characters,
            settings={name: getattr(spec, name) for name in spec.passed_on},
            stage_metadata=[dict(stage.metadata) for stage in spec.stages or ()],
            **task_fields,
        )

    def _common_values(self) -> dict[str, dict[str, float]]:
        """Of the keys that training shows. No value of another key may reach an export."""
        metadata = self.spec.written_metadata
        stages = [stage.metadata for stage in self.spec.stages or ()]
        shown = trained_format({"metadata": metadata.to_dict(), "stage_metadata": stages})
        if format_settings(shown) != format_settings(metadata):
            return {}
        values = common_values(self.required_split("train").table, metadata.keys, self.vocabulary)
        return {key: {} if key in shown.leave_out else shares for key, shares in values.items()}

    def fixed_settings(self) -> dict[str, Any]:
        return self.spec.fixed_settings()

    def identity(self, settings: RunSettings) -> RunIdentity:
        """All that decides the training batches."""
        digests = {"tokenizer": self.vocabulary.digest, **self.required_split("train").digests()}
        step = {
            "rows": self.spec.batch_size * settings.devices * settings.accumulated(0),
            "accumulation": settings.accumulation if len(settings.accumulation) > 1 else None,
        }
        identity = RunIdentity(self.fixed_settings())
        return identity | RunIdentity.of_settings("step", step) | RunIdentity.of_settings("digest", digests)

    @functools.cached_property
    def _training_objectives(self) -> list[Objective]:
        split = self.required_split("train")
        stages = self.spec.stage_settings()
        assemblers = [split.assembler(stage.metadata, stage.weights if self.spec.mixture else None) for stage in stages]
        return self._widened([self.objective(split, assembler) for assembler in assemblers])

    def _widened(self, objectives: list[Objective]) -> list[Objective]:
        if not self.spec.pinned:
            return objectives
        overflow = self._overflow([objective.assembler for objective in objectives])
        return [WiderRows(objective, overflow) for objective in objectives] if overflow.widens else objectives

    def _overflow(self, assemblers: Sequence[Assembler]) -> Overflow:
        spec = self.spec
        return measure_overflow(assemblers, spec.seq_len, spec.rows == "packed", has_unpinned_format(spec))

    def longest_example(self, name: str) -> int:
        """No example of the split is longer. That is `seq_len`, except in an arm that an experiment gained later."""
        split = self.required_split(name)
        assemblers = [split.assembler(stage.metadata) for stage in self.spec.stage_settings()]
        return self._overflow(assemblers).longest_example

    def tokens_per_text_token(self, settings: RunSettings, steps: int) -> float:
        """What a run's first steps hold beside padding, metadata included, for each of their text tokens."""
        tokens = 0
        for step in itertools.islice(self.run(settings).all_steps(), steps):
            assembler = self._training_objectives[step.stage].assembler
            tokens += int(assembler.shown_lengths(assembler.table.take(step.rows.indices, step.rows.epochs)).sum())
        return tokens / step.after.text_tokens

    @functools.cached_property
    def _training_order(self) -> Order:
        spec = self.spec
        split = self.required_split("train")
        measures = self._measures(split, self._training_objectives)
        if spec.mixture:
            return MixtureOrder(measures, split.source_names, spec.stage_settings()[0].weights, spec.seed)
        if spec.order == 1 or len(split) <= MOST_PLANNED_WHOLE:
            return WholeEpochOrder(measures, np.arange(len(split)), spec.seed)
        return SourceOrder(measures, spec.seed, spec.order)

    def objective(self, split: Split, assembler: Assembler) -> Objective:
        return self.spec.objective(assembler, self.vocabulary)

    def _measures(self, split: Split, objectives: Sequence[Objective]) -> Measures:
        spec = self.spec
        assemblers = [objective.assembler for objective in objectives]
        main_format = format_settings(spec.written_metadata)
        is_matched = spec.matched_with or any(format_settings(each.config) != main_format for each in assemblers)
        return Measures(
            table=split.table,
            mode=spec.rows,
            limit=spec.limit,
            buckets=spec.buckets,
            assemblers=() if is_matched else assemblers,
        )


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


def _run_summary(split: Split, run: RunPlan) -> dict[str, Any]:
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
