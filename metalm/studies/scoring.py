"""Score an experiment's finished runs from their checkpoints, and keep each result in the run's folder."""

import dataclasses
import functools
import itertools
import json
import pydoc
from collections.abc import Sequence
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_info

from datamodules.errors import MetalmError
from datamodules.lightning_internals import start_method
from datamodules.redaction import without_secrets
from metalm.evaluation.losses import Scores, score_split
from metalm.evaluation.scorer import Scorer
from metalm.evaluation.tasks import Answers, answer_with, few_shot_contexts, read_task
from metalm.studies.arms import Arms
from metalm.studies.matching import MatchedData
from metalm.studies.run_folder import FINISHED, digest
from metalm.studies.runs import Run, silent_trainer

_LIMITS = {"validation": "limit_val_batches", "test": "limit_test_batches"}


class Scoring:
    """Each result is stored under a key of all its inputs, so after a change only the affected ones are redone."""

    def __init__(self, arms: Arms, data: MatchedData, trained_on: Sequence[int]) -> None:
        """`trained_on` has the numbers of the validation documents that an arm trains on."""
        self._trained_on = trained_on
        self._arms = arms
        self._data = data
        settings = arms.settings
        self.tasks = {name: read_task(name, source, settings.task_items) for name, source in settings.tasks.items()}
        self._task_digests = {name: task.digest for name, task in self.tasks.items()}
        if self.tasks and data.training[arms.baseline].task != "causal_lm":
            raise MetalmError("Downstream tasks need a causal language model. Remove tasks.")
        # Called for their errors, so that unknown keys and too many shots are refused before any training.
        for arm in arms.names:
            self._task_metadata(arm)
        for task in self.tasks.values():
            few_shot_contexts(task, task, settings.shots)

    def conditions(self, arm: str) -> list[str]:
        return [condition for name, condition in self._data.scoring if name == arm]

    def has_work(self, run: Run) -> bool:
        is_missing_scores = bool(self._missing_losses(run) or self._missing_tasks(run))
        return is_missing_scores and run.folder.final_checkpoint() is not None

    def complete(self, run: Run) -> None:
        if not self.has_work(run):
            return
        rank_zero_info(f"Scoring arm {run.arm}, seed {run.seed}")
        passes = self._missing_losses(run)
        tasks = self._missing_tasks(run)
        module = _final_module(run)
        config = self._arms.scoring_configs[run.arm]
        trainer = silent_trainer(config)
        if start_method(trainer) is not None:  # Forked ranks could not hand their results back.
            trainer = silent_trainer(config, devices=1, strategy="auto")
        for split, condition in passes:
            scores = score_split(trainer, module, self._data.scoring[run.arm, condition], split)
            run.folder.write_scores(self._losses_key(run, split, condition), scores.to_arrays())
        for name in tasks:
            scorer = Scorer(module, trainer=trainer)
            shots = self._arms.settings.shots
            answers = answer_with(scorer, self.tasks[name], shots=shots, metadata=self._task_metadata(run.arm))
            run.folder.write_scores(self._task_key(run, name), dataclasses.asdict(answers))

    def losses(self, run: Run, split: str, condition: str) -> Scores | None:
        """None if the run was never scored in this way, and its checkpoint is gone."""
        key = self._losses_key(run, split, condition)
        if run.folder.has_scores(key):
            return Scores.from_arrays(run.folder.read_scores(key))
        if (split, condition) == ("validation", self._data.intended[run.arm]):
            return self._format_1_losses(run)
        return None

    def answers(self, run: Run, task: str) -> Answers | None:
        key = self._task_key(run, task)
        if not run.folder.has_scores(key):
            return None
        arrays: dict[str, Any] = run.folder.read_scores(key)
        for name in ("ids", "groups"):
            arrays[name] = arrays[name].tolist()
        return Answers(**arrays)

    def curve_data(self, arm: str) -> Any:
        return self._data.as_intended(arm).replace(unscored={"validation": self._trained_on})

    def curve_key(self, arm: str) -> list[Any]:
        """What the points of a curve are measured on."""
        data = self._data.as_intended(arm)
        options = self._arms.configs[arm].config
        limit = options.curve_batches or options.trainer.limit_val_batches
        key = [
            data.pipeline.required_split("validation").digests(),
            data.metadata.condition,
            data.metadata.leave_out,
            *([digest(self._trained_on)] if self._trained_on else []),
            limit,
        ]
        return json.loads(json.dumps(key))

    def _missing_losses(self, run: Run) -> list[tuple[str, str]]:
        """The splits and conditions that the run has no stored losses for."""
        missing = []
        for split, condition in itertools.product(self._data.splits, self.conditions(run.arm)):
            if not run.folder.has_scores(self._losses_key(run, split, condition)):
                missing.append((split, condition))
        return missing

    def _missing_tasks(self, run: Run) -> list[str]:
        return [name for name in self.tasks if not run.folder.has_scores(self._task_key(run, name))]

    def _losses_key(self, run: Run, split: str, condition: str) -> list[Any]:
        data = self._data.scoring[run.arm, condition]
        trainer = self._arms.scoring_configs[run.arm].config.trainer
        limit = trainer[_LIMITS[split]]
        batches = None if limit is None else [limit, data.batch_size, run.data.trainer.world_size]
        return [
            _identity_digest(run),
            data.pipeline.required_split(split).digests(),
            data.pipeline.required_split(split).source_names,  # Documents are numbered by these.
            data.spec.fixed_settings(),
            batches,
            trainer.precision,
        ]

    def _task_key(self, run: Run, task: str) -> list[Any]:
        precision = self._arms.scoring_configs[run.arm].config.trainer.precision
        settings = [self._arms.settings.shots, self._task_metadata(run.arm), precision]
        return [_identity_digest(run), self._task_digests[task], settings]

    def _task_metadata(self, arm: str) -> dict[str, Any]:
        """The values of `task_metadata` for the keys in this arm's prefix. Empty if it never saw real metadata."""
        given = self._arms.settings.task_metadata
        known = {key for data in self._data.training.values() for key in data.metadata.keys}
        for key in given:
            if key not in known:
                raise MetalmError(f"task_metadata names {key!r}, and the arms' keys are {sorted(known)}.")
        config = self._data.training[arm].metadata
        if config.condition != "real":
            return {}
        shown = set(config.keys) - {*config.leave_out, *config.suffix_keys}
        return {key: value for key, value in given.items() if key in shown}

    def _format_1_losses(self, run: Run) -> Scores | None:
        """Format 1 kept the validation losses in result.json. Use them if they are of the documents scored now."""
        result = run.folder.read(FINISHED) or {}
        if "document_losses" not in result:
            return None
        # The keys' last entry, the limit on batches, may differ. The count of documents is checked instead.
        if stored_curve_key(result)[:3] != self.curve_key(run.arm)[:3]:  # type: ignore[index]
            return None
        chunks = self._data.as_intended(run.arm).pipeline.required_split("validation").table[:]
        documents, rows = np.unique(chunks["number"], return_inverse=True)
        if len(documents) != len(result["document_losses"]):
            return None
        scores = Scores.zeros(documents)
        scores.losses[:, 0] = result["document_losses"]
        scores.tokens[:, 0] = result["document_tokens"]
        np.add.at(scores.text_bytes, rows, chunks["bytes"])
        return scores


def stored_curve_key(result: dict[str, Any]) -> list[Any] | None:
    """The value of `Scoring.curve_key` while a run trained. None if it changed during the run."""
    if result["format_version"] > 1:
        return result["curve_scoring"]
    return [*result["identity"]["evaluation"], result["identity"]["trainer.limit_val_batches"]]


@functools.lru_cache(maxsize=1)
def _identity_digest(run: Run) -> str:
    """From the stored record, since a later release may add to a run's identity."""
    return digest((run.folder.read(FINISHED) or {})["identity"])


def _final_module(run: Run) -> Any:
    model = run.config.config.model
    kind: Any = pydoc.locate(model.class_path)
    permissions = {name: True for name in ("trust_remote_code", "allow_pickle") if model.init_args.get(name)}
    arguments = model.init_args.as_dict()
    secrets = {name: arguments[name] for name in arguments.keys() - without_secrets(arguments).keys()}
    return kind.load_from_checkpoint(run.folder.final_checkpoint(), **permissions, **secrets)
