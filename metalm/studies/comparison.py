"""What does this model use? Score one model on the same tokens under every condition."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import lightning as L
import numpy as np
from tqdm.auto import tqdm

from datamodules.display.preview import printable
from datamodules.errors import MetalmError, require_choice
from datamodules.metadata.config import CONDITIONS, MetadataConfig, format_settings
from datamodules.modules.causal_lm import MetadataDataModule
from lightning_modules.base import TaskModule
from metalm.models import open_model, stored_description
from metalm.reports.report import Report
from metalm.reports.statistics import Interval, over_documents
from metalm.reports.tables import Table
from metalm.studies import plots
from metalm.studies.groups import document_groups
from metalm.studies.scoring import POSITION_BANDS, Scores, passage, score
from metalm.trainer import scoring_trainer

_DIFFERENCE = "loss minus real [95%]"


def compare(
    model: TaskModule | str | Path,
    data: MetadataDataModule,
    *,
    split: Literal["validation", "test"] = "validation",
    by: Sequence[str] = (),
    each_key: bool = True,
    exclude_markers: bool = False,
    trainer: L.Trainer | None = None,
) -> "Comparison":
    """Score a language model with its real metadata, under each control, and with each key left out.

    Args:
        model: A module, a checkpoint, an export, or a Hub name.
        data: The text. If it has no metadata keys or no tokenizer, the model's own are used.
        split: The split to score.
        by: Fields to break the result down by, such as `source`, `year` or `date:month`.
        each_key: Whether to score with each key left out, when there are several.
        exclude_markers: Take the added marker tokens out of the softmax, so that they cost the text nothing.
        trainer: Chooses the device and the precision, and may limit the batches. By default, as the model last ran.
    """
    require_choice("split", split, ("validation", "test"))
    if not isinstance(data, MetadataDataModule):
        raise MetalmError("compare scores causal and masked language models. For other tasks, run metalm validate.")
    module = open_model(model, data.task)
    trained = MetadataConfig.from_dict(stored["metadata"]) if (stored := stored_description(module)) else None
    config = data.metadata if data.metadata.keys or trained is None else trained
    if not config.keys:
        raise MetalmError("There is no metadata to compare. Set data.metadata.keys.")
    data = data.replace(metadata=always_shown(config, "real"))
    data.tokenizer = module.default_tokenizer() if data.tokenizer is None else data.tokenizer
    if stored and split == "validation" and data.spec.holds_out:
        if not stored.get("held_out"):
            raise MetalmError("The model held nothing out, so it may have seen these documents. Set data.validation.")
        data.validation_fraction = stored["held_out"]
    excluded = tuple(data.vocabulary.markers.values()) if exclude_markers else ()
    groups = {field: document_groups(data, split, field) for field in ([by] if isinstance(by, str) else by)}
    trainer = trainer or scoring_trainer(module, enable_progress_bar=False)

    variants: dict[str, MetadataConfig] = {condition: always_shown(config, condition) for condition in CONDITIONS}
    if each_key and len(config.keys) > 1:
        variants |= {f"without {key}": always_shown(config, "real", leave_out=[key]) for key in config.keys}
    scores = {}
    with tqdm(desc="Scoring", unit="batch", leave=False, delay=1, disable=not trainer.is_global_zero) as bar:
        for name, variant in variants.items():
            bar.set_postfix_str(printable(name), refresh=False)
            scores[name] = score(
                trainer, module, data.replace(metadata=variant), split, excluded, _Advance(bar, len(variants))
            )
    real, absent = scores["real"], scores["absent"]
    everything = np.arange(len(real.tokens))
    rows = {name: found.figures(data.task == "causal_lm") for name, found in scores.items()}
    for name, interval in _differences(scores, everything)["differences"].items():
        rows[name]["difference"] = interval
    bands = [band for band in range(len(POSITION_BANDS)) if real.tokens[:, band].any()]
    passages = [
        passage(data, split, chunk, {at: absent.passages[chunk][at] - loss for at, loss in losses.items()})
        for chunk, losses in sorted(real.passages.items())
    ]
    conclusions = _conclusions(rows)
    if trained and format_settings(trained) != format_settings(config):
        conclusions.append("The model was trained with another metadata format than the one scored here.")
    return Comparison(
        {
            "kind": "comparison",
            "split": split,
            "documents": int(real.tokens.any(axis=1).sum()),
            "exclude_markers": exclude_markers,
            "metadata": config.to_dict(),
            "conditions": rows,
            "by_position": {_band_name(band): _differences(scores, everything, [band]) for band in bands},
            "by_field": {
                field: {name: _differences(scores, group) for name, group in found.items() if real.tokens[group].any()}
                for field, found in groups.items()
            },
            "passages": {"Each token's loss with real metadata, against none": passages},
            "conclusions": conclusions,
        }
    )


class _Advance(L.Callback):
    """One bar for all the passes, which are about equally long."""

    def __init__(self, bar: tqdm, passes: int) -> None:
        self._bar, self._passes = bar, passes

    def on_validation_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self._bar.total = self._passes * (trainer.num_test_batches if trainer.testing else trainer.num_val_batches)[0]
        self._bar.update()

    on_test_batch_end = on_validation_batch_end


def always_shown(config: MetadataConfig, condition: str, leave_out: Sequence[str] = ()) -> MetadataConfig:
    """Without the draws of training, which would dilute a comparison."""
    usage = {"probability": 1.0, "dropout": {}, "cooldown": 0.0, "train_on": [], "leave_out": leave_out}
    return MetadataConfig.from_dict(config.to_dict() | usage | {"condition": condition})


def _differences(scores: dict[str, Scores], documents: np.ndarray, bands: list[int] | None = None) -> dict[str, Any]:
    cells = np.ix_(documents, np.array(bands or range(len(POSITION_BANDS))))
    tokens, losses = scores["real"].tokens[cells].sum(axis=1), scores["real"].losses[cells].sum(axis=1)
    return {
        "documents": int(np.count_nonzero(tokens)),
        "tokens": int(tokens.sum()),
        "loss": losses.sum() / tokens.sum(),
        "differences": {
            name: over_documents(found.losses[cells].sum(axis=1) - losses, tokens)._asdict()
            for name, found in scores.items()
            if name != "real"
        },
    }


def _band_name(band: int) -> str:
    start = POSITION_BANDS[band]
    return f"{start}+" if start == POSITION_BANDS[-1] else f"{start}-{POSITION_BANDS[band + 1] - 1}"


def _conclusions(rows: dict[str, dict[str, Any]]) -> list[str]:
    finding = {
        1: "The model uses what its metadata says: its loss rises when it is given another document's.",
        0: "No use of what the metadata says is shown: another document's changes the loss within the noise.",
        -1: "The model does better with another document's metadata than with the real one.",
    }[Interval(**rows["shuffled"]["difference"]).sign]
    return [
        finding,
        "This shows what one model uses. Only matched training runs show what helps: see metalm experiment.",
    ]


class Comparison(Report):
    """The result of `compare`."""

    _title: ClassVar[str] = "What does this model use?"

    def _tables(self) -> list[Table]:
        data = self.data
        rows = [
            [
                name,
                f"{row['perplexity']:.3f}",
                "" if row["bits_per_byte"] is None else f"{row['bits_per_byte']:.4f}",
                str(Interval(**row["difference"])) if "difference" in row else "",
            ]
            for name, row in data["conditions"].items()
        ]
        title = f"{data['conditions']['real']['tokens']:,} text tokens of {data['documents']:,} documents"
        tables = [Table(title, ["condition", "perplexity", "bits per byte", _DIFFERENCE], rows)]
        for field, groups in [("position", data["by_position"]), *data["by_field"].items()]:
            rows = [
                [
                    name,
                    f"{group['tokens']:,}",
                    *(str(Interval(**group["differences"][c])) for c in ("absent", "shuffled")),
                ]
                for name, group in groups.items()
            ]
            tables.append(Table(f"By {field}: {_DIFFERENCE}", [field, "tokens", "absent", "shuffled"], rows))
        return tables

    def _figures(self) -> dict[str, Any]:
        label, bands = "loss minus real (nats per token)", self.data["by_position"]
        overall = {
            name: Interval(**row["difference"]) for name, row in self.data["conditions"].items() if name != "real"
        }
        series = {
            str(name): [Interval(**band["differences"][name]) for band in bands.values()] for name in CONDITIONS[1:]
        }
        return {
            "Each condition's difference from real, with its interval": plots.intervals(overall, label),
            "The differences by position": plots.by_position(list(bands), series, label),
        }

    def _scalars(self) -> Iterator[tuple[str, float, int]]:
        for name, row in self.data["conditions"].items():
            figures = {key: row[key] for key in ("perplexity", "bits_per_byte") if row[key] is not None}
            figures |= {"difference": row["difference"]["mean"]} if "difference" in row else {}
            yield from ((f"compare/{figure}/{name}", value, 0) for figure, value in figures.items())
        for start, band in zip(POSITION_BANDS, self.data["by_position"].values(), strict=False):
            yield from ((f"compare/by_position/{n}", found["mean"], start) for n, found in band["differences"].items())
