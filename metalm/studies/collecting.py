"""Gather what an experiment's runs have stored, for the analysis."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from datamodules.errors import MetalmError
from datamodules.redaction import shareable
from metalm.evaluation.breakdowns import groups_of, passages
from metalm.evaluation.losses import Scores
from metalm.reports.report import data_text
from metalm.studies import summary
from metalm.studies.outcomes import Outcomes, SplitLosses
from metalm.studies.run_folder import FINISHED
from metalm.studies.runs import Run
from metalm.studies.scoring import stored_curve_key
from metalm.studies.study import Study

_PASSAGES_FOR_EACH_ARM = 2
_SINCE_CHECKPOINT_REMOVED = "since a run's last checkpoint has been removed"


def collect(study: Study, frames: Mapping[str, pd.DataFrame]) -> Outcomes:
    """`frames` names each split's documents."""
    arms = study.arms
    runs = {arm: [study.runs[arm, seed] for seed in arms.seeds] for arm in arms.names}
    results = {arm: [run.folder.read(FINISHED) or {} for run in own] for arm, own in runs.items()}
    notes: list[str] = []
    scores = {split: _scores(study, runs, split, notes) for split in study.data.splits}
    splits = {
        split: _split_losses(study, split, found, frames[split], notes) for split, found in scores.items() if found
    }
    return Outcomes(
        baseline=arms.baseline,
        seeds=arms.seeds,
        intended=study.data.intended,
        views=study.data.views,
        splits=splits,
        answers=_answers(study, runs, notes),
        curves=_curves(study, results, notes),
        passages=_passages(study, scores["validation"]),
        setup=_setup(study, results),
        notes=notes,
        unit="example" if study.data.common.task == "classification" else "token",
    )


def _scores(study: Study, runs: Mapping[str, list[Run]], split: str, notes: list[str]) -> dict[Any, list[Scores]]:
    """By arm and condition. Empty if the split cannot be reported."""
    found = {}
    for arm, own in runs.items():
        for condition in study.scoring.conditions(arm):
            scores: list[Any] = [study.scoring.losses(run, split, condition) for run in own]
            if None not in scores:
                found[arm, condition] = scores
            elif condition != study.data.intended[arm]:
                notes.append(f"{arm} is not scored under {condition} on the {split} data, {_SINCE_CHECKPOINT_REMOVED}.")
            elif split != "validation":
                notes.append(f"The {split} data is not scored, {_SINCE_CHECKPOINT_REMOVED}.")
                return {}
            else:
                url = own[scores.index(None)].folder.url
                raise MetalmError(
                    f"{url} cannot be scored in this way, since its last checkpoint has been removed. "
                    "Undo the change to the evaluation, or remove that folder to train the run again."
                )
    return found


def _split_losses(
    study: Study,
    split: str,
    scores: Mapping[Any, list[Scores]],
    frame: pd.DataFrame,
    notes: list[str],
) -> SplitLosses:
    everything = [one for own in scores.values() for one in own]
    first = everything[0]
    same_documents = all(np.array_equal(one.documents, first.documents) for one in everything)
    same_tokens = all(np.array_equal(one.tokens.sum(axis=1), first.tokens.sum(axis=1)) for one in everything)
    if not (same_documents and same_tokens):
        raise MetalmError(
            f"The arms were scored on different {split} text. Give them the same devices and limit on batches."
        )
    overlap = study.overlap[split]
    kept = ~np.isin(first.documents, overlap.left_out)
    if not kept.any():
        raise MetalmError(f"An arm trains on all the {split} documents that were scored. Raise the limit on batches.")
    if not kept.all():
        notes.append(
            f"{np.count_nonzero(~kept):,} of {len(kept):,} {split} documents are in an arm's training data too, "
            "so they are left out."
        )
    if overlap.is_training_text:
        notes.append(f"Every {split} document is in the training data too, so its loss says nothing of other text.")
    frame = frame.loc[first.documents[kept]].reset_index(drop=True)
    has_bytes = study.data.training[study.arms.baseline].task == "causal_lm"
    return SplitLosses(
        documents=frame,
        tokens=first.tokens.sum(axis=1)[kept],
        text_bytes=first.text_bytes[kept] if has_bytes else None,
        nats={key: np.array([one.losses.sum(axis=1)[kept] for one in own]) for key, own in scores.items()},
        groups=groups_of(frame, study.arms.settings.by),
        is_training_text=overlap.is_training_text,
    )


def _answers(study: Study, runs: Mapping[str, list[Run]], notes: list[str]) -> dict[str, Any]:
    found = {}
    for task in study.scoring.tasks:
        answers = {arm: [study.scoring.answers(run, task) for run in own] for arm, own in runs.items()}
        if any(one is None for own in answers.values() for one in own):
            notes.append(f"{task} is not scored, {_SINCE_CHECKPOINT_REMOVED}.")
        else:
            found[task] = answers
    return found


def _curves(study: Study, results: Mapping[str, list[Any]], notes: list[str]) -> dict[str, Any]:
    keys = {arm: study.scoring.curve_key(arm) for arm in results}
    limits = {limit for *_, limit in keys.values()}
    if len(limits) > 1 or not all(_curves_measured_on(keys[arm], own) for arm, own in results.items()):
        notes.append("There are no curves, since training measured them on other text or under another condition.")
        return {}
    if study.arms.settings.curve_batches:
        notes.append(f"The curves are measured on the first {limits.pop()} validation batches, and the tables on all.")
    return {arm: [result["curve"] for result in own] for arm, own in results.items()}


def _curves_measured_on(key: list[Any], results: list[Any]) -> bool:
    return all(stored_curve_key(result) == key for result in results)


def _passages(study: Study, scores: Mapping[Any, list[Scores]]) -> dict[str, Any]:
    baseline = study.arms.baseline
    intended = {arm: scores[arm, condition] for arm, condition in study.data.intended.items()}
    found = {}
    for arm in intended:
        if arm != baseline:
            coloured = passages(study.data.as_intended(arm), "validation", intended[arm], intended[baseline])
            found[f"Each token's loss in {arm}, against {baseline}"] = coloured[:_PASSAGES_FOR_EACH_ARM]
    return found


def _setup(study: Study, results: Mapping[str, list[Any]]) -> dict[str, Any]:
    arms = study.arms
    settings = arms.settings
    baseline = results[arms.baseline]
    task_metadata = ", ".join(f"{key}: {value}" for key, value in settings.task_metadata.items())
    prefix = f"with {task_metadata} in the arms that trained with it" if task_metadata else "without metadata"
    versions = {result.get("versions", "an earlier metalm") for own in results.values() for result in own}
    sources = {"train": study.data.training[arms.baseline]} | dict.fromkeys(study.data.splits, study.data.common)
    return {
        "model": _model(baseline),
        "data": data_text(sources),
        "training": summary.training_text(baseline),
        "tasks": f"{settings.shots}-shot, {prefix}",
        "arms": {
            arm: {"settings": summary.settings_texts(arms.overrides[arm]), "history": _history(own, baseline)}
            for arm, own in results.items()
        },
        "versions": "; or ".join(sorted(versions)),
    }


def _model(results: list[Any]) -> str:
    """The model in words. A result of format 1 has no such description, so its settings are shown."""
    identity = results[0]["identity"]
    described = (result["model"] for result in results if "model" in result)
    return shareable(next(described, str(identity["model.name_or_path"] or identity["model.config"])))


def _history(results: list[Any], baseline: list[Any]) -> list[str]:
    """An arm's model and its count of training tokens, if they are not the baseline's, and where it branched from."""
    facts = []
    if "model" in results[0] and "model" in baseline[0] and _model(results) != _model(baseline):
        facts.append(_model(results))
    if summary.text_tokens(results) != summary.text_tokens(baseline):
        facts.append(f"{summary.text_tokens(results):,.0f} text tokens")
    origins = [result["branched"] for result in results if result.get("branched")]
    return facts + sorted(
        {f"branched from {shareable(origin['from'])} at step {origin['step']:,}" for origin in origins}
    )
