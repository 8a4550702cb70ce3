"""What does this model use? Score one model on the same tokens under every condition."""

import math
from collections.abc import Iterator, Mapping, Sequence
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
from metalm.evaluation.breakdowns import always_shown, document_frame, groups_of, passages
from metalm.evaluation.losses import POSITION_BANDS, Scores, score_split
from metalm.models import open_model, stored_description
from metalm.reports import exhibits as plots
from metalm.reports.exhibits import Cell, Number, Table
from metalm.reports.report import Report, data_text, model_text, versions
from metalm.reports.statistics import Interval, over_documents, why_no_interval
from metalm.trainer import scoring_trainer

# Half a percent of perplexity. With enough documents any difference is significant, but a smaller one is negligible.
_SLIGHT = 0.005


def answer(shuffled: Interval, no_interval: str | None) -> str:
    """Whether the model uses its metadata. `shuffled` is the rise in loss with another document's metadata."""
    if shuffled.bound is None:
        return f"Nothing can be concluded from so little text: {no_interval}."
    size = f"{abs(shuffled.mean):.4f} nats per token, or {abs(math.expm1(shuffled.mean)):.2%} in perplexity"
    if shuffled.sign == 0:
        return (
            "No use of what the metadata says is shown: another document's changes the loss by at most "
            f"{rounded_up(shuffled.bound)} nats per token."
        )
    if shuffled.sign < 0:
        return f"The model does better with another document's metadata than with the real one, by {size}."
    verb = "makes almost no use of" if shuffled.mean < _SLIGHT else "uses"
    return f"The model {verb} what its metadata says: given another document's, its loss rises by {size}."


class Comparison(Report):
    """The result of `compare`."""

    _title: ClassVar[str] = "What does this model use?"
    _format_version: ClassVar[int] = 2

    def __init__(self, data: dict[str, Any], documents: pd.DataFrame) -> None:
        super().__init__(data)
        self._documents = documents

    def _setup(self) -> list[tuple[str, str]]:
        data = self.data
        scored = f"{data['conditions']['real']['tokens']:,} text tokens of {data['documents']:,} documents"
        return [
            ("Model", data["setup"]["model"]),
            ("Data", data["setup"]["data"]),
            ("Scored on", scored),
            ("Versions", data["setup"]["versions"]),
        ]

    def _details(self) -> dict[str, pd.DataFrame]:
        return {"documents": self._documents}

    def _tables(self) -> list[Table]:
        data = self.data
        rows: list[list[Cell]] = [
            [
                name,
                Number(row["perplexity"], ".3f"),
                Number(row["bits_per_byte"]),
                Interval(**row["difference"]) if "difference" in row else Number(None),
            ]
            for name, row in data["conditions"].items()
        ]
        note = ""
        if data["no_interval"]:
            note = f"There are no intervals, since {data['no_interval']}."
        elif len(rows) > len(CONDITIONS):
            note = "Leaving a key out also changes the format. Shuffling it alone changes only what it says."
        title = f"{data['conditions']['real']['tokens']:,} text tokens of {data['documents']:,} documents"
        columns = ["condition", "perplexity", "bits per byte", "loss minus real [95%]"]
        tables = [Table(title, columns, rows, "conditions", note), _group_table("position", data["by_position"])]
        return tables + [_group_table(field, groups) for field, groups in data["by_field"].items()]

    def _figures(self) -> dict[str, Any]:
        label = "loss minus real (nats per token)"
        conditions = self.data["conditions"]
        overall = {name: Interval(**row["difference"]) for name, row in conditions.items() if name != "real"}
        bands = self.data["by_position"]
        series = {}
        for name in CONDITIONS[1:]:
            series[str(name)] = [(band, Interval(**found["differences"][name])) for band, found in bands.items()]
        position = "position among the chunk's text tokens"
        differences = plots.intervals("differences", overall, label)
        by_position = plots.bands("by_position", series, position, label, zero_line=True)
        return {
            "Each condition's difference from real, with its 95% interval.": differences,
            "The differences by position.": by_position,
        }

    def _scalars(self) -> Iterator[tuple[str, float, int]]:
        for name, row in self.data["conditions"].items():
            figures = {key: row[key] for key in ("perplexity", "bits_per_byte") if row[key] is not None}
            if "difference" in row:
                figures["difference"] = row["difference"]["mean"]
            for figure, value in figures.items():
                yield f"compare/{figure}/{name}", value, 0
        for band in self.data["by_position"].values():
            for name, found in band["differences"].items():
                yield f"compare/by_position/{name}", found["mean"], band["start"]


def _group_table(field: str, groups: Mapping[str, Any]) -> Table:
    has_bits = any(group["bits_per_byte"] is not None for group in groups.values())
    rows: list[list[Cell]] = []
    for name, group in groups.items():
        row: list[Cell] = [name, Number(group["documents"], ","), Number(group["tokens"], ","), Number(group["loss"])]
        if has_bits:
            row.append(Number(group["bits_per_byte"]))
        row += [Interval(**group["differences"][condition]) for condition in ("absent", "shuffled")]
        rows.append(row)
    columns = [field, "documents", "tokens", "loss"]
    if has_bits:
        columns.append("bits per byte")
    columns += ["absent minus real [95%]", "shuffled minus real [95%]"]
    return Table(f"By {field}", columns, rows, note=missing_intervals(groups))


GIVEAWAY = "Tags and titles can give the text away, so a lower perplexity with them is not a better model by itself."
_ALL_BANDS = slice(None)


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
) -> Comparison:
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
        by: Fields to break the result down by, such as `source`, `year` or `date:month`.
        each_key: Whether to score with each key left out, and with it alone shuffled, when there are several.
        exclude_markers: Take the added marker tokens out of the softmax, so that they cost the text nothing.
        trainer: Chooses the device and the precision, and may limit the batches. By default, as the model last ran.
        id_field: The field that identifies a document in `tables["documents"]`. By default `id`, if it is there.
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
    data = data.replace(metadata=always_shown(config, "real"))
    frame = document_frame(data.pipeline.required_split(split), data.metadata, by, id_field)
    excluded = tuple(data.vocabulary.markers.values()) if exclude_markers else ()
    trainer = trainer or scoring_trainer(module, enable_progress_bar=False)

    variants = _variants(data, each_key)
    scores = {}
    disable = None if trainer.is_global_zero else True  # With None, tqdm shows the bar only on a terminal.
    with tqdm(desc="Scoring", unit="batch", leave=False, delay=1, disable=disable) as bar:
        for name, variant in variants.items():
            bar.set_postfix_str(printable(name), refresh=False)
            scores[name] = score_split(trainer, module, variant, split, excluded, [_AdvanceBar(bar, len(variants))])

    frame = frame.loc[scores["real"].documents].reset_index(drop=True)
    has_bytes = data.spec.task == "causal_lm"
    result = _analyse(scores, groups_of(frame, by), has_bytes)
    result["conclusions"] = [
        result["answer"],
        "This shows what one model uses. Only matched training runs show what helps: see metalm experiment.",
    ]
    if trained and format_settings(trained) != format_settings(config):
        result["conclusions"].append("The model was trained with another metadata format than the one scored here.")
    setup = {
        "model": model_text(module, model),
        "data": data_text({split: data}),
        "versions": versions(),
    }
    settings = {"kind": "comparison", "split": split, "exclude_markers": exclude_markers, "metadata": config.to_dict()}
    coloured = passages(data, split, [scores["real"]], [scores["absent"]])
    notes = [*data.pipeline.scored(split).notes, GIVEAWAY]
    title = "Each token's loss with real metadata, against none"
    rest = {"setup": setup, "passages": {title: coloured}, "notes": notes}
    return Comparison(settings | result | rest, _document_table(frame, scores, has_bytes))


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


def _analyse(scores: Mapping[str, Scores], groups: Mapping[str, Any], has_bytes: bool) -> dict[str, Any]:
    real = scores["real"]
    everything = np.arange(len(real.documents))
    whole = _differences(scores, everything, _ALL_BANDS, has_bytes)
    rows = {name: found.figures(has_bytes) for name, found in scores.items()}
    for name, interval in whole["differences"].items():
        rows[name]["difference"] = interval
    by_position = {}
    for band, start in enumerate(POSITION_BANDS):
        if real.tokens[:, band].any():
            in_band = _differences(scores, everything, slice(band, band + 1), has_bytes=False)
            by_position[_band_name(band)] = {"start": start} | in_band
    by_field = {}
    for field, values in groups.items():
        by_field[field] = {name: _differences(scores, group, _ALL_BANDS, has_bytes) for name, group in values.items()}
    return {
        "answer": answer(Interval(**rows["shuffled"]["difference"]), whole["no_interval"]),
        "documents": whole["documents"],
        "no_interval": whole["no_interval"],
        "conditions": rows,
        "by_position": by_position,
        "by_field": by_field,
    }


def _differences(scores: Mapping[str, Scores], documents: np.ndarray, bands: slice, has_bytes: bool) -> dict[str, Any]:
    real = scores["real"]
    tokens = real.tokens[documents, bands].sum(axis=1)
    losses = real.losses[documents, bands].sum(axis=1)
    return {
        "documents": int(np.count_nonzero(tokens)),
        "tokens": int(tokens.sum()),
        "loss": losses.sum() / tokens.sum(),
        "bits_per_byte": real.only(documents).figures(has_bytes)["bits_per_byte"],
        "no_interval": why_no_interval(tokens),
        "differences": {
            name: over_documents(found.losses[documents, bands].sum(axis=1) - losses, tokens)._asdict()
            for name, found in scores.items()
            if name != "real"
        },
    }


def _band_name(band: int) -> str:
    start = POSITION_BANDS[band]
    return f"{start}+" if start == POSITION_BANDS[-1] else f"{start}-{POSITION_BANDS[band + 1] - 1}"


def _document_table(frame: pd.DataFrame, scores: Mapping[str, Scores], has_bytes: bool) -> pd.DataFrame:
    frames = [
        frame.assign(
            condition=name,
            nll=found.losses.sum(axis=1),
            tokens=found.tokens.sum(axis=1),
            bytes=found.text_bytes if has_bytes else None,
        )
        for name, found in scores.items()
    ]
    return pd.concat(frames, ignore_index=True)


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


def missing_intervals(groups: Mapping[str, Any]) -> str:
    """Why some groups have no interval."""
    lacking = [(name, group["no_interval"]) for name, group in groups.items() if group["no_interval"]]
    if not lacking:
        return ""
    name, reason = lacking[0]
    return f"A group with too few documents has no interval. For {name}, {reason}."


def rounded_up(bound: float, digits: int = 4) -> str:
    """A bound that is rounded down would claim too much.

    >>> rounded_up(0.01231)
    '0.0124'
    """
    return f"{math.ceil(round(bound * 10**digits, 6)) / 10**digits:.{digits}f}"
