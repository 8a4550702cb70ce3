"""From a spec and a vocabulary to batches. Nothing here, or below here, knows of Lightning."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from datamodules.chat.lookalikes import chat_marker
from datamodules.description import DataDescription
from datamodules.errors import MetalmError
from datamodules.loader import EpochLoader, Loader, Placement
from datamodules.metadata.config import MetadataConfig, format_settings
from datamodules.metadata.formats import is_custom
from datamodules.objectives.objective import Objective
from datamodules.planning.measures import Measures
from datamodules.planning.run import Run, RunSettings, StageShare
from datamodules.planning.steps import Cursor, Order
from datamodules.planning.streams import MixtureOrder, SourceOrder
from datamodules.planning.whole_epoch import WholeEpochOrder
from datamodules.preparation.cache import cache_folder
from datamodules.preparation.preparer import Preparer
from datamodules.specs.base import DataSpec
from datamodules.specs.documents import CausalSpec
from datamodules.specs.paired import ClassificationSpec, PairedSpec
from datamodules.splits import checks, labels, overlap
from datamodules.splits.opening import Opener
from datamodules.splits.split import Split
from datamodules.vocabulary import Vocabulary

# A plain source with at most this many examples is planned an epoch at a time. That takes about as long as packing the
# sample from which a larger source's epoch length is estimated.
MOST_PLANNED_WHOLE = 65_536
_CHUNKS_LOOKED_AT = 16


class Pipeline:
    """Each split is prepared, or found in the cache, when it is first needed.

    Args:
        spec: The settings.
        vocabulary: The spec's tokenizer, with its markers.
        model_labels: The classes to use where the spec neither lists any nor has training data.
        executor: Runs the preparation of shards. The default is all local cores.
    """

    def __init__(
        self,
        spec: DataSpec,
        vocabulary: Vocabulary,
        model_labels: Sequence[str] | None = None,
        executor: Executor | None = None,
    ) -> None:
        self.spec = spec
        self.vocabulary = vocabulary
        self.preparer = Preparer(cache_folder(spec.cache_dir), spec.encoder(vocabulary), executor)
        self.opener = Opener(spec, vocabulary, self.preparer)
        self._model_labels = model_labels
        self._splits: dict[str, Split | None] = {}
        self._scored: dict[str, overlap.Scored] = {}
        self._run: Run | None = None

    def split(self, name: str) -> Split | None:
        """`train`, `validation` or `test`, or None if there is no such split."""
        if name not in self._splits:
            split = self.opener.open(name)
            if split is not None:
                self._classes(split, strict=name != "test")
                self._warn_of_templated_chat(split)
            self._splits[name] = split
        return self._splits[name]

    def required_split(self, name: str) -> Split:
        split = self.split(name)
        if split is None:
            raise MetalmError(f"There is no {name} data. Set data.{name}.")
        return split

    def has_opened(self, name: str) -> bool:
        return name in self._splits

    def run(self, settings: RunSettings) -> Run:
        """The steps of training. What is planned for the latest settings is kept."""
        if self._run is None or self._run.settings != settings:
            stages = [StageShare(stage.share, stage.weights) for stage in self.spec.stage_settings()]
            text_tokens = self.required_split("train").table.total("text_tokens")
            self._run = Run(self._training_order, stages, settings, self.spec.batch_size, text_tokens)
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
        objective = self._objective(split, self.spec.written_metadata)
        order = WholeEpochOrder(self._measures(split, [objective]), indices, seed=None)
        text_tokens = split.table.total("text_tokens")
        run = Run(order, [StageShare(1.0, (1.0,))], RunSettings(devices=devices), self.spec.batch_size, text_tokens)
        return Loader(run, [objective], placement, Cursor())

    def scored(self, name: str) -> overlap.Scored:
        """The examples of `validation` or `test` that count in a score."""
        if name not in self._scored:
            split = self.required_split(name)
            if self.spec.unscored is not None or self.spec.source("train") is None or self.spec.order < 3:
                self._scored[name] = overlap.without(split, (self.spec.unscored or {}).get(name, ()))
            else:
                self._scored[name] = overlap.without_copies(split, self._seen_text(split))
        return self._scored[name]

    def require_answers(self, name: str) -> None:
        """Refuse to score data that can only be predicted."""
        split = self.required_split(name)
        if isinstance(self.spec, PairedSpec):
            checks.require_answers(split.sources, self.spec.fields().label)
            self._classes(split, strict=True)

    def _seen_text(self, scored: Split) -> Split:
        """The training data. A model that trained on other text may have seen the files named for scoring, too."""
        train = self.required_split("train")
        seen = self.spec.seen_by_model
        if seen is None or scored.is_held_out or seen.digest == train.digests()["text"]:
            return train
        whole = dataclasses.replace(self.spec, validation=None, test=None, validation_fraction=0)
        return Opener(whole, self.vocabulary, self.preparer).open("train") or train

    def describe(self, trains: bool) -> DataDescription:
        """What a model keeps of this data. Only if it `trains` on it does that need the training split."""
        spec = self.spec
        vocabulary = self.vocabulary
        own: dict[str, Any] = {"tokenizer_files": vocabulary.files, **spec.described(vocabulary)}
        return DataDescription(
            task=spec.task,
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
            held_out_by_source=self.opener.held_out_shares() if trains else {},
            training_text=self.required_split("train").digests()["text"] if trains else "",
            label_names=self.label_names,
            labels_are_sorted=self._found_classes.order == "sorted",
            new_characters=vocabulary.new_characters,
            settings={name: getattr(spec, name) for name in spec.passed_on},
            stage_metadata=[dict(stage.metadata) for stage in spec.stages or ()],
            **own,
        )

    def fixed_settings(self) -> dict[str, Any]:
        settings = self.spec.fixed_settings()
        if isinstance(self.spec, ClassificationSpec):
            return settings | {"data.labels": self.label_names}
        return settings

    def identity(self, rows_per_step: int) -> dict[str, Any]:
        """All that decides the training batches, named for an error message."""
        digests = self.required_split("train").digests()
        return {
            **self.fixed_settings(),
            "batch_size x devices x accumulation": rows_per_step,
            "the tokenizer": self.vocabulary.digest,
            **{f"the training data's {name}": digest for name, digest in digests.items()},
        }

    @property
    def label_names(self) -> list[str]:
        return self._found_classes.names

    @functools.cached_property
    def _found_classes(self) -> labels.Classes:
        return labels.find_classes(self.spec, self.opener, self._model_labels)

    def _classes(self, split: Split, strict: bool) -> dict[str, int]:
        spec = self.spec
        if not isinstance(spec, ClassificationSpec) or spec.fields().numeric:
            return {}
        return labels.class_indices(split.sources, self._found_classes, strict)

    def _warn_of_templated_chat(self, split: Split) -> None:
        if type(self.spec) is not CausalSpec or split.is_held_out:
            return
        for source, origin in enumerate(split.origins):
            indices = split.table.source_range(source)
            stride = max(len(indices) // _CHUNKS_LOOKED_AT, 1)
            sample = split.table[indices[::stride][:_CHUNKS_LOOKED_AT]]
            marker = chat_marker([self.vocabulary.decode(tokens.tolist()) for tokens in split.table.text(sample)])
            if marker is not None:
                warnings.warn(
                    f"{origin.setting} looks like conversations in a chat template: it has {marker!r}. As plain "
                    "documents, their control tokens are split as text, and every turn is trained on. "
                    "Give the messages to metalm.ChatDataModule instead.",
                    stacklevel=1,
                )

    @functools.cached_property
    def _training_objectives(self) -> list[Objective]:
        split = self.required_split("train")
        stages = self.spec.stage_settings()
        return [
            self._objective(split, stage.metadata, stage.weights if self.spec.mixture else None) for stage in stages
        ]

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

    def _objective(self, split: Split, config: MetadataConfig, weights: Sequence[float] | None = None) -> Objective:
        assembler = split.assembler(config, weights)
        return self.spec.objective(assembler, self.vocabulary, self._classes(split, strict=False))

    def _measures(self, split: Split, objectives: Sequence[Objective]) -> Measures:
        spec = self.spec
        assemblers = [objective.assembler for objective in objectives]
        own_format = format_settings(spec.written_metadata)
        is_matched = spec.matched_with or any(format_settings(each.config) != own_format for each in assemblers)
        return Measures(
            table=split.table,
            mode=spec.rows,
            limit=spec.limit,
            buckets=spec.buckets,
            assemblers=() if is_matched else assemblers,
        )
