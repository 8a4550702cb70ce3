"""What does this model use? Score one model on the same tokens under every condition."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import lightning as L
import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from datamodules.errors import MetalmError, printable, require_choice
from datamodules.metadata.config import CONDITIONS, format_settings, with_keys
from datamodules.tasks.causal import MetadataDataModule
from lightning_modules.base import TaskModule
from metalm.evaluation.losses import POSITION_BANDS, Scores, score_split
from metalm.models import open_model, stored_description
from metalm.reports import provenance
from metalm.reports.statistics import Interval, over_documents, why_no_interval
from metalm.studies import summary
from metalm.studies.comparison_report import Comparison, answer
from metalm.studies.groups import document_frame, groups_of
from metalm.studies.matching import always_shown
from metalm.studies.passages import passages
from metalm.studies.verdicts import GIVEAWAY
from metalm.trainer import scoring_trainer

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
        "model": provenance.model_text(module, model),
        "data": summary.data_text({split: data}),
        "versions": provenance.versions(),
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
