"""The GLUE tasks (Wang et al., 2019): their fields on the Hub and in GLUE's own TSV files, labels and metrics."""

import dataclasses
from dataclasses import dataclass

from datamodules.errors import require_choice
from datamodules.sources import HubDataset
from datamodules.store.paired_corpus import Fields, field_template

_PAIR = ("sentence1", "sentence2")
_ENTAILMENT = ("entailment", "not_entailment")


@dataclass(frozen=True)
class GlueTask:
    name: str
    texts: tuple[str, ...]  # As the Hub names them.
    labels: tuple[str, ...]  # In the order of their numbers. Regression has none.
    metrics: tuple[str, ...] = ("accuracy",)
    in_tsv: dict[str, str] = dataclasses.field(default_factory=dict)  # The columns that the TSV files name otherwise.
    headerless: tuple[str, ...] = ()

    @property
    def fields(self) -> Fields:
        is_pair = len(self.texts) > 1
        return Fields(
            first=field_template(self.texts[0]),
            second=field_template(self.texts[1]) if is_pair else None,
            label="label",
            numeric=not self.labels,
            no_label=("", "-1"),  # The Hub's test splits have -1 throughout.
            aliases=self.in_tsv,
            headerless=self.headerless,
        )

    def on_hub(self, split: str) -> HubDataset:
        suffix = "_matched" if self.name == "mnli" and split != "train" else ""
        return HubDataset("nyu-mll/glue", self.name, split + suffix)


_TASKS = [
    GlueTask(
        "cola",
        ("sentence",),
        ("unacceptable", "acceptable"),
        ("accuracy", "matthews"),
        headerless=("source", "label", "mark", "sentence"),
    ),
    GlueTask("sst2", ("sentence",), ("negative", "positive")),
    GlueTask(
        "mrpc",
        _PAIR,
        ("not_equivalent", "equivalent"),
        ("accuracy", "f1"),
        {"sentence1": "#1 String", "sentence2": "#2 String", "label": "Quality"},
    ),
    GlueTask(
        "qqp", ("question1", "question2"), ("not_duplicate", "duplicate"), ("accuracy", "f1"), {"label": "is_duplicate"}
    ),
    GlueTask("stsb", _PAIR, (), ("pearson", "spearman"), {"label": "score"}),
    GlueTask(
        "mnli",
        ("premise", "hypothesis"),
        ("entailment", "neutral", "contradiction"),
        in_tsv={"premise": "sentence1", "hypothesis": "sentence2", "label": "gold_label"},
    ),
    GlueTask("qnli", ("question", "sentence"), _ENTAILMENT),
    GlueTask("rte", _PAIR, _ENTAILMENT),
    GlueTask("wnli", _PAIR, _ENTAILMENT[::-1]),
]


def find_task(name: str) -> GlueTask:
    """By the Hub's name, such as `sst2`, or by that of GLUE's folder, `SST-2`."""
    tasks = {task.name: task for task in _TASKS}
    plain = name.lower().replace("-", "")
    require_choice("data.glue_task", plain, list(tasks))
    return tasks[plain]
