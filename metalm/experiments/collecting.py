"""Between scoring and analysis: list what the runs have stored in results.json, and read `Results` from there.

The list has all that needed the config or the data, so the report can be written again from the folder alone.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from datamodules.errors import MetalmError, require_choice
from datamodules.metadata.config import MetadataConfig
from datamodules.metadata.document import available_keys, find_value, follow
from datamodules.read.records import Record as SourceRecord
from datamodules.redaction import shareable, without_secrets
from datamodules.split import Split
from metalm.evaluation.breakdowns import document_frame, passages
from metalm.evaluation.losses import Scores
from metalm.evaluation.tasks import Answers
from metalm.experiments.config import ExperimentConfig, Options, Overrides
from metalm.experiments.folders import FINISHED, FORMAT_VERSION, Record, RunFolder, read_record, write_for_all_ranks
from metalm.experiments.planning import Plan, Run, Setting
from metalm.experiments.results import ArmResult, Results, RunResult, ScoredSplit, SettingResult, Trial
from metalm.experiments.scoring import score_files
from metalm.reports.report import data_text

_PASSAGES_FOR_EACH_ARM = 2
_LONGEST_SETTING = 400
_LONGEST_FIELD = 1000
_MOST_RECORDS_READ = 1_000_000  # For fields that nobody has asked for yet.


def trial_results(plan: Plan, setting: str) -> list[Trial]:
    """Of finished trials."""
    trials = []
    for trial in plan.trials(setting):
        (run,) = trial.runs
        loss = math.nan
        if not _has_diverged(run):
            scores = _losses(run, "validation", run.arm.scoring.intended)
            scores = scores.only(~np.isin(scores.documents, trial.overlap["validation"].left_out))
            loss = float(scores.losses.sum() / scores.tokens.sum())
        trials.append(Trial(values=trial.tuned, loss=loss if math.isfinite(loss) else None))
    return trials


def tuned_setting(plan: Plan, name: str) -> Setting:
    """A setting's runs, with the values of its best trial."""
    trials = trial_results(plan, name)
    losses = {trial.loss: trial.values for trial in reversed(trials) if trial.loss is not None}
    if trials and not losses:
        raise MetalmError(f"Every trial of tune diverged{name and f' in {name}'}. Add smaller values to its grid.")
    return plan.setting(name, losses[min(losses)] if trials else {})


def write_results(plan: Plan, settings: Sequence[Setting]) -> None:
    config = plan.config
    options = config.options
    listing = {
        "format_version": FORMAT_VERSION,
        "baseline": config.baseline,
        "unit": "example" if settings[0].baseline.data.task == "classification" else "token",
        **{name: getattr(options, name) for name in ("seeds", "effect", "measure", "by", "id_field")},
        "settings": {setting.name: _list_setting(plan, setting) for setting in settings},
    }
    write_for_all_ranks(f"{config.root}/results.json", json.dumps(listing, default=str).encode())


def _list_setting(plan: Plan, setting: Setting) -> Record:
    config = plan.config
    results = {run: run.folder.read(FINISHED) for run in setting.runs if not _has_diverged(run)}
    notes: list[str] = []
    files = _reported_files(setting, list(results), notes)
    for run, result in results.items():  # Formats 1 and 2 did not count the metadata's tokens.
        files[run]["tokens"] = result["tokens"] or run.all_tokens(result["curve"][-1][0], run.steps)
    has_curves = all(result["curve_scoring"] == run.arm.curve_key for run, result in results.items())
    if not has_curves or len({repr(run.arm.curve_key[-1]) for run in results}) > 1:
        has_curves = False
        notes.append("There are no curves, since training measured them on other text or under another condition.")
    elif batches := config.options.curve_batches:
        sample = f"the first {batches}" if setting.baseline.curve_limit else f"an even sample of about {batches}"
        notes.append(f"The curves are measured on {sample} validation batches, and the tables on all.")

    def entries(runs: Sequence[Run]) -> list[Record]:
        return [{"folder": run.folder.name, "seed": run.seed, **files.get(run, {})} for run in runs]

    by_arm = {name: [results[run] for run in runs if run in results] for name, runs in setting.arms.items()}
    baseline = by_arm[config.baseline] or list(results.values())
    scored = {split for entry in files.values() for split, _, _ in entry["scores"]} | {"validation"}
    return {
        "arms": {
            name: {
                "runs": entries(runs),
                "intended": runs[0].arm.scoring.intended,
                "views": runs[0].arm.scoring.views,
                "settings": settings_texts(config.arms[name]),
                "history": _history(by_arm[name], baseline) if by_arm[name] else [],
            }
            for name, runs in setting.arms.items()
        },
        "budgets": [[multiple, entries(runs)] for multiple, runs in setting.budgets.items()],
        "splits": {split: _list_split(setting, split, config.options) for split in setting.overlap if split in scored},
        "has_curves": has_curves,
        "trials": [shareable(trial) for trial in trial_results(plan, setting.name)],
        "tuned": shareable(setting.tuned),
        "overrides": settings_texts(config.settings[setting.name]),
        "setup": _setup(config, setting, baseline, list(results.values())),
        "passages": _passages(setting),
        "notes": notes,
    }


def _has_diverged(run: Run) -> bool:
    return run.folder.read(FINISHED).get("diverged", False)


def _losses(run: Run, split: str, condition: str) -> Scores:
    name = score_files(run)[0][split, condition]
    if not run.folder.has(name):
        raise MetalmError(
            f"{run.folder.url} cannot be scored in this way, since its last checkpoint has been removed. "
            "Undo the change to the evaluation, or remove that folder to train the run again."
        )
    return Scores.from_arrays(run.folder.read_scores(name))


def _reported_files(setting: Setting, runs: Sequence[Run], notes: list[str]) -> dict[Run, Record]:
    """Each run's scores and answers. What one run lacks is left out for all that it would be compared with."""
    files = {run: score_files(run) for run in runs}
    lacking: dict[Any, str] = {}  # Splits, tasks, or an arm's split under one condition, each with its words.
    for run, (losses, answers) in files.items():
        lacking |= {("task", task): f"{task} is not scored" for task in answers if not run.folder.has(answers[task])}
        for split, condition in (scoring for scoring in losses if not run.folder.has(losses[scoring])):
            if condition != run.arm.scoring.intended:
                words = f"{run.arm.name} is not scored under {condition} on the {split} data"
                lacking[run.arm, split, condition] = words
            elif split == "validation":
                _losses(run, split, condition)  # There is no report without these, and this says why.
            else:
                lacking[split] = f"The {split} data is not scored"
    notes += [f"{words}, since a run's last checkpoint has been removed." for words in lacking.values()]
    return {
        run: {
            "scores": [
                [split, condition, name]
                for (split, condition), name in losses.items()
                if split not in lacking and (run.arm, split, condition) not in lacking
            ],
            "answers": {task: name for task, name in answers.items() if ("task", task) not in lacking},
        }
        for run, (losses, answers) in files.items()
    }


def _list_split(setting: Setting, name: str, options: Options) -> Record:
    data = setting.baseline.scoring.as_intended
    split = data.pipeline.required_split(name)
    documents = split.documents()
    return {
        **vars(setting.overlap[name]),
        "has_bytes": data.task == "causal_lm",  # A masked model scores only some of the text.
        "metadata": data.metadata.to_dict(),
        "source_names": split.source_names,
        "documents": {column: getattr(documents, column).tolist() for column in ("source", "number", "record")},
        "fields": _short_fields(split, options) or [{}] * len(documents.number),
    }


def _short_fields(split: Split, options: Options) -> list[Record]:
    """Each scored record's fields, for a later `--by`: without the text, long values and credentials.

    The fields in `id_field` and `by` are kept as they are, since the report shows them, and two ids may differ only in
    the query of a URL.
    """
    config = split.spec.metadata
    id_field = options.id_field or "id"
    by = [field.partition(":")[0] for field in options.by]
    has_ids = options.id_field or "id" in next(split.records(["id"])).fields
    if split.record_count > _MOST_RECORDS_READ and not (by or has_ids):
        return []
    texts = {field.rpartition(".")[2] for source in split.sources for field in source.origin.corpus.text_fields}
    texts -= {*config.keys, getattr(split.spec, "label_field", None) or "label"}

    def short(fields: Mapping[str, Any]) -> Record:
        nested = {key: short(value) if isinstance(value, Mapping) else value for key, value in fields.items()}
        return {
            key: value
            for key, value in nested.items()
            if key not in texts and (isinstance(value, dict) or len(str(value)) <= _LONGEST_FIELD)
        }

    def values(fields: Mapping[str, Any], keys: Iterable[str]) -> Record:
        """A short value may stand in a long list of metadata entries, so each is taken out by itself."""
        return {config.paths.get(key, key): find_value(fields, key, config) for key in keys}

    def stored(fields: Mapping[str, Any]) -> Record:
        unasked = {**fields, **values(fields, sorted({*available_keys(fields), *config.paths} - texts))}
        asked = values(fields, by) | {id_field: fields.get(id_field, follow(fields, id_field))}
        return without_secrets(short(unasked)) | {key: value for key, value in asked.items() if value is not None}

    # Of a table's columns, only those that are named here are read.
    return [
        stored(record.fields) for record in split.records([id_field, "url", "timestamp", *by, *config.paths.values()])
    ]


def _passages(setting: Setting) -> dict[str, Any]:
    def scores(runs: Sequence[Run]) -> list[Scores]:
        return [_losses(run, "validation", run.arm.scoring.intended) for run in runs if not _has_diverged(run)]

    baseline = setting.baseline.name
    by_arm = {name: scores(runs) for name, runs in setting.arms.items()}
    return {
        f"Each token's loss in {name}, against {baseline}": passages(
            runs[0].arm.scoring.as_intended, "validation", by_arm[name], by_arm[baseline]
        )[:_PASSAGES_FOR_EACH_ARM]
        for name, runs in setting.arms.items()
        if name != baseline and by_arm[name] and by_arm[baseline]
    }


# What was run, in words.


def _setup(
    config: ExperimentConfig, setting: Setting, baseline: Sequence[Record], results: Sequence[Record]
) -> dict[str, str]:
    options = config.options
    values = ", ".join(f"{key}: {value}" for key, value in options.task_metadata.items())
    prefix = f"with {values} in the arms that trained with it" if values else "without metadata"
    scored = dict.fromkeys(setting.overlap, setting.baseline.scoring.as_intended)
    return {
        "model": _model_text(baseline) if baseline else "not recorded",
        "data": data_text({"train": setting.baseline.data} | scored),
        "training": _training_text(baseline) if baseline else "every run diverged",
        "tasks": f"{options.shots}-shot, {prefix}",
        "versions": "; or ".join(sorted({result["versions"] for result in results})),
    }


def settings_texts(settings: Overrides) -> dict[str, str]:
    """A report is passed around, so it has no secrets or folders, and little of a list of records."""
    texts = {}
    for key, value in shareable(settings).items():
        is_plain = isinstance(value, str) and value.isprintable() and value == value.strip() and value
        text = value if is_plain else json.dumps(value, ensure_ascii=False, default=str)
        texts[key] = text if len(text) <= _LONGEST_SETTING else text[:_LONGEST_SETTING] + "…"
    return texts


def _model_text(results: Sequence[Record]) -> str:
    """A result of format 1 has no description of its model, so its settings are shown."""
    identity = results[0]["identity"]
    described = (result["model"] for result in results if "model" in result)
    return shareable(next(described, str(identity.get("model.name_or_path") or identity.get("model.config"))))


def _training_text(results: Sequence[Record]) -> str:
    identity = results[0]["identity"]
    optimizer, rate = identity.get("model.optimizer"), identity.get("model.learning_rate")
    if isinstance(optimizer, dict):
        rate = optimizer.get("init_args", {}).get("lr") if rate is None else rate
        optimizer = optimizer.get("class_path", optimizer)
    steps = f" in {results[0]['steps']:,} steps" if "steps" in results[0] else ""
    is_pretrained = identity.get("model.name_or_path") and identity.get("model.pretrained")
    start = "from pretrained weights" if is_pretrained else "from scratch"
    schedule = "" if identity.get("model.lr_scheduler") else f", {identity.get('model.schedule')} schedule"
    devices = sorted({result["devices"] for result in results if "devices" in result})
    return "; ".join([f"{_tokens_text(results)}{steps}, {start}", f"{optimizer} at {rate}{schedule}", *devices])


def _tokens_text(results: Sequence[Record]) -> str:
    return f"{np.mean([result['curve'][-1][0] for result in results]):,.0f} text tokens"


def _history(results: Sequence[Record], baseline: Sequence[Record]) -> list[str]:
    """An arm's model and its count of training tokens, if they are not the baseline's, and where it branched from."""
    texts = [_model_text, _tokens_text] if "model" in results[0] and "model" in baseline[0] else [_tokens_text]
    origins = [result["branched"] for result in results if result.get("branched")]
    branches = {f"branched from {shareable(origin['from'])} at step {origin['step']:,}" for origin in origins}
    return [text(results) for text in texts if text(results) != text(baseline)] + sorted(branches)


# Reading needs nothing but the folder.


def read_results(root: str, baseline: str | None = None, by: Sequence[str] | None = None) -> Results:
    """`baseline` and `by` replace the experiment's own."""
    remedy = "It is written when an experiment's runs have all finished: run metalm experiment with its config."
    listing = read_record(f"{root}/results.json", remedy)
    baseline = baseline or listing["baseline"]
    by = listing["by"] if by is None else by
    settings = {}
    for name, setting in listing["settings"].items():
        require_choice("baseline", baseline, list(setting["arms"]))
        if baseline != listing["baseline"]:
            setting["budgets"] = []  # They are runs of the old baseline.
        settings[name] = _read_setting(root, setting, by, listing["id_field"])
    shared = {name: listing[name] for name in ("seeds", "effect", "measure", "unit")}
    return Results(settings=settings, baseline=baseline, by=by, **shared)


def _read_setting(root: str, listing: Record, by: Sequence[str], id_field: str | None) -> SettingResult:
    reference: dict[str, Scores] = {}  # By split, the first scores that are read, before any document is left out.

    def read_scores(folder: RunFolder, split: str, name: str) -> Scores:
        scores = Scores.from_arrays(folder.read_scores(name))
        first = reference.setdefault(split, scores)
        same_documents = np.array_equal(scores.documents, first.documents)
        if not (same_documents and np.array_equal(scores.tokens.sum(axis=1), first.tokens.sum(axis=1))):
            raise MetalmError(
                f"The arms were scored on different {split} text. Give them the same devices and limit on batches."
            )
        return scores.only(~np.isin(scores.documents, listing["splits"][split]["left_out"]))

    def read_run(entry: Record) -> RunResult:
        folder = RunFolder(root, entry["folder"])
        result = folder.read(FINISHED)
        if not result:
            raise MetalmError(f"{folder.url}/{FINISHED} is missing. Run the experiment again.")
        if result.get("diverged"):
            return RunResult(seed=entry["seed"], diverged=True)
        return RunResult(
            seed=entry["seed"],
            scores={(split, condition): read_scores(folder, split, name) for split, condition, name in entry["scores"]},
            answers={task: Answers.from_arrays(folder.read_scores(name)) for task, name in entry["answers"].items()},
            curve=result["curve"] if listing["has_curves"] else (),
            tokens=entry["tokens"],
            weights=result["weights"],
            flops=result["flops"],
        )

    arms = {
        name: ArmResult(**arm | {"runs": list(map(read_run, arm["runs"]))}) for name, arm in listing["arms"].items()
    }
    budgets = {multiple: list(map(read_run, entries)) for multiple, entries in listing["budgets"]}
    notes = []
    splits = {}
    for name, split in listing["splits"].items():
        scored = reference[name].documents if name in reference else np.array(split["documents"]["number"])
        kept = scored[~np.isin(scored, split["left_out"])]
        if not len(kept):
            raise MetalmError(
                f"An arm trains on all the {name} documents that were scored. Raise the limit on batches."
            )
        if len(kept) < len(scored):
            count = f"{len(scored) - len(kept):,} of {len(scored):,}"
            notes.append(f"{count} {name} documents are in an arm's training data too, so they are left out.")
        if split["is_training_text"]:
            notes.append(f"Every {name} document is in the training data too, so its loss says nothing of other text.")
        stored: Any = _StoredSplit(split)
        frame = document_frame(stored, MetadataConfig(**split["metadata"]), by, id_field).loc[kept]
        splits[name] = ScoredSplit(
            documents=frame.reset_index(drop=True),
            has_bytes=split["has_bytes"],
            is_training_text=split["is_training_text"],
        )
    return SettingResult(
        arms=arms,
        splits=splits,
        budgets=budgets,
        trials=[Trial(**trial) for trial in listing["trials"]],
        notes=notes + listing["notes"],
        **{name: listing[name] for name in ("tuned", "overrides", "setup", "passages")},
    )


class _StoredSplit:
    """Stands in for a `Split` in `document_frame`."""

    def __init__(self, listing: Record) -> None:
        self._listing = listing
        self.source_names = listing["source_names"]

    def documents(self) -> SimpleNamespace:
        columns = self._listing["documents"]
        return SimpleNamespace(**{name: np.array(column, np.int64) for name, column in columns.items()})

    def records(self, fields: Sequence[str] = ()) -> Iterator[SourceRecord]:
        return (SourceRecord("results.json", each) for each in self._listing["fields"])
