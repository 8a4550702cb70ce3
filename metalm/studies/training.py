"""Train one run of an experiment to its end, and record that."""

from collections.abc import Mapping
from typing import Any

from lightning_modules.saving.checkpoint import read_index
from metalm.reports.report import model_text, versions
from metalm.studies import summary
from metalm.studies.branching import Forks
from metalm.studies.curves import CURVE_STATE, CurveRecorder
from metalm.studies.loggers import close_loggers, name_loggers
from metalm.studies.run_folder import BEGUN, FINISHED
from metalm.studies.runs import Run, with_trainer_settings


def train(run: Run, root: str, validation: Any, record: Mapping[str, Any], forks: Mapping[int, str]) -> None:
    """Train or resume a run, and write its result.json.

    `record` is what run.json would hold if the run began now. `forks` has a path for each step that other runs
    branch from.
    """
    config = with_trainer_settings(run.config, _trainer_settings(run, root))
    config.config.seed_everything = run.seed
    name_loggers(config.config.trainer.logger, root, run.arm, run.seed)
    trainer = config.build("trainer")
    trainer.callbacks = [CurveRecorder(), Forks(forks), *trainer.callbacks]
    data = run.data.replace()
    data.validates_on = validation
    module = config.build("model")
    try:
        trainer.fit(module, data)
    finally:
        close_loggers(trainer)
    if not trainer.checkpoint_callbacks:  # Scoring reads the weights from there, now and at any later time.
        trainer.save_checkpoint(run.folder.checkpoints.at(trainer.global_step))
    trainer.strategy.barrier()

    # Read the curve from the checkpoint, because forked ranks hand nothing back but their weights.
    steps = run.folder.checkpoints.steps()[-1]
    curve = read_index(run.folder.checkpoints.at(steps))["callbacks"][CURVE_STATE]["points"]
    begun = run.folder.read(BEGUN) or record
    result = {
        **record,
        "curve_scoring": record["curve_scoring"] if begun["curve_scoring"] == record["curve_scoring"] else None,
        "branched": begun.get("branched"),
        "steps": steps,
        "text_tokens": curve[-1][0],
        "curve": curve,
        "model": model_text(module),
        "devices": summary.devices_text(trainer),
        "versions": versions(),
    }
    run.folder.write(FINISHED, result)


def _trainer_settings(run: Run, root: str) -> dict[str, Any]:
    options = run.config.config
    settings: dict[str, Any] = {"default_root_dir": f"{root}/{run.arm}", "run_name": f"seed-{run.seed}"}
    if options.curve_batches is not None:
        settings["limit_val_batches"] = options.curve_batches
    if options.trainer.val_check_interval is None:
        # Rounded up, since the last step is always validated and gives the last point.
        steps = run.steps // options.curve_points + 1
        settings["val_check_interval"] = steps * options.trainer.accumulate_grad_batches
        settings["check_val_every_n_epoch"] = None
    return settings
