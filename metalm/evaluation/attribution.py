"""`attribute`: rank the values of a key by how likely each makes a text."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import lightning as L
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from datamodules.errors import MetalmError, printable, require_at_least, suggestion
from datamodules.metadata.formats import format_of
from datamodules.read.options import Source
from lightning_modules.causal_lm import CausalLM
from metalm.evaluation.accuracy import share_interval
from metalm.evaluation.losses import record_id, records_with_texts
from metalm.evaluation.scorer import Scorer, kept_on_device
from metalm.evaluation.trees import Request
from metalm.reports.exhibits import Cell, Number, Plot, Table
from metalm.reports.report import Report, model_text, versions

# Each candidate costs a pass over all the text, and a key such as `url` has a value for each record.
_MOST_DEFAULT_CANDIDATES = 64
_TOKENS_AT_ONCE = 2**23
_MOST_TABLE_COLUMNS = 12


class _Text(NamedTuple):
    id: str | int
    tokens: np.ndarray
    values: dict[str, Any]


def attribute(
    model: CausalLM | str | Path,
    records: Source | pd.DataFrame,
    key: str,
    candidates: Sequence[Any] | None = None,
    *,
    max_tokens: int | None = None,
    keep_other_keys: bool = False,
    text_field: str = "text",
    seq_len: int | None = None,
    batch_tokens: int | None = None,
    trainer: L.Trainer | None = None,
) -> "Attribution":
    """Score each text under each candidate value of a key, and say how often the true value is the likeliest.

    Example:
        ```python
        report = metalm.attribute("distilbert/distilgpt2", "train.jsonl", "source")
        print(report.data["accuracy"])
        ```

    Args:
        model: A module, a checkpoint, an export, or a Hub name.
        records: The texts. Those that have a value for the key count for the accuracy.
        key: A key of the model's prefix, such as `source`.
        candidates: The values to try. By default those that the records have, as the model's format writes them.
        max_tokens: Score only the start of each text.
        keep_other_keys: Also show each record's other metadata, which may give the answer away.
        text_field: The field, or dotted path, that holds the text.
        seq_len: The longest input. By default that of training, or else the model's positions up to 2,048.
        batch_tokens: The size of a batch on each device. By default 2,048, and 16,384 on a GPU.
        trainer: Chooses the device and the precision. By default, as the model last ran.
    """
    if max_tokens is not None:
        require_at_least("max_tokens", max_tokens, 1)
    scorer = Scorer(model, [key], seq_len=seq_len, batch_tokens=batch_tokens, trainer=trainer)
    keys = [name for name in scorer.config.keys if name not in scorer.config.suffix_keys]
    if key not in keys:
        raise MetalmError(f"The model's prefix has no key {key!r}, only {keys}.{suggestion(key, keys)}")
    texts = []
    for number, (record, text) in enumerate(records_with_texts(records, text_field, scorer.config.keys)):
        tokens = scorer.encode([text])[0][:max_tokens].copy()
        texts.append(_Text(record_id(record.fields, number), tokens, scorer.prefix_values(record, text)))
    truths = [_written(scorer, key, text.values[key]) if key in text.values else None for text in texts]
    values = _candidates(scorer, key, candidates, texts)
    with kept_on_device(scorer.module):
        nats = _nats(scorer, texts, [{key: value} for value in values.values()], keep_other_keys)
    ids = pd.Index([text.id for text in texts], name="id")
    losses = pd.DataFrame(nats, index=ids.map(str) if ids.dtype == object else ids, columns=list(values))
    setup = {"model": model_text(scorer.module, model), "versions": versions()}
    return Attribution(key, losses, truths, np.array([len(text.tokens) for text in texts]), setup)


def _written(scorer: Scorer, key: str, value: Any) -> str | None:
    """A value as the prefix shows it, so that two dates of one year are one candidate. None if it cannot be read."""
    try:
        return format_of(key).value(key, value, scorer.config) or None
    except ValueError:
        return None


def _candidates(scorer: Scorer, key: str, candidates: Sequence[Any] | None, texts: list[_Text]) -> dict[str, Any]:
    """A value for each candidate, by how it is written."""
    if isinstance(candidates, str):
        raise MetalmError(f"candidates is a list. Write [{candidates!r}, ...].")
    in_records = [text.values[key] for text in texts if key in text.values]
    values: dict[str, Any] = {}
    for value in in_records if candidates is None else candidates:
        written = _written(scorer, key, value)
        if written is not None:
            values.setdefault(written, value)
        elif candidates is not None:
            raise MetalmError(f"The candidate {value!r} cannot be written as a value of {key!r}. Mend or remove it.")
    if len(values) < 2:
        raise MetalmError(f"There is nothing to rank: the values of {key!r} are {list(values)}. Give `candidates`.")
    if candidates is None and len(values) > _MOST_DEFAULT_CANDIDATES:
        raise MetalmError(
            f"The records have {len(values):,} values of {key!r}, and each costs a pass over all the text. "
            "Give `candidates`."
        )
    return dict(sorted(values.items())) if candidates is None else values


def _nats(scorer: Scorer, texts: list[_Text], candidates: list[dict[str, Any]], keep_other_keys: bool) -> np.ndarray:
    """The summed loss of each text under each candidate, as [texts, candidates].

    A text is chunked at the same places for every candidate, so that only the prefix differs.
    """
    nats = np.zeros((len(texts), len(candidates)))
    requests: list[Request] = []
    owners: list[int] = []  # The text of each chunk.
    pending_tokens = 0
    for number, text in enumerate(texts):
        openings = [scorer.opening((text.values if keep_other_keys else {}) | values) for values in candidates]
        budget = scorer.seq_len - max(map(len, openings))
        for start in range(0, len(text.tokens), budget):
            chunk = text.tokens[start : start + budget]
            requests += [scorer.request(opening, chunk, len(chunk)) for opening in openings]
            owners.append(number)
        pending_tokens += len(text.tokens) * len(openings)
        if requests and (pending_tokens >= _TOKENS_AT_ONCE or number == len(texts) - 1):
            np.add.at(nats, owners, scorer.likelihoods(requests).nats.reshape(len(owners), -1))
            requests, owners, pending_tokens = [], [], 0
    if not nats.any():
        raise MetalmError("The records have no text. Check the source and text_field.")
    return nats


class Attribution(Report):
    """The result of `attribute`.

    `losses` is a DataFrame of summed nats, with a row for each record and a column for each candidate. `items` has
    each record's true value, its likeliest one, and the rank of the true one.
    """

    _title: ClassVar[str] = "Which value makes a text likeliest?"

    def __init__(
        self, key: str, losses: pd.DataFrame, truths: list[str | None], tokens: np.ndarray, setup: dict[str, str]
    ) -> None:
        names = list(losses.columns)
        nats = losses.to_numpy()
        likeliest = nats.argmin(axis=1)
        true = np.array([names.index(truth) if truth in names else -1 for truth in truths])
        judged = (true >= 0) & (tokens > 0)
        true_nats = nats[np.arange(len(nats)), true]
        # A tie counts against the true value, or a model that ignores the prefix would favour the first candidate.
        ranks = (nats <= true_nats[:, None]).sum(axis=1)
        self.losses = losses
        self.items = pd.DataFrame(
            {
                "id": losses.index,
                "true": truths,
                "likeliest": np.where(tokens > 0, np.array(names, object)[likeliest], np.array(None)),
                "rank": pd.Series(ranks, dtype="Int64").where(judged),
                "tokens": tokens,
            }
        )
        by_truth = {}
        for column in np.unique(true[judged]):
            rows = judged & (true == column)
            excess = (nats[rows] - true_nats[rows, None]).sum(axis=0) / tokens[rows].sum()
            by_truth[names[column]] = {
                "texts": int(rows.sum()),
                "accuracy": float((ranks[rows] == 1).mean()),
                "likeliest": dict(zip(names, np.bincount(likeliest[rows], minlength=len(names)).tolist(), strict=True)),
                "loss_minus_true": dict(zip(names, excess.tolist(), strict=True)),
            }
        data: dict[str, Any]
        data = {"kind": "attribution", "key": key, "candidates": names, "texts": len(nats), "judged": int(judged.sum())}
        data |= dict.fromkeys(["accuracy", "accuracy_interval", "mean_rank", "commonest_share"])
        if judged.any():
            is_right = ranks[judged] == 1
            low, high = share_interval(int(is_right.sum()), len(is_right))
            commonest = np.bincount(true[judged]).max() / len(is_right)
            data |= {"accuracy": is_right.mean(), "accuracy_interval": [low, high], "commonest_share": commonest}
            data["mean_rank"] = ranks[judged].mean()
            data["answer"] = (
                f"The true {key} is the likeliest of {len(names)} for {is_right.mean():.1%} of {len(is_right):,} texts "
                f"(95%: {low:.1%} to {high:.1%}). Always naming the commonest would be right for {commonest:.1%}."
            )
        left_out = "texts count for no accuracy: they are empty, or their true value is missing or no candidate."
        conclusions = [] if judged.all() else [f"{(~judged).sum():,} {left_out}"]
        super().__init__(data | {"by_true_value": by_truth, "conclusions": conclusions, "setup": setup})

    def _tables(self) -> list[Table]:
        names = self.data["candidates"]
        by_truth = self.data["by_true_value"]
        rows: list[list[Cell]]
        if not by_truth:
            counts = self.items["likeliest"].value_counts()
            rows = [[name, Number(counts.get(name, 0), ",")] for name in names]
            return [Table("The likeliest value", [self.data["key"], "texts"], rows)]
        rows = [[name, Number(row["texts"], ","), Number(row["accuracy"], ".3f")] for name, row in by_truth.items()]
        tables = [
            Table("How often the true value is the likeliest", ["true value", "texts", "accuracy"], rows, "accuracy")
        ]
        if len(names) > _MOST_TABLE_COLUMNS:
            return tables
        matrices = [
            ("Loss with the value given, minus that with the true one (nats per token)", "loss_minus_true", "+.4f"),
            ("Texts for which each value is the likeliest", "likeliest", ","),
        ]
        for title, field, style in matrices:
            rows = [[name, *(Number(row[field][value], style) for value in names)] for name, row in by_truth.items()]
            tables.append(Table(title, ["true value", *names], rows, field))
        return tables

    def _details(self) -> dict[str, pd.DataFrame]:
        return {"items": self.items, "losses": self.losses.reset_index(allow_duplicates=True)}

    def _figures(self) -> list[Plot]:
        names = self.data["candidates"]
        by_truth = self.data["by_true_value"]
        if not by_truth:
            return []
        excess = np.array([[row["loss_minus_true"][name] for name in names] for row in by_truth.values()])
        figure = Figure(figsize=(8.5, min(2.5 + 0.35 * len(by_truth), 12)), layout="constrained")
        axes = figure.add_subplot(xlabel="value given", ylabel="true value")
        extent = max(np.abs(excess).max(), 1e-9)
        image = axes.pcolormesh(excess, cmap="RdBu_r", vmin=-extent, vmax=extent, edgecolors="white", linewidth=0.5)
        axes.set_xticks(
            np.arange(len(names)) + 0.5, list(map(printable, names)), rotation=45, ha="right", parse_math=False
        )
        axes.set_yticks(np.arange(len(by_truth)) + 0.5, list(map(printable, by_truth)), parse_math=False)
        axes.invert_yaxis()
        figure.colorbar(image, label="loss minus true (nats per token)")
        frame = pd.DataFrame(excess, pd.Index(by_truth, name="true value"), names).reset_index(allow_duplicates=True)
        return [Plot("loss_minus_true", "The loss with each value given, minus that with the true one", figure, frame)]

    def _scalars(self) -> Iterator[tuple[str, float, int]]:
        if self.data["judged"]:
            yield f"attribute/accuracy/{self.data['key']}", self.data["accuracy"], 0
