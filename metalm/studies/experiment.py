"""What helps training? Train every arm with every seed, carrying on from whatever is already done."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import fsspec
import lightning as L
from lightning.pytorch.utilities import rank_zero_info

from callbacks.progress import FinalValidation
from datamodules.errors import MetalmError
from datamodules.modules.causal_lm import MetadataDataModule
from lightning_modules.training.logging import ends_step
from metalm.studies.arms import Arms, as_arguments
from metalm.studies.findings import Findings, findings
from metalm.studies.scoring import score

FORMAT_VERSION = 1
_TRAINER_SETTINGS = (
    "max_steps",
    "max_epochs",
    "accumulate_grad_batches",
    "precision",
    "gradient_clip_val",
    "limit_train_batches",
    "limit_val_batches",
)


def experiment(config: str | Path, overrides: Mapping[str, Any] | None = None) -> Findings:
    """Run an experiment's YAML, or a recipe by name, and save its report in its folder.

    Args:
        config: A run's YAML, with `arms` and `seeds`.
        overrides: Settings that replace the file's, such as `{"data.train": "train.jsonl", "seeds": [0, 1]}`.
    """
    return run_experiment(["--config", str(config), *as_arguments("overrides", overrides)])


def run_experiment(arguments: Sequence[str]) -> Findings:
    arms = Arms(arguments)
    data = arms.data()
    for own in data.values():
        own.order = own.validates_on.order = 1  # type: ignore[union-attr]
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in arms.names}
    # Seed by seed, so that a stopped experiment has whole pairs.
    for seed in arms.seeds:
        for name in arms.names:
            runs[name].append(_run(arms, name, seed, data[name]))
    result = findings(runs, arms.baseline, arms.seeds, data)
    result.save(arms.root)
    rank_zero_info(f"The report is {arms.root}/report.html")
    return result


def _run(arms: Arms, name: str, seed: int, data: MetadataDataModule) -> dict[str, Any]:
    config, evaluation = arms.configs[name], data.validates_on
    assert isinstance(evaluation, MetadataDataModule)
    settings = config.config.trainer
    config.config.seed_everything = data.seed = seed
    settings.default_root_dir, settings.run_name = f"{arms.root}/{name}", f"seed-{seed}"
    trainer = data.trainer = config.build("trainer")
    identity = _identity(config.config, data, evaluation)
    filesystem, path = fsspec.core.url_to_fs(f"{arms.root}/{name}/seed-{seed}/result.json")
    if filesystem.exists(path):
        result = json.loads(filesystem.cat_file(path))
        if result["format_version"] > FORMAT_VERSION:
            raise MetalmError(f"{path} has format version {result['format_version']}. Upgrade metalm to read it.")
        if changed := [key for key, value in result["identity"].items() if identity.get(key) != value]:
            raise MetalmError(
                f"{path} is from a run with another {changed[0]}. Undo the change, or give the experiment a new name."
            )
        return result

    rank_zero_info(f"Arm {name}, seed {seed}")
    if settings.val_check_interval is None:
        # Rounded up past the last step, whose point comes from the final scoring.
        steps = data.total_steps() // arms.settings.curve_points + 1
        trainer.val_check_interval, trainer.check_val_every_n_epoch = steps * trainer.accumulate_grad_batches, None
    others = [callback for callback in trainer.callbacks if not isinstance(callback, FinalValidation)]
    trainer.callbacks = [curve := _Curve(), *others]
    trainer.fit(module := config.build("model"), data)
    scores = score(trainer, module, evaluation, "validation")
    figures = scores.figures(data.task == "causal_lm")
    result = {
        "format_version": FORMAT_VERSION,
        "identity": identity,
        **figures,
        "curve": [*(point for point in curve.points if point[0] < curve.tokens), [curve.tokens, figures["loss"]]],
        "document_losses": scores.losses.sum(axis=1)[scores.tokens.any(axis=1)].tolist(),
        "document_tokens": scores.tokens.sum(axis=1)[scores.tokens.any(axis=1)].tolist(),
        "passages": scores.passages,
    }
    text = json.dumps(result)
    if trainer.is_global_zero:
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        filesystem.pipe_file(f"{path}.partial", text.encode())
        filesystem.mv(f"{path}.partial", path)
    return json.loads(text)


def _identity(config: Any, data: MetadataDataModule, evaluation: MetadataDataModule) -> dict[str, Any]:
    """What a stored result must share with the run that it stands for."""
    held = evaluation.pipeline.split("validation")
    if held is None or data.pipeline.split("train") is None:
        raise MetalmError("An experiment needs training and validation data. Set data.train and data.validation.")
    identity = {
        **{f"model.{key}": value for key, value in config.model.init_args.as_dict().items()},
        **{f"trainer.{key}": config.trainer[key] for key in _TRAINER_SETTINGS},
        **{key.removeprefix("the "): value for key, value in data.identity().items()},
        "evaluation": [held.digests(), evaluation.metadata.condition, evaluation.metadata.leave_out],
    }
    return json.loads(json.dumps(identity, default=str))


class _Curve(L.Callback):
    """Validation loss against the text tokens trained on, which the plan gives for all ranks at once."""

    def __init__(self) -> None:
        self.tokens = 0
        self.points: list[list[float]] = []

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if ends_step(trainer, batch_idx):
            self.tokens = trainer.datamodule.cursor.text_tokens

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.points.append([self.tokens, float(trainer.callback_metrics["val/loss"])])

    def state_dict(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "points": self.points}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.tokens, self.points = state_dict["tokens"], list(state_dict["points"])
