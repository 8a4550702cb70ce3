"""`evaluate`: a model's accuracy on downstream tasks, as a report."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import lightning as L
import numpy as np
import pandas as pd
from scipy import stats

from datamodules.errors import MetalmError
from datamodules.read.options import Source
from datamodules.redaction import shareable
from lightning_modules.causal_lm import CausalLM
from metalm.evaluation.scorer import Scorer, kept_on_device
from metalm.evaluation.tasks import Answers, answer_with, read_task
from metalm.reports.exhibits import Cell, Number, Table, joined_by_id
from metalm.reports.report import Report, model_text, versions
from metalm.reports.statistics import Interval

_COLUMNS = ["items", "accuracy [95%]", "accuracy_norm", "chance", "bits per byte"]


def evaluate(
    model: CausalLM | str | Path,
    tasks: Mapping[str, Source | pd.DataFrame],
    shots: int = 0,
    metadata: Mapping[str, Any] | None = None,
    *,
    shots_from: Mapping[str, Source | pd.DataFrame] | None = None,
    seed: int = 0,
    max_items: int | None = None,
    seq_len: int | None = None,
    batch_tokens: int | None = None,
    trainer: L.Trainer | None = None,
) -> "Evaluation":
    """Score a causal language model on multiple choice, cloze and minimal pairs.

    Example:
        ```python
        quiz = [{"query": "Gulls eat", "choices": ["fish", "ledgers"], "gold": 0}]
        report = metalm.evaluate("distilbert/distilgpt2", {"quiz": quiz})
        print(report.data["tasks"]["quiz"]["accuracy"])
        ```

    Args:
        model: A module, a checkpoint, an export, or a Hub name.
        tasks: The source of each task's items, by name. An item is `{"query": ..., "choices": [...], "gold": 0}`,
            or has the columns that a suite such as HellaSwag or MMLU is published in.
        shots: Solved examples to put before each query.
        metadata: Values to use in place of each item's own. `{}` gives no prefix.
        shots_from: The source of a task's shots, by name. By default they are other items of the task.
        seed: Decides which examples are the shots.
        max_items: Score only this many items of each task, spaced evenly.
        seq_len: The longest input. By default that of training, or else the model's positions up to 2,048.
        batch_tokens: The size of a batch on each device. By default 2,048, and 16,384 on a GPU.
        trainer: Chooses the device and the precision. By default, as the model last ran.
    """
    if not isinstance(tasks, Mapping) or not tasks:
        raise MetalmError('Give each task a name and a source, as in {"arc": "arc_easy.jsonl"}.')
    shots_from = shots_from or {}
    for name in shots_from:
        if name not in tasks:
            raise MetalmError(f"shots_from names {name!r}, which is none of the tasks {list(tasks)}.")
    loaded = [
        read_task(name, source, max_items, shots=shots, shots_from=shots_from.get(name), seed=seed)
        for name, source in tasks.items()
    ]
    scorer = Scorer(model, metadata or (), seq_len=seq_len, batch_tokens=batch_tokens, trainer=trainer)
    with kept_on_device(scorer.module):
        answers = {task.name: answer_with(scorer, task, metadata) for task in loaded}
    origins = [f"{t.name}: {len(t.items):,} items from {shareable(t.items[0].record.place)} on" for t in loaded]
    settings = {
        "kind": "evaluation",
        "model": shareable(model) if isinstance(model, str | Path) else None,
        "setup": {"model": model_text(scorer.module, model), "tasks": "; ".join(origins), "versions": versions()},
        "shots": shots,
        "seed": seed,
        "seq_len": scorer.seq_len,
        "metadata": None if metadata is None else {key: str(value) for key, value in metadata.items()},
    }
    return Evaluation(settings, answers)


def share_interval(hits: int, trials: int) -> list[float]:
    """Wilson's 95% interval for a share."""
    return [float(end) for end in stats.binomtest(hits, trials).proportion_ci(method="wilson")]


class Evaluation(Report):
    """The result of `evaluate`. `items` is a DataFrame with a row for each item."""

    _title: ClassVar[str] = "Downstream tasks"

    def __init__(self, settings: dict[str, Any], answers: dict[str, Answers]) -> None:
        tasks = {name: _figures(results) for name, results in answers.items()}
        notes = [note for name, results in answers.items() for note in _notes(name, results, settings["seq_len"])]
        conclusions = [_scoring_sentence(settings, answers), *notes]
        accuracies = ", ".join(f"{figures['accuracy']:.1%} on {name}" for name, figures in tasks.items())
        answer = f"The accuracy is {accuracies}."
        super().__init__(settings | {"tasks": tasks, "answer": answer, "conclusions": conclusions})
        self.items = joined_by_id([_frame(name, results) for name, results in answers.items()])

    def _tables(self) -> list[Table]:
        tasks = self.data["tasks"]
        tables = [Table("Tasks", ["task", *_COLUMNS], [_row(name, figures) for name, figures in tasks.items()])]
        for name, task in tasks.items():
            if task["groups"]:
                rows = [_row(group, figures) for group, figures in task["groups"].items()]
                tables.append(Table(f"{name}, by group", ["group", *_COLUMNS], rows))
        return tables

    def _details(self) -> dict[str, pd.DataFrame]:
        return {"items": self.items}

    def _scalars(self) -> Iterator[tuple[str, float, int]]:
        for name, figures in self.data["tasks"].items():
            for figure in ("accuracy", "accuracy_norm", "bits_per_byte"):
                yield f"evaluate/{figure}/{name}", figures[figure], 0


def _figures(answers: Answers) -> dict[str, Any]:
    def with_interval(items: np.ndarray) -> dict[str, Any]:
        interval = share_interval(int(answers.correct[items].sum()), len(items))
        return answers.figures(items) | {"accuracy_interval": interval}

    members = pd.Series(answers.groups).groupby(answers.groups, sort=False).indices
    groups = {group: with_interval(items) for group, items in members.items()} if len(members) > 1 else {}
    counts = {name: int(getattr(answers, name).sum()) for name in ("tied", "cut", "prefixed")}
    return with_interval(np.arange(len(answers.ids))) | counts | {"groups": groups}


def _scoring_sentence(settings: dict[str, Any], answers: dict[str, Answers]) -> str:
    prefixed = sum(int(results.prefixed.sum()) for results in answers.values())
    items = sum(len(results.ids) for results in answers.values())
    if settings["metadata"]:
        metadata = "the metadata " + ", ".join(f"{key}: {value}" for key, value in settings["metadata"].items())
    elif prefixed:
        metadata = f"their own metadata, which {prefixed:,} have"
    else:
        metadata = "no metadata"
    model = f" by {settings['model']}" if settings["model"] else ""
    return f"{items:,} items were scored {settings['shots']}-shot{model}, with {metadata}."


def _notes(name: str, answers: Answers, seq_len: int) -> Iterator[str]:
    if answers.cut.any():
        yield f"{name}: {answers.cut.sum():,} items lost their start, to fit seq_len {seq_len}."
    if answers.tied.any():
        yield f"{name}: in {answers.tied.sum():,} items the likeliest choices tie, and the first is taken."


def _frame(name: str, answers: Answers) -> pd.DataFrame:
    columns = {
        "task": name,
        "id": answers.ids,
        "group": answers.groups,
        "correct": answers.correct,
        "correct_norm": answers.correct_norm,
        "nll": answers.nats,
        "bytes": answers.bytes,
    }
    return pd.DataFrame(columns)


def _row(name: str, figures: dict[str, Any]) -> list[Cell]:
    return [
        name,
        Number(figures["items"], ","),
        Number(Interval(figures["accuracy"], *figures["accuracy_interval"]), ".4f"),
        Number(figures["accuracy_norm"]),
        Number(figures["chance"], ".2f"),
        Number(figures["bits_per_byte"]),
    ]
