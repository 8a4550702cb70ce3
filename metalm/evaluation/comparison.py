"""What does this model use? Score one model on the same tokens under every condition."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import lightning as L
import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from datamodules.errors import MetalmError, printable, require_choice
from datamodules.metadata.config import CONDITIONS, format_settings, with_keys
from datamodules.tasks.causal import MetadataDataModule
from lightning_modules.base import TaskModule
from metalm.evaluation.breakdowns import (
    GIVEAWAY,
    always_shown,
    bands_of,
    document_frame,
    groups_of,
    passages,
    summed_by_document,
    why_some_have_no_interval,
)
from metalm.evaluation.losses import POSITION_BANDS, Scores, score_split
from metalm.evaluation.scorer import kept_on_device
from metalm.models import open_model, stored_description
from metalm.reports.exhibits import Cell, Number, Plot, Point, Table, intervals, lines
from metalm.reports.report import Report, data_text, model_text, versions
from metalm.reports.statistics import Interval, over_documents, why_no_interval
from metalm.trainer import scoring_trainer

# Half a percent of perplexity. With enough documents any difference is significant, but a smaller one is negligible.
_SLIGHT = 0.005


def compare(
    model: TaskModule | str | Path,
    data: MetadataDataModule,
    *,
    split: Literal["validation", "test"] = "validation",
    by: Sequence[str] = (),
    each_key: bool = True,
    exclude_markers: bool = False,
    trainer: L.Trainer | None = None,
    id_field: str | None = None,
) -> "Comparison":
    """Score a language model with its real metadata, under each control, and with each key left out or shuffled.

    Example:
        ```python
        data = metalm.MetadataDataModule(validation="train.jsonl", metadata={"keys": ["title"]}, seq_len=128)
        report = metalm.compare("distilbert/distilgpt2", data)
        print(report.data["conditions"]["shuffled"]["perplexity"])
        ```

    Args:
        model: A module, a checkpoint, an export, or a Hub name.
        data: The text. If it has no metadata keys or no tokenizer, the model's own are used.
        split: The split to score.
        by: Fields to break the result down by, such as `source`, `year`, `date:month` or `score:0.2,0.5`.
        each_key: Whether to score with each key left out, and with it alone shuffled, when there are several.
        exclude_markers: Take the added marker tokens out of the softmax, so that they cost the text nothing.
        trainer: Chooses the device and the precision, and may limit the batches. By default, as the model last ran.
        id_field: The field that identifies a document. Records that share it count as one in an interval. By default
            `id`, if it is there.
    """
    require_choice("split", split, ("validation", "test"))
    if not isinstance(data, MetadataDataModule):
        raise MetalmError("compare scores documents and conversations. For other tasks, run metalm validate.")
    by = [by] if isinstance(by, str) else list(by)
    module = open_model(model, data.spec.task)
    stored = stored_description(module)
    trained = with_keys(stored["metadata"], stored["metadata"]["keys"]) if stored else None
    data = data.replace()  # The caller's data module is left as it is.
    module.offer_defaults(data)
    config = data.metadata if data.metadata.keys or trained is None else trained
    if not config.keys:
        raise MetalmError("There is no metadata to compare. Set data.metadata.keys.")
    shown = always_shown(config, "real")
    # With pinned chunks a shuffled value may be longer than the real one, so that its length gives nothing away.
    data = data.replace(metadata=shown, pinned=True, matched_with=[*data.matched_with, shown])
    frame = document_frame(data.pipeline.required_split(split), data.metadata, by, id_field)
    excluded = tuple(data.vocabulary.markers.values()) if exclude_markers else ()
    trainer = trainer or scoring_trainer(module, enable_progress_bar=False)

    variants = _variants(data, each_key)
    scores = {}
    disable = None if trainer.is_global_zero else True  # With None, tqdm shows the bar only on a terminal.
    with kept_on_device(module), tqdm(desc="Scoring", unit="batch", leave=False, delay=1, disable=disable) as bar:
        for name, variant in variants.items():
            bar.set_postfix_str(printable(name), refresh=False)
            scores[name] = score_split(trainer, module, variant, split, excluded, [_AdvanceBar(bar, len(variants))])

    notes = [*data.pipeline.scored(split).notes, GIVEAWAY]
    if trained and format_settings(trained) != format_settings(config):
        notes.append("The model was trained with another metadata format than the one scored here.")
    coloured = passages(data, split, [scores["real"]], [scores["absent"]])
    context = {
        "split": split,
        "exclude_markers": exclude_markers,
        "metadata": config.to_dict(),
        "setup": {"model": model_text(module, model), "data": data_text({split: data}), "versions": versions()},
        "passages": {"Each token's loss with real metadata, against none": coloured},
        "notes": notes,
    }
    frame = frame.loc[scores["real"].documents].reset_index(drop=True)
    return Comparison(scores, frame, by, has_bytes=data.spec.task == "causal_lm", context=context)


def _variants(data: MetadataDataModule, each_key: bool) -> dict[str, MetadataDataModule]:
    config = data.metadata
    variants: dict[str, MetadataDataModule] = {
        condition: data.replace(metadata=always_shown(config, condition)) for condition in CONDITIONS
    }
    if each_key and len(config.keys) > 1:
        for key in config.keys:
            variants[f"without {key}"] = data.replace(metadata=always_shown(config, "real", leave_out=[key]))
            variants[f"shuffled {key}"] = variants["shuffled"].replace(controlled_keys=(key,))
    return variants


class _AdvanceBar(L.Callback):
    """One bar for all the passes, which are about equally long."""

    def __init__(self, bar: tqdm, passes: int) -> None:
        self._bar = bar
        self._passes = passes

    def on_validation_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        batches = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        self._bar.total = self._passes * sum(batches)
        self._bar.update()

    on_test_batch_end = on_validation_batch_end


@dataclass(frozen=True)
class Portion:
    """Some of the scored text. `loss` is with the real metadata, and `differences` are each condition's from that."""

    documents: int
    tokens: int
    loss: float
    bits_per_byte: float | None
    no_interval: str | None
    differences: dict[str, Interval]


def answer(shuffled: Interval, no_interval: str | None) -> str:
    """Whether the model uses its metadata. `shuffled` is the rise in loss with another document's metadata."""
    if shuffled.bound is None:
        return f"Nothing can be concluded from so little text: {no_interval}."
    size = f"{abs(shuffled.mean):.4f} nats per token, or {abs(math.expm1(shuffled.mean)):.2%} in perplexity"
    if shuffled.sign == 0:
        bound = math.ceil(round(shuffled.bound * 1e4, 6)) / 1e4  # Rounded down, it would claim too much.
        return (
            "No use of what the metadata says is shown: another document's changes the loss by at most "
            f"{bound:.4f} nats per token."
        )
    if shuffled.sign < 0:
        return f"The model does better with another document's metadata than with the real one, by {size}."
    verb = "makes almost no use of" if shuffled.mean < _SLIGHT else "uses"
    return f"The model {verb} what its metadata says: given another document's, its loss rises by {size}."


class Comparison(Report):
    """The result of `compare`."""

    _title: ClassVar[str] = "What does this model use?"
    _format_version: ClassVar[int] = 2

    def __init__(
        self,
        scores: Mapping[str, Scores],
        frame: pd.DataFrame,
        by: Sequence[str],
        has_bytes: bool,
        context: Mapping[str, Any],
    ) -> None:
        """`scores` are by condition, and `frame` has a row for each of their records."""
        self._scores = scores
        self._frame = frame
        self._has_bytes = has_bytes
        everything = np.arange(len(frame))
        bands = bands_of(scores["real"].tokens)
        self._whole = self._part(everything)
        self._by_position = {name: self._part(everything, band) for name, band in bands.items()}
        self._by_field = {
            field: {value: self._part(rows) for value, rows in groups.items()}
            for field, groups in groups_of(frame, by).items()
        }
        conditions = {name: condition.figures(has_bytes) for name, condition in scores.items()}
        for name, difference in self._whole.differences.items():
            conditions[name]["difference"] = difference
        sentence = answer(self._whole.differences["shuffled"], self._whole.no_interval)
        limit = "This shows what one model uses. Only matched training runs show what helps: see metalm experiment."
        results = {
            "kind": "comparison",
            "answer": sentence,
            "conclusions": [sentence, limit],
            "documents": self._whole.documents,
            "no_interval": self._whole.no_interval,
            "conditions": conditions,
            "by_position": {
                name: {"start": POSITION_BANDS[band], **vars(self._by_position[name])} for name, band in bands.items()
            },
            "by_field": self._by_field,
        }
        super().__init__({**results, **context})

    def _part(self, rows: np.ndarray, band: int | None = None) -> Portion:
        def summed(values: np.ndarray) -> np.ndarray:
            in_band = values[rows].sum(axis=1) if band is None else values[rows, band]
            return summed_by_document(in_band, self._frame.iloc[rows])

        real = self._scores["real"]
        tokens = summed(real.tokens)
        return Portion(
            documents=int(np.count_nonzero(tokens)),
            tokens=int(tokens.sum()),
            loss=summed(real.losses).sum() / tokens.sum(),
            bits_per_byte=real.only(rows).figures(self._has_bytes and band is None)["bits_per_byte"],
            no_interval=why_no_interval(tokens),
            differences={
                name: over_documents(summed(scores.losses - real.losses), tokens)
                for name, scores in self._scores.items()
                if name != "real"
            },
        )

    def _details(self) -> dict[str, pd.DataFrame]:
        frames = [
            self._frame.assign(
                condition=name,
                nll=scores.losses.sum(axis=1),
                tokens=scores.tokens.sum(axis=1),
                bytes=scores.text_bytes if self._has_bytes else None,
            )
            for name, scores in self._scores.items()
        ]
        return {"documents": pd.concat(frames, ignore_index=True)}

    def _tables(self) -> list[Table]:
        whole = self._whole
        rows: list[list[Cell]] = []
        for name, row in self.data["conditions"].items():
            difference = whole.differences.get(name, Number(None))
            rows.append([name, Number(row["perplexity"], ".3f"), Number(row["bits_per_byte"]), difference])
        note = ""
        if whole.no_interval:
            note = f"There are no intervals, since {whole.no_interval}."
        elif len(rows) > len(CONDITIONS):
            note = "Leaving a key out also changes the format. Shuffling it alone changes only what it says."
        title = f"{whole.tokens:,} text tokens of {whole.documents:,} documents"
        columns = ["condition", "perplexity", "bits per byte", "loss minus real [95%]"]
        tables = [Table(title, columns, rows, "conditions", note), _parts_table("position", self._by_position)]
        return tables + [_parts_table(field, groups) for field, groups in self._by_field.items()]

    def _figures(self) -> list[Plot]:
        label = "loss minus real (nats per token)"
        overall = [Point(label, "", "", name, interval) for name, interval in self._whole.differences.items()]
        by_position = [
            Point(label, "", condition, band, part.differences[condition])
            for band, part in self._by_position.items()
            for condition in CONDITIONS[1:]
        ]
        plots = [
            intervals("differences", "Each condition's difference from real, with its 95% interval.", overall),
            lines("by_position", "The differences by position.", by_position, "position in the chunk's text"),
        ]
        for field, groups in self._by_field.items():
            points = [
                Point(label, condition, "", value, part.differences[condition])
                for value, part in groups.items()
                for condition in ("absent", "shuffled")
            ]
            plots.append(intervals(f"by_{field}", f"The differences by {field}.", points))
        return plots

    def _scalars(self) -> Iterator[tuple[str, float, int]]:
        for name, row in self.data["conditions"].items():
            figures = {key: row[key] for key in ("perplexity", "bits_per_byte") if row[key] is not None}
            if "difference" in row:
                figures["difference"] = row["difference"]["mean"]
            for figure, value in figures.items():
                yield f"compare/{figure}/{name}", value, 0
        for band in self.data["by_position"].values():
            for name, difference in band["differences"].items():
                yield f"compare/by_position/{name}", difference["mean"], band["start"]


def _parts_table(field: str, parts: Mapping[str, Portion]) -> Table:
    has_bits = any(part.bits_per_byte is not None for part in parts.values())
    rows: list[list[Cell]] = []
    for name, part in parts.items():
        sizes = [Number(part.documents, ","), Number(part.tokens, ",")]
        losses = [Number(part.loss), Number(part.bits_per_byte)] if has_bits else [Number(part.loss)]
        rows.append([name, *sizes, *losses, part.differences["absent"], part.differences["shuffled"]])
    columns = [field, "documents", "tokens", *(["loss", "bits per byte"] if has_bits else ["loss"])]
    columns += ["absent minus real [95%]", "shuffled minus real [95%]"]
    note = why_some_have_no_interval({name: part.no_interval for name, part in parts.items()})
    return Table(f"By {field}", columns, rows, note=note)
