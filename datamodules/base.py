"""The Lightning shell that every data module shares: splits, plans, loaders and the position for resuming."""

import abc
import copy
import functools
import math
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

import lightning as L
from lightning.pytorch.utilities import rank_zero_info

from datamodules.description import DataDescription
from datamodules.display import name_of, settings_html, settings_text
from datamodules.errors import MetalmError, require_at_least, require_choice
from datamodules.metadata.config import MetadataConfig
from datamodules.metadata.formats import is_custom
from datamodules.planning.draws import Purpose, generator
from datamodules.planning.examples import Examples, Shape
from datamodules.planning.loader import Loader
from datamodules.planning.packing import choose_shapes
from datamodules.planning.plan import Plan, RowMode, plan_epoch
from datamodules.planning.position import seek
from datamodules.preview import Preview, batch_rows, preview
from datamodules.sources import ReadOptions, Source
from datamodules.store.arrays import default_cache_dir
from datamodules.vocabulary import Vocabulary

_EPOCHS_PLANNED_AHEAD = 16
_SPLITS = ("train", "validation", "test")
_CHOICES = {"rows": get_args(RowMode), "on_bad_record": ("error", "skip")}
_LEAST = {"seq_len": 8, "batch_size": 1, "buckets": 1, "seed": 0, "num_workers": 0, "max_documents": 1}
_NESTED = {"metadata": MetadataConfig, "read": ReadOptions}


def _checked(name: str, value: Any) -> Any:
    if name in _CHOICES:
        require_choice(f"data.{name}", value, _CHOICES[name])
    if name in _LEAST and not (name == "max_documents" and value is None):
        require_at_least(f"data.{name}", value, _LEAST[name])
    if name == "validation_fraction" and not 0 <= value < 1:
        raise MetalmError(f"data.validation_fraction is {value}. Give a number from 0 to below 1.")
    if name in _NESTED and (value is None or isinstance(value, dict)):
        return _NESTED[name](**value or {})
    return value


class PlannedDataModule(L.LightningDataModule, abc.ABC):
    """A subclass opens a split as `Examples`; all that follows is the same for every task.

    Args:
        train: Files, globs, folders or URLs; a Hub data set; a `datasets.Dataset`; or a list of dicts.
        validation: As `train`. Without it, `validation_fraction` of `train` is held out.
        test: As `train`.
        tokenizer: A Hub name, a folder or a tokenizer. The default is the model's.
        seq_len: The longest row, in tokens.
        batch_size: Rows per device. Buckets shorter than `seq_len` get a multiple of it.
        metadata: Which metadata to use, and how.
        rows: `packed`, one example padded to `max_length` or to the `longest`, or a few fixed `buckets`.
        buckets: How many shapes `rows: buckets` may use.
        validation_fraction: The share of documents held out, by a hash of their text, when there is no `validation`.
        max_documents: Read only this many records of each source.
        on_bad_record: Stop with an `error`, or `skip` the record, count it and write it to a file.
        read: How to read the files, where that cannot be told from them.
        num_workers: Processes that make batches. None are needed below millions of tokens a second.
        cache_dir: Where token stores are kept. The default is $METALM_CACHE, or ~/.cache/metalm.
        seed: Decides the order of the data, and every draw.
    """

    _task: ClassVar[str]

    def __init__(
        self,
        train: Source | None = None,
        validation: Source | None = None,
        test: Source | None = None,
        *,
        tokenizer: Any = None,
        seq_len: int = 512,
        batch_size: int = 8,
        metadata: MetadataConfig | None = None,
        rows: RowMode = "packed",
        buckets: int = 4,
        validation_fraction: float = 0.05,
        max_documents: int | None = None,
        on_bad_record: Literal["error", "skip"] = "error",
        read: ReadOptions | None = None,
        num_workers: int = 0,
        cache_dir: str | Path | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.sources = {"train": train, "validation": validation, "test": test}
        self.tokenizer, self.seq_len, self.batch_size, self.seed = tokenizer, seq_len, batch_size, seed
        self.metadata: MetadataConfig = metadata  # type: ignore[assignment]
        self.read: ReadOptions = read  # type: ignore[assignment]
        self.rows, self.buckets, self.validation_fraction = rows, buckets, validation_fraction
        self.max_documents, self.on_bad_record, self.num_workers = max_documents, on_bad_record, num_workers
        self.cache_dir = Path(cache_dir or default_cache_dir())
        self._splits: dict[str, Examples | None] = {}
        self._reported: set[str] = set()
        self._resume: tuple[int, int] | None = None
        self._validates_on: PlannedDataModule | None = None  # An experiment's common evaluation.
        self._epoch = (0, 0, 0)  # The running epoch, the global step at which it began, and its steps.

    @abc.abstractmethod
    def _open(self, split: str) -> Examples | None:
        """Tokenise a split, or find it in the cache. None if there is no such split."""

    def _limit(self) -> Shape:
        """The longest shape."""
        return (self.seq_len,)

    def _settings(self) -> dict[str, Any]:
        """What must not change when a run is resumed, named for the error message."""
        names = ("seq_len", "rows", "buckets", "seed")
        return {f"data.{name}": getattr(self, name) for name in names} | {
            f"data.metadata.{name}": value for name, value in self.metadata.to_dict().items()
        }

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        tokenizer = self.tokenizer
        if tokenizer is None and self.trainer is not None:
            tokenizer = getattr(self.trainer.lightning_module, "default_tokenizer", lambda: None)()
        if tokenizer is None:
            raise MetalmError("There is no tokenizer. Set data.tokenizer to a Hub name or a folder.")
        return Vocabulary(tokenizer, self.metadata.special_tokens)

    def __setattr__(self, name: str, value: Any) -> None:
        """Check a setting, and open the data anew. In a notebook it is natural to change one and look again."""
        if name in _SPLITS:
            self.sources = self.sources | {name: value}
            return
        value, before = _checked(name, value), vars(self).get(name)
        if name in vars(self) and value is not before and not name.startswith("_") and name != "trainer":
            self._splits = {}
            if name == "tokenizer" or (name == "metadata" and value.special_tokens != self.metadata.special_tokens):
                vars(self).pop("_vocabulary", None)
        super().__setattr__(name, value)

    def _forget(self) -> None:
        """A source may have changed since the last fit, and so may the model whose tokenizer this uses."""
        self._splits = {}
        if self.tokenizer is None:
            vars(self).pop("_vocabulary", None)

    def __repr__(self) -> str:
        return settings_text(type(self).__name__, self._overview())

    __str__ = __repr__  # Lightning's reads all the data.

    def _repr_html_(self) -> str:
        return settings_html(type(self).__name__, self._overview())

    def _overview(self) -> dict[str, Any]:
        """The main settings. Nothing is read for this."""
        shown: dict[str, Any] = {split: name_of(source) for split, source in self.sources.items() if source is not None}
        if "train" in shown and self.validation_fraction:
            shown.setdefault("validation", f"{self.validation_fraction:.0%} of train")
        shown["tokenizer"] = "the model's" if self.tokenizer is None else name_of(self.tokenizer)
        shown |= {"seq_len": self.seq_len, "batch_size": self.batch_size, "rows": self.rows}
        usual = MetadataConfig().to_dict()
        return shown | {f"metadata.{name}": own for name, own in self.metadata.to_dict().items() if own != usual[name]}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"trainer": None} if self.trainer and self.trainer.state.finished else vars(self)

    def _with_metadata(self, metadata: MetadataConfig) -> Self:
        """The same data under other metadata settings."""
        other = copy.copy(self)
        other.metadata, other.trainer = metadata, None
        other._forget()
        return other

    def describe(self) -> DataDescription:
        """What a Lightning module keeps of this data."""
        vocabulary = self._vocabulary
        return DataDescription(
            task=self._task,
            tokenizer_files=vocabulary.files,
            vocab_size=vocabulary.size,
            added_tokens=vocabulary.markers,
            bos_id=vocabulary.bos_id,
            eos_id=vocabulary.eos_id,
            pad_id=vocabulary.pad_id,
            seq_len=self.seq_len,
            packed=self.rows == "packed",
            metadata=self.metadata.to_dict(),
            custom_formats=[key for key in self.metadata.keys if is_custom(key)],
            held_out=self.validation_fraction if self.sources["validation"] is None else 0.0,
        )

    def preview(self, split: str = "train", rows: int = 3) -> Preview:
        """A summary of a split, and its first rows with each kind of token in its own colour."""
        require_choice("split", split, list(self.sources))
        return preview(split, self._loader(split), self._vocabulary, rows)

    def show(self, batch: Any) -> Preview:
        """A batch that is on the host, as coloured text."""
        summary = {"text_tokens": batch.info.text_tokens, "padding": batch.info.padding}
        return Preview("batch", summary, batch_rows(batch, self._vocabulary))

    def setup(self, stage: str = "fit") -> None:
        """Every rank calls this. The first to take a store's lock builds it, and the others wait."""
        if self.rows == "longest" and self._device_type == "xla":
            raise MetalmError("data.rows=longest would recompile for each new length on XLA. Use packed or buckets.")
        self._forget()
        self._resume = None
        split = {"fit": "train", "validate": "validation"}.get(stage, "test")
        if self._split(split) is None:
            raise MetalmError(f"There is no {split} data. Set data.{split}.")
        if stage == "fit":
            self._split("validation")
            if self.trainer is not None:
                # Each epoch has a plan, and so a length, of its own.
                self.trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]

    def train_dataloader(self) -> Loader:
        trainer = self.trainer
        if trainer is None:
            return self._loader("train")
        epoch, step = self._resume or (trainer.current_epoch, 0)
        if self._resume:
            seek(trainer, epoch, step)
            self._resume = None
        loader = self._loader("train", epoch)
        began = trainer.global_step - step
        loader.first_step = step
        if self.metadata.cooldown:
            total = self.total_steps()
            loader.cooling_from = total - round(self.metadata.cooldown * total) - began
        self._epoch = (epoch, began, self._steps_run(loader.plan))
        return loader

    def val_dataloader(self) -> Any:
        if self._validates_on is not None:
            self._validates_on.trainer = self.trainer
            return self._validates_on.val_dataloader()
        return [] if self._split("validation") is None else self._loader("validation")

    def test_dataloader(self) -> Loader:
        return self._loader("test")

    def total_steps(self) -> int:
        """The optimizer steps of the whole run. Past sixteen epochs, their mean length stands for the rest."""
        assert self.trainer is not None
        steps, epochs = self.trainer.max_steps, self.trainer.max_epochs
        if epochs is None or epochs < 0:
            if steps < 0:
                raise MetalmError("The schedule needs the length of the run. Set trainer.max_steps or max_epochs.")
            return steps
        planned = [self._steps_run(self._loader("train", e).plan) for e in range(min(epochs, _EPOCHS_PLANNED_AHEAD))]
        total = round(sum(planned) * epochs / max(len(planned), 1))
        return total if steps < 0 else min(steps, total)

    def state_dict(self) -> dict[str, Any]:
        if self.trainer is None or ("train" not in self._splits and self.trainer.state.fn != "fit"):
            return {}
        epoch, began, steps = self._epoch
        step = self.trainer.global_step - began
        return {"position": [epoch + 1, 0] if 0 < steps <= step else [epoch, step], "identity": self._identity()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict or self.trainer is None or self.trainer.state.fn != "fit":
            return
        saved, now = state_dict["identity"], self._identity()
        changes = [
            f"{name} changed" if name.startswith("the ") else f"{name} was {saved[name]!r} and is {now[name]!r}"
            for name in now
            if name in saved and saved[name] != now[name]
        ]
        if changes:
            raise MetalmError(
                f"Cannot resume: {'; '.join(changes)}.\n"
                "Undo the change, or start a new run from an export of the checkpoint."
            )
        self._resume = tuple(state_dict["position"])

    def _identity(self) -> dict[str, Any]:
        examples = self._split("train")
        assert examples is not None
        content = {f"the training data's {name}": digest for name, digest in examples.digests().items()}
        batch = {"batch_size x devices x accumulation": self._rows_per_step("train")}
        return self._settings() | batch | {"the tokenizer": self._vocabulary.digest} | content

    def _split(self, split: str) -> Examples | None:
        if split not in self._splits:
            examples = self._splits[split] = self._open(split)
            for note in (f"{split}: {note}" for note in (examples.notes() if examples is not None else ())):
                if note not in self._reported:
                    self._reported.add(note)
                    rank_zero_info(note)
        return self._splits[split]

    def _loader(self, split: str, epoch: int = 0) -> Loader:
        examples, trainer = self._split(split), self.trainer
        if examples is None:
            raise MetalmError(f"There is no {split} data. Set data.{split}.")
        shapes = choose_shapes(examples.lengths(None), self._limit(), self.buckets) if self.rows == "buckets" else []
        rng = generator(self.seed, Purpose.ORDER, epoch) if split == "train" else None
        plan = plan_epoch(examples.lengths(epoch), self.rows, self._limit(), shapes, self._rows_per_step(split), rng)
        return Loader(
            examples,
            plan,
            epoch,
            rank=trainer.global_rank if trainer else 0,
            ranks=trainer.world_size if trainer else 1,
            accumulation=trainer.accumulate_grad_batches if trainer and split == "train" else 1,
            workers=self.num_workers,
            pin_for=self._device_type if self._device_type in ("cuda", "mlu") else "",
        )

    def _rows_per_step(self, split: str) -> int:
        if (trainer := self.trainer) is None:
            return self.batch_size
        devices = trainer.world_size * getattr(trainer.strategy, "devices_per_process", 1)
        return self.batch_size * devices * (trainer.accumulate_grad_batches if split == "train" else 1)

    def _steps_run(self, plan: Plan) -> int:
        assert self.trainer is not None
        limit, accumulation = self.trainer.limit_train_batches, self.trainer.accumulate_grad_batches
        batches = limit if isinstance(limit, int) else int(limit * len(plan) * accumulation)
        return min(len(plan), math.ceil(batches / accumulation))

    @property
    def _device_type(self) -> str:
        return self.trainer.strategy.root_device.type if self.trainer else "cpu"
