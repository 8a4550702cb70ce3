"""The Lightning shell around a pipeline: it reads the Trainer, hands out loaders, and keeps the place for resuming."""

import copy
import dataclasses
import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self

import lightning as L
import numpy as np
from lightning.fabric.utilities import AttributeDict
from lightning.pytorch.utilities import rank_zero_info

from datamodules import trainer_view
from datamodules.batches import Batch, Preview, batch_preview, table_html
from datamodules.batching.loader import EpochLoader, Loader, Placement
from datamodules.batching.packing import Cursor
from datamodules.batching.run import RunSettings
from datamodules.description import DataDescription, ModelDefaults, SeenText
from datamodules.errors import MetalmError, printable, require_at_least, require_choice
from datamodules.identity import RunIdentity
from datamodules.pipeline import Pipeline, preview
from datamodules.redaction import without_secrets
from datamodules.settings import (
    Hyperparameters,
    field_names,
    inherited_settings,
    overview,
    read_only,
    record_settings,
    refuse_mistaken,
    unset_settings,
)
from datamodules.spec import SPLITS, DataSpec
from datamodules.split import Split, characters_to_add
from datamodules.store.cache import cache_folder, local_folder
from datamodules.store.vocabulary import Vocabulary, lacking_characters
from datamodules.trainer_view import FitProgress
from datamodules.upgrading import upgraded_data_state

_NO_ATTRIBUTE = object()
SHARED_ARGUMENTS = """
        train: Files, globs, folders or URLs; a Hub data set; a `datasets.Dataset`; or a list of dicts.
        validation: As `train`, or several sets by name, which are logged apart. Without it, `validation_fraction` of
            the training data is held out.
        test: As `train`.
        mixture: In place of `train`: sources by name, each with a `source`, a `weight` and perhaps a `where`. A weight
            is a share of the text tokens, in any scale.
        stages: Parts of the run, each with its `share` of the steps, and perhaps other `weights` and `metadata`.
        where: Use only the records whose fields have a value, one of a list, or one from `min` to `max`.
        tokenizer: A Hub name, a folder or a tokenizer. The default is the model's.
        seq_len: The longest row, in tokens.
        batch_size: Rows per device. Buckets shorter than `seq_len` get a multiple of it.
        metadata: Which metadata to use, and how.
        add_characters: Add the training data's characters that the tokenizer lacks, such as T5's `{` and line break.
            By default that is done in training, for all but a classifier's inputs. True adds those too.
        buckets: How many shapes `rows: buckets` may use.
        validation_fraction: The share of documents held out, by a hash of their text, when there is no `validation`.
        max_held_out: Hold out at most this many documents of each source. None sets no limit.
        max_documents: Read only this many records of each source.
        on_bad_record: Stop with an `error`, or `skip` the record, count it and write it to a file.
        read: How to read the files, where that cannot be told from them.
        num_workers: Processes that make batches. None are needed below millions of tokens a second.
        cache_dir: Where token stores are kept. The default is $METALM_CACHE, or ~/.cache/metalm.
        seed: Decides the order of the data, and every draw.
"""


class _VocabularyArguments(NamedTuple):
    tokenizer: Any
    markers: Sequence[str]
    languages: tuple[str | None, str | None]


class _LoadedVocabulary(NamedTuple):
    arguments: _VocabularyArguments
    vocabulary: Vocabulary


class DataModule(L.LightningDataModule):
    """What the data modules of all tasks do. Assigning a setting replaces `spec`, and so takes effect or is refused."""

    spec_class: ClassVar[type[DataSpec]]
    pipeline_class: ClassVar[type[Pipeline]] = Pipeline
    _named_arguments: Mapping[str, Any]  # The constructor's, until `__init__` has seen them.

    def __new__(cls, *arguments: Any, **settings: Any) -> Self:
        """Only here can an argument that was left out be told from one that was given its default value."""
        data = super().__new__(cls)
        data._named_arguments = settings
        return data

    def __init_subclass__(cls) -> None:
        """Append the shared arguments to a task's docstring, which ends with its own, so that `help` shows them all."""
        if "spec_class" in vars(cls) and cls.__doc__:
            cls.__doc__ = cls.__doc__.rstrip() + SHARED_ARGUMENTS

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` is the `locals()` of a task's constructor, which spells them all out for `help` and editors."""
        super().__init__()
        self.validates_on: DataModule | None = None  # An experiment's common evaluation.
        self.validation_share = 1.0  # The Trainer lowers it for a pass that only adds a point to the curve.
        self._model = ModelDefaults()
        self._loaded: _LoadedVocabulary | None = None
        self._reported: set[str] = set()
        # The user's values of the settings that a trained model, or a resumed run, has replaced.
        self._before_inheriting: dict[str, Any] = {}
        self._before_resuming: dict[str, Any] = {}
        self._pipeline: Pipeline | None = None
        self._fit = FitProgress()
        self._loop: EpochLoader | None = None  # The loader of a user's own loop, which has no Trainer.
        self._state_for_loop: Mapping[str, Any] | None = None
        object.__setattr__(self.hparams, "__class__", Hyperparameters)
        settings = {name: value for name, value in arguments.items() if name not in ("self", "__class__")}
        # A subclass assigns its own settings after this constructor, and `hparams` must record those too.
        of_subclass = [
            name for name in inspect.signature(type(self).__init__).parameters if name in field_names(self.spec_class)
        ]
        self._argument_names = list(dict.fromkeys([*settings, *of_subclass]))
        self.spec = self.spec_class(**settings)
        # A subclass may set a value that its caller does not name, so any but the default counts as set too.
        defaults = unset_settings(self.spec_class(), {})
        unnamed = unset_settings(self.spec, vars(self).pop("_named_arguments"))
        self._unset = {name for name, value in unnamed.items() if value == defaults[name]}

    @property
    def spec(self) -> DataSpec:
        return self._spec

    @spec.setter
    def spec(self, spec: DataSpec) -> None:
        self._spec = spec
        record_settings(self.hparams, spec, self._argument_names)
        self.forget()

    def forget(self) -> None:
        """Drop all that was made from the settings, so that the sources are looked at again."""
        self._pipeline = None
        self._loop = None

    def replace(self, **changes: Any) -> Self:
        """The same data with other settings, attached to no Trainer."""
        other = copy.copy(self)
        other.trainer = None
        other._fit = FitProgress()
        other._assign(changes)
        return other

    def _assign(self, settings: Mapping[str, Any]) -> None:
        self.spec = dataclasses.replace(self.spec, **settings)
        self._unset = {name for name in self._unset if name.partition(".")[0] not in settings}
        self._before_inheriting = {name: old for name, old in self._before_inheriting.items() if name not in settings}

    @property
    def sources(self) -> Mapping[str, Any]:
        return MappingProxyType({role: self.spec.source(role) for role in SPLITS})

    @sources.setter
    def sources(self, sources: Mapping[str, Any]) -> None:
        self._assign({role: sources.get(role) for role in SPLITS})

    @property
    def hparams_initial(self) -> AttributeDict:
        """The values in use, for loggers. Lightning refuses a name that the model has too, so that gets a prefix."""
        module = self.trainer.lightning_module if self.trainer else None
        taken = module.hparams if module is not None else {}
        values = without_secrets(self.hparams)
        return AttributeDict({f"data_{name}" if name in taken else name: value for name, value in values.items()})

    def __getattr__(self, name: str) -> Any:
        if name == "task":
            return self.spec_class.task
        if "_spec" not in vars(self) or name not in field_names(self.spec_class):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        value = getattr(self.spec, name)
        if name == "cache_dir":
            return cache_folder(value)
        return read_only(value) if name in ("mixture", "stages", "where") else value

    def __setattr__(self, name: str, value: Any) -> None:
        if "_spec" in vars(self) and name in field_names(self.spec_class):
            self._assign({name: value})
            return
        is_new = "_spec" in vars(self) and inspect.getattr_static(self, name, _NO_ATTRIBUTE) is _NO_ATTRIBUTE
        # A user's subclass, which inherits its `spec_class`, may add attributes of any name.
        is_task_class = "spec_class" in vars(type(self))
        if is_new and is_task_class and not name.startswith("_"):
            refuse_mistaken(type(self).__name__, name, self._argument_names)
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._argument_names]

    def __repr__(self) -> str:
        lines = [f"  {name}: {value}" for name, value in overview(self.spec).items()]
        return printable("\n".join([type(self).__name__, *lines]))

    __str__ = __repr__  # Lightning's `__str__` would read all the data.

    def _repr_html_(self) -> str:
        hint = "<p><code>.preview()</code> reads the data, and shows its first rows.</p>"
        return table_html(type(self).__name__, overview(self.spec)) + hint

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        for name, value in vars(self).items():
            vars(other)[name] = copy.copy(value) if value is self.hparams else value
        return other

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_pipeline": None}
        if self.trainer is not None and self.trainer.state.finished:
            state["trainer"] = None
        return state

    def leave_to_model(self, arguments: Mapping[str, Any]) -> None:
        """Treat all but these arguments as not set. A command line gives a value to every one."""
        self._unset = set(unset_settings(self.spec, arguments))

    def use_defaults(self, defaults: ModelDefaults) -> None:
        """Take a model's tokenizer, classes and settings, wherever the user has set none."""
        self._model = defaults
        spec = dataclasses.replace(self.spec, **self._before_inheriting)
        settings = inherited_settings(spec, self._unset, defaults)
        self._before_inheriting = {name: getattr(spec, name) for name in settings}
        # Keys that the user has named are not the model's, though their format is.
        inherited = [name for name in settings if name != "metadata" or "metadata.keys" in self._unset]
        # An experiment knows each run's training data, and says itself what is not scored.
        is_scored = defaults.stage != "fit" and spec.unscored is None
        seen = SeenText.of(defaults.trained_on) if defaults.trained_on and is_scored else None
        self.spec = dataclasses.replace(spec, **settings, inherited=inherited, seen_by_model=seen)
        if defaults.data_state:
            self._follow_run(defaults.data_state)

    @property
    def vocabulary(self) -> Vocabulary:
        """The tokenizer, with the markers, the allowed special tokens and the characters that it lacked."""
        return self.pipeline.vocabulary

    @property
    def pipeline(self) -> Pipeline:
        if self._pipeline is None:
            self._pipeline = self.new_pipeline()
        return self._pipeline

    def new_pipeline(self, executor: Executor | None = None, part: tuple[int, int] | None = None) -> Pipeline:
        """`executor` runs the preparation of shards. `part` is this job's index in an array, and the array's size."""
        loaded = self._base_vocabulary()
        vocabulary = loaded.extended(self.spec.whole_tokens(loaded), self.lacking_characters(executor, part))
        return self.pipeline_class(self.spec, vocabulary, self._model, executor)

    def lacking_characters(self, executor: Executor | None = None, part: tuple[int, int] | None = None) -> list[str]:
        """The characters that are added. A model that will not learn them, or resumes without them, gets none."""
        spec = self.spec
        model = self._model
        vocabulary = self._base_vocabulary()
        if spec.characters is not None:
            return lacking_characters(vocabulary, spec.characters)
        learns = model.stage == "fit" or (spec.add_characters and model.trained_on is None)
        if not learns or model.data_state is not None:
            return []
        return characters_to_add(spec, vocabulary, executor, part)

    def _base_vocabulary(self) -> Vocabulary:
        """Loading a tokenizer takes a second, so it outlives changes to other settings."""
        spec = self.spec
        model = self._model
        tokenizer = model.tokenizer if spec.tokenizer is None or model.has_added_characters else spec.tokenizer
        if tokenizer is None:
            raise MetalmError("There is no tokenizer. Set data.tokenizer to a Hub name or a folder.")
        arguments = _VocabularyArguments(tokenizer, spec.metadata.special_tokens, spec.languages)
        if self._loaded is None or self._loaded.arguments != arguments:
            vocabulary = Vocabulary(local_folder(tokenizer), arguments.markers, arguments.languages)
            self._loaded = _LoadedVocabulary(arguments, vocabulary)
        return self._loaded.vocabulary

    def describe(self) -> DataDescription:
        """What a Lightning module keeps of this data."""
        return self.pipeline.describe()

    def preview(self, split: str = "train", rows: int = 3) -> Preview:
        """A summary of a split, and its first rows with each kind of token in its own colour."""
        require_choice("split", split, SPLITS)
        self._open(split)
        return preview(self.pipeline, split, self._run_settings(), rows)

    def show(self, batch: Batch) -> Preview:
        """A batch that is on the host, as coloured text."""
        return batch_preview(batch, self.vocabulary)

    def setup(self, stage: str = "fit") -> None:
        """Every rank calls this. The first to come prepares what the cache lacks, and the others wait."""
        trainer = self.trainer
        if self.spec.rows == "longest" and trainer is not None and trainer.strategy.root_device.type == "xla":
            raise MetalmError("data.rows=longest would recompile for each new length on XLA. Use packed or buckets.")
        if stage == "fit":
            self._follow_run(self._model.data_state)
        self.forget()
        split = {"fit": "train", "validate": "validation"}.get(stage, "test")
        if trainer is not None and trainer.world_size > 1:
            self.pipeline.builder.share = functools.partial(trainer_view.on_first_rank, trainer)
        try:
            self._open(split)
            self.pipeline.required_split(split)
            scored = "validation" if stage == "fit" else split
            if self._open(scored) is not None and stage != "predict" and self.validates_on is None:
                self._scored(scored)
        finally:
            self.pipeline.builder.share = None
        if stage == "fit" and trainer is not None:
            # Each epoch has a loader, and perhaps a length, of its own.
            trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]
            self._fit.begin(trainer)

    def train_dataloader(
        self,
        *,
        max_steps: int | None = None,
        max_epochs: int | None = None,
        max_tokens: float | None = None,
        rank: int = 0,
        ranks: int = 1,
    ) -> Loader:
        """The arguments are for a loop without a Trainer, in which each pass over the loader is the next epoch.

        Args:
            max_steps: The run's length in batches, which stages need. Passes are empty once a limit is reached.
            max_epochs: Its length in epochs.
            max_tokens: Its length in text tokens.
            rank: This process, which gets its own share of each step.
            ranks: The number of processes.
        """
        self._open("train")
        settings = RunSettings(max_steps=max_steps, max_epochs=max_epochs, max_tokens=max_tokens, devices=ranks)
        trainer = self.trainer
        if trainer is None or trainer.state.finished or settings != RunSettings():
            require_at_least("ranks", ranks, 1)
            require_choice("rank", rank, range(ranks))
            if trainer is not None and not settings.has_length and len(self.spec.stage_settings()) > 1:
                settings = dataclasses.replace(settings, max_steps=self.total_steps())  # That of the fit.
            return self._epoch_loader(settings, Placement(rank=rank, ranks=ranks, workers=self.spec.num_workers))
        loader = self._fit.running_loader(trainer, self.pipeline)
        if loader is None:
            settings = self._run_settings()
            # Only a mixture carries places in its sources from one epoch, or one fit, to the next.
            identity = self.identity() if self.spec.mixture else None
            loader = self._fit.new_loader(trainer, self.pipeline, settings, self._placement(), identity)
            # `fast_dev_run` takes a few steps as a trial, and so does `Tuner`, which removes the callbacks for them.
            if not loader.start.steps and trainer.callbacks and not trainer.fast_dev_run:  # type: ignore[attr-defined]
                loader.run.require_steps_in_each_stage()
        return loader

    def val_dataloader(self) -> Loader | dict[str, Loader] | list[Loader]:
        """A loader; one for each set, by name, if there are several; or an empty list."""
        if self.validates_on is not None:
            self.validates_on.trainer = self.trainer
            return self.validates_on.val_dataloader()
        split = self._open("validation")
        if split is None:
            return []
        by_source = [evenly_spaced(each, len(each) * self.validation_share) for each in self._scored("validation")]
        if not any(split.source_names):
            return self.evaluation_loader("validation", by_source[0])
        return {
            name: self.evaluation_loader("validation", indices)
            for name, indices in zip(split.source_names, by_source, strict=True)
            if len(indices)
        }

    def test_dataloader(self) -> Loader:
        self._open("test")
        self.pipeline.require_answers("test")
        return self.evaluation_loader("test", self._scored("test")[0])

    def prediction_split(self) -> Split:
        """What `predict_dataloader` goes through."""
        return self.pipeline.required_split("test")

    def total_steps(self) -> int:
        """The optimizer steps of the whole run."""
        return self.pipeline.run(self._run_settings()).total_steps

    @property
    def cursor(self) -> Cursor:
        """Where training is, after the last optimizer step."""
        if self.trainer is not None:
            return self._fit.cursor(self.trainer)
        return Cursor() if self._loop is None else self._loop.cursor

    @property
    def tokens_after_this_step(self) -> int:
        """The text tokens trained on, with those of the step that is under way."""
        if self._fit.loader is None:
            return self.cursor.text_tokens
        return self._fit.loader.cursor.text_tokens

    def identity(self) -> RunIdentity:
        """All that decides the training batches."""
        return self.pipeline.identity(self._run_settings())

    def state_dict(self) -> dict[str, Any]:
        if self.trainer is None and self._loop is None:
            return dict(self._state_for_loop or {})
        if self.trainer is not None and self.trainer.state.fn != "fit" and not self.pipeline.has_opened("train"):
            return {}
        return trainer_view.saved_state(self.cursor, self.spec, self.identity())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict:
            return
        state_dict = upgraded_data_state(state_dict)
        if self.trainer is None:
            # It is checked by `train_dataloader`, which is told the loop's ranks and length.
            self._state_for_loop = state_dict
            if self._loop is not None:
                self._epoch_loader(self._loop.run.settings, self._loop.placement)
        elif self.trainer.state.fn == "fit":
            self._fit.resume(self._checked_cursor(state_dict, self._run_settings()))

    @classmethod
    def load_from_checkpoint(cls, *arguments: Any, **changes: Any) -> Self:  # type: ignore[override]
        """As Lightning's. It gives the settings alone: a run is resumed by its Trainer."""
        data = super().load_from_checkpoint(*arguments, **changes)
        data._state_for_loop = None
        return data

    def _follow_run(self, state: Mapping[str, Any] | None) -> None:
        """Take the order of the run that saved `state`, and what else it settled. With None, go back to the user's."""
        settled = trainer_view.settled_settings(state) if state else {}
        users_values = {name: getattr(self.spec, name) for name in settled} | self._before_resuming
        self._before_resuming = users_values if state else {}
        wanted = users_values | settled
        if any(getattr(self.spec, name) != value for name, value in wanted.items()):
            self.spec = dataclasses.replace(self.spec, **wanted)

    def _checked_cursor(self, state: Mapping[str, Any], settings: RunSettings) -> Cursor:
        prepared_for = self.vocabulary.digest if self.trainer is not None else None
        self._follow_run(state)
        if prepared_for not in (None, self.vocabulary.digest):
            raise MetalmError(
                "Cannot resume: the saved run added no characters to its tokenizer, and this one has. "
                "Set data.add_characters=false, or use metalm.Trainer, which reads the checkpoint first."
            )
        identity = self.pipeline.identity(settings)
        if not any(state["position"]):
            # BatchSizeFinder restores a checkpoint of step 0 after it has changed the batch size.
            identity = identity.without("step.rows")
        RunIdentity(state["identity"]).require_resumable_as(identity)
        return trainer_view.saved_cursor(state, self.pipeline.run(settings))

    def _epoch_loader(self, settings: RunSettings, placement: Placement) -> EpochLoader:
        """The same loader for the same arguments, so that a loop that asks for one in each epoch still advances."""
        cursor = self._checked_cursor(self._state_for_loop, settings) if self._state_for_loop else None
        if self._loop is None or (self._loop.run.settings, self._loop.placement) != (settings, placement):
            self._loop = self.pipeline.epoch_loader(settings, placement)
        if cursor is not None:
            self._loop.seek(cursor)
            self._state_for_loop = None
        return self._loop

    def evaluation_loader(self, split: str, indices: np.ndarray | None = None) -> Loader:
        """By default all the examples, as prediction needs them."""
        if indices is None:
            indices = np.arange(len(self.pipeline.required_split(split)))
        devices = trainer_view.device_count(self.trainer)
        return self.pipeline.evaluation_loader(split, indices, devices, self._placement())

    def _placement(self) -> Placement:
        return trainer_view.placement(self.trainer, self.spec.num_workers)

    def _run_settings(self) -> RunSettings:
        if self.trainer is not None:
            return trainer_view.run_settings(self.trainer)
        return RunSettings() if self._loop is None else self._loop.run.settings

    def _open(self, name: str) -> Split | None:
        """Prepare a split, and say once what was skipped or cut."""
        split = self.pipeline.split(name)
        if split is not None:
            self._report(name, split.notes())
        return split

    def _scored(self, name: str) -> list[np.ndarray]:
        scored = self.pipeline.scored(name)
        self._report(name, scored.notes)
        return scored.by_source

    def _report(self, split: str, notes: Sequence[str]) -> None:
        for note in notes:
            message = f"{split}: {note}"
            if message not in self._reported:
                self._reported.add(message)
                rank_zero_info(printable(message))


def evenly_spaced(indices: np.ndarray, count: float) -> np.ndarray:
    """A sample from the whole length, since a file is often sorted by its source or its label."""
    if count >= len(indices):
        return indices
    return indices[np.linspace(0, len(indices), math.ceil(count), endpoint=False, dtype=int)]
