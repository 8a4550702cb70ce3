"""Step 3: score a finished run from its last checkpoint, and keep each result in the run's folder.

A result's file is named by a digest of all its inputs, so after a change only the results that it affects are redone.
"""

import pydoc
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_info

from datamodules.errors import MetalmError
from datamodules.identity import RunIdentity
from datamodules.lightning_internals import start_method
from datamodules.redaction import without_secrets
from datamodules.upgrading import recorded_losses
from lightning_modules.base import TaskModule
from metalm.evaluation.losses import Scores, score_split
from metalm.evaluation.scorer import Scorer, kept_on_device
from metalm.evaluation.tasks import answer_with
from metalm.experiments.config import with_trainer_settings
from metalm.experiments.folders import FINISHED, digest
from metalm.experiments.planning import Run
from metalm.trainer import Trainer

_LIMITS = {"validation": "limit_val_batches", "test": "limit_test_batches"}
# Scoring keeps no activations, gradients or optimizer state, so it has the memory for this many training batches.
_BATCHES_AT_ONCE = 4
_WRITING_NOTHING = dict.fromkeys(["run_name", "callbacks", "profiler"]) | dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar"], False
)


def score_files(run: Run) -> tuple[dict[tuple[str, str], str], dict[str, str]]:
    """The names, in a finished run's folder, of its losses by split and condition, and of its answers by task."""
    # From the stored record, since a later release may add to a run's identity.
    identity = digest(run.folder.read(FINISHED)["scored_as"])
    trainer = run.arm.scoring_config.config.trainer
    losses = {}
    for split, condition in run.scorings:
        data = run.arm.scoring.data[condition]
        scored = data.pipeline.required_split(split)
        limit = trainer[_LIMITS[split]]
        batches = None if limit is None else [limit, data.batch_size, run.run_settings.devices]
        # Documents are numbered by the names of their sources.
        key = [identity, scored.digests(), scored.source_names, data.spec.fixed_settings(), batches, trainer.precision]
        losses[split, condition] = f"scores/{digest(key)}.npz"
    prompting = [run.options.shots, run.arm.task_metadata, trainer.precision]
    answers = {name: f"scores/{digest([identity, task.digest, prompting])}.npz" for name, task in run.tasks.items()}
    return losses, answers


def is_complete(run: Run) -> bool:
    """Whether it is trained, and scored in every way that is still possible."""
    if not run.folder.has(FINISHED):
        return False
    losses, answers = score_files(run)
    is_scored = all(map(run.folder.has, [*losses.values(), *answers.values()]))
    return is_scored or (run.folder.final_checkpoint() is None and "document_losses" not in run.folder.read(FINISHED))


def score(run: Run) -> None:
    if is_complete(run):
        return
    losses, answers = score_files(run)
    losses = {scoring: name for scoring, name in losses.items() if not run.folder.has(name)}
    answers = {task: name for task, name in answers.items() if not run.folder.has(name)}
    checkpoint = run.folder.final_checkpoint()
    if checkpoint is None:
        if name := losses.get(("validation", run.arm.scoring.intended)):
            _keep_recorded_losses(run, name)
        return
    rank_zero_info(f"Scoring {run.folder.name}")
    module: Any = _load(run, checkpoint)
    trainer = _scoring_trainer(run)
    with kept_on_device(module):
        for (split, condition), name in losses.items():
            planned = run.arm.scoring.data[condition]
            is_limited = run.arm.scoring_config.config.trainer[_LIMITS[split]] is not None
            data = planned.replace(batch_size=planned.batch_size * (1 if is_limited else _BATCHES_AT_ONCE))
            scores = score_split(trainer, module, data, split)
            if data.pipeline.required_split(split).digests() != planned.pipeline.required_split(split).digests():
                raise _changed_error(f"the {split} data changed")
            run.folder.write_scores(name, scores.to_arrays())
        for task, name in answers.items():
            answered = answer_with(Scorer(module, trainer=trainer), run.tasks[task], metadata=run.arm.task_metadata)
            run.folder.write_scores(name, answered.to_arrays())


def curve_loss(run: Run, checkpoint: str) -> float:
    """What the run's own validation would have given for these weights."""
    trainer = _scoring_trainer(run, limit_val_batches=run.arm.curve_limit)
    scores = score_split(trainer, _load(run, checkpoint), run.arm.curve_data.replace(), "validation")
    return float(scores.losses.sum() / scores.tokens.sum())


def require_unchanged(planned: RunIdentity, now: RunIdentity) -> None:
    """Sources are listed anew for each run, and in each worker, so a file that has been replaced shows here."""
    if changes := planned.diff(now):
        raise _changed_error("; ".join(map(str, changes)))


def _changed_error(change: str) -> MetalmError:
    return MetalmError(
        f"Since the experiment was started, {change}, so its runs would not compare.\n"
        "Undo the change and run it again. Finished runs are kept."
    )


def _load(run: Run, checkpoint: str) -> TaskModule:
    model = run.config.config.model
    module_class: Any = pydoc.locate(model.class_path)
    arguments = model.init_args.as_dict()
    permissions = {name: True for name in ("trust_remote_code", "allow_pickle") if arguments.get(name)}
    secrets = {name: arguments[name] for name in arguments.keys() - without_secrets(arguments).keys()}
    # Compiling for a few batches of new shapes costs time, and its kernels would depend on a worker's earlier runs.
    uncompiled = {"compile": False} if arguments.get("compile") else {}
    return module_class.load_from_checkpoint(checkpoint, **permissions, **secrets, **uncompiled)


def _scoring_trainer(run: Run, **settings: Any) -> Trainer:
    """On the run's devices, with no logger, callback or folder of the user's."""
    config = with_trainer_settings(run.arm.scoring_config, **_WRITING_NOTHING, **settings)
    trainer = config.build("trainer")
    if start_method(trainer) is None:
        return trainer
    # Forked ranks could not hand their results back.
    return with_trainer_settings(config, devices=1, strategy="auto").build("trainer")


def _keep_recorded_losses(run: Run, name: str) -> None:
    """A run without a checkpoint cannot be scored, but its result.json may hold its validation losses."""
    chunks = run.arm.scoring.as_intended.pipeline.required_split("validation").table[:]
    documents, rows = np.unique(chunks["number"], return_inverse=True)
    if recorded := recorded_losses(run.folder.read(FINISHED), run.arm.curve_key, len(documents)):
        scores = Scores.zeros(documents)
        scores.losses[:, 0], scores.tokens[:, 0] = recorded
        np.add.at(scores.text_bytes, rows, chunks["bytes"])
        run.folder.write_scores(name, scores.to_arrays())
