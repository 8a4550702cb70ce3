"""`score`: each record's loss, as validation computes it."""

import dataclasses
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import pandas as pd

from datamodules.errors import MetalmError, RecordError
from datamodules.metadata.config import MetadataConfig, with_keys
from datamodules.metadata.document import follow, read_document, read_text
from datamodules.read.options import Source
from datamodules.read.reader import read_records
from datamodules.read.records import BadRecord, Record
from datamodules.tasks.causal import MetadataDataModule
from lightning_modules.causal_lm import CausalLM
from metalm.evaluation.losses import score_split
from metalm.evaluation.scorer import BATCH_TOKENS, Scorer
from metalm.models import stored_description

_TEXT = "the text"  # No metadata key has this name.


def score(
    model: CausalLM | str | Path,
    records: Source,
    metadata: Mapping[str, Any] | None = None,
    *,
    text_field: str = "text",
    seq_len: int | None = None,
    batch_tokens: int = BATCH_TOKENS,
    trainer: L.Trainer | None = None,
) -> pd.DataFrame:
    """Give each record's loss: a row with `nll`, the summed nats of its text, and its `tokens` and `bytes`.

    Example:
        ```python
        frame = metalm.score("distilbert/distilgpt2", "train.jsonl", metadata={"source": "log"})
        print(frame["nll"].sum() / frame["tokens"].sum())
        ```

    Args:
        model: A module, a checkpoint, an export, or a Hub name.
        records: The texts, from any source. If they have an `id`, so do the rows.
        metadata: Values to use in place of each record's own. `{}` gives none.
        text_field: The field, or dotted path, that holds the text.
        seq_len: The longest chunk. By default that of training, or else the model's positions up to 2,048.
        batch_tokens: The size of a batch on each device.
        trainer: Chooses the device and the precision. By default, as the model last ran.
    """
    if metadata is not None and not isinstance(metadata, Mapping):
        raise MetalmError(f"metadata is {metadata!r}. Give values by key, as in {{url: example.org}}, or {{}}.")
    scorer = Scorer(model, metadata or (), seq_len=seq_len, batch_tokens=batch_tokens, trainer=trainer)
    with tempfile.TemporaryDirectory() as scratch:
        survey = _survey(records, text_field, scorer.config)
        keys = survey.keys
        config = scorer.as_trained if metadata is None else scorer.config
        if metadata:
            _require_usable(metadata, scorer)
            records = _with_values(records, text_field, metadata, Path(scratch) / "records.jsonl")
            text_field = _TEXT
            config = dataclasses.replace(config, paths={})
            keys = {key for key, value in metadata.items() if value is not None}
        frame = pd.DataFrame({"nll": 0.0, "tokens": 0, "bytes": 0}, index=range(len(survey.ids)))
        if survey.has_text:
            # Without metadata the text is cut as it is with its own, so that the two compare token for token.
            settings = config.to_dict() | ({"condition": "absent"} if metadata == {} else {})
            # A data module refuses a key that no record has, which is a mistake only in training.
            config = with_keys(settings, [key for key in config.keys if key in keys])
            data = _data(scorer, records, text_field, config, cache_dir=Path(scratch) / "cache")
            _fill(frame, scorer, data)
    if any(identifier is not None for identifier in survey.ids):
        frame.insert(0, "id", survey.ids)
    return frame


class _Survey(NamedTuple):
    ids: list[Any]  # One for each record.
    keys: set[str]  # The model's metadata keys that any record has.
    has_text: bool  # Whether any record does.


def _survey(records: Source, text_field: str, config: MetadataConfig) -> _Survey:
    ids = []
    keys: set[str] = set()
    has_text = False
    for record, text in records_with_texts(records, text_field):
        ids.append(follow(record.fields, "id"))
        has_text |= bool(text.strip())
        if len(keys) == len(config.keys):
            continue
        try:
            document = read_document(record.fields, text, config)
        except RecordError as error:
            raise MetalmError(f"{record.place}: {error}\nFix the record.") from None
        keys |= {*document.values, *document.spans}
    return _Survey(ids, keys, has_text)


def records_with_texts(records: Source, text_field: str, keys: Iterable[str] = ()) -> Iterator[tuple[Record, str]]:
    for record in read_records(records, split="test", expected=[text_field, *keys]):
        if isinstance(record, BadRecord):
            raise MetalmError(f"{record.place}: {record.cause}\nFix or remove the record.")
        try:
            yield record, read_text(record.fields, text_field)
        except RecordError as error:
            raise MetalmError(f"{record.place}: {error}\nFix the record, or set text_field.") from None


def _require_usable(values: Mapping[str, Any], scorer: Scorer) -> None:
    """Raise for an unknown key or an unreadable value now. Later, the error would blame a record."""
    scorer.opening({key: value for key, value in values.items() if key not in scorer.config.suffix_keys})


def _with_values(records: Source, text_field: str, values: Mapping[str, Any], path: Path) -> str:
    with path.open("w", encoding="utf-8") as file:
        for _, text in records_with_texts(records, text_field):
            file.write(json.dumps({_TEXT: text, **values}, default=str) + "\n")
    return str(path)


def _data(
    scorer: Scorer, records: Source, text_field: str, config: MetadataConfig, cache_dir: Path
) -> MetadataDataModule:
    stored = stored_description(scorer.module)
    return MetadataDataModule(
        test=records,
        text_field=text_field,
        tokenizer=scorer.vocabulary.tokenizer,
        metadata=config,
        seq_len=scorer.seq_len,
        batch_size=max(scorer.batch_tokens // scorer.seq_len, 1),
        rows="packed" if stored and stored["packed"] else "buckets",  # Every model can take buckets.
        cache_dir=cache_dir,
    )


def _fill(frame: pd.DataFrame, scorer: Scorer, data: MetadataDataModule) -> None:
    scores = score_split(scorer.trainer, scorer.module, data, "test")
    documents = data.pipeline.required_split("test").documents()
    if len(scores.documents) < len(documents.number):
        raise MetalmError("Some records were not scored. Remove trainer.limit_test_batches and fast_dev_run.")
    rows = documents.record[documents.number.searchsorted(scores.documents)]
    frame.loc[rows, "nll"] = scores.losses.sum(axis=1)
    frame.loc[rows, "tokens"] = scores.tokens.sum(axis=1)
    frame.loc[rows, "bytes"] = scores.text_bytes
