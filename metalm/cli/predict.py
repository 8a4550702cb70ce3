"""The `metalm predict` command."""

import contextlib
import json
from collections.abc import Sequence

from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from datamodules.errors import MetalmError
from datamodules.files import whole_file
from datamodules.redaction import without_secrets
from lightning_modules.settings import QUANTIZATIONS
from metalm import predictions
from metalm.models import load_checkpoint
from metalm.run_config import RunConfig, add_checkpoint_option, build_data, task_flags
from metalm.runs.folder import is_an_input

# They say how to predict and not what was learnt, so the command's values replace a checkpoint's.
_FROM_THE_COMMAND = ("trust_remote_code", "beams", "generation")


def predict(arguments: Sequence[str]) -> None:
    def options(parser: LightningArgumentParser) -> None:
        add_checkpoint_option(parser)
        parser.add_argument(
            "--output", type=str, default="predictions.jsonl", help="Where to write a JSON line for each input."
        )

    config = RunConfig("predict", [*task_flags(arguments), *arguments], options)
    settings = config.config
    if settings.model.class_path.endswith(".CausalLM"):
        raise MetalmError(f"{predictions.NO_PREDICTIONS} For another task, give its --config.")
    settings.trainer.logger = settings.trainer.logger or False  # Nothing is logged, so no run folder is made.
    trainer = config.build("trainer")
    data = build_data(config, arguments)
    if data.sources["test"] is None:
        raise MetalmError("There are no inputs. Set data.test to them.")
    if is_an_input(settings.output, data.sources["test"], data.spec.read):
        raise MetalmError(f"--output would write over the inputs, {settings.output}. Choose another file.")
    if settings.ckpt_path:
        init_args = settings.model.init_args
        overrides = {name: init_args[name] for name in _FROM_THE_COMMAND if init_args.get(name) is not None}
        if init_args.get("weights_dtype") in QUANTIZATIONS:
            overrides["weights_dtype"] = init_args["weights_dtype"]  # It is refused if the checkpoint has another.
        model = load_checkpoint(settings.ckpt_path, **overrides)
    else:
        model = config.build("model")
    # Opened first, because a path that cannot be written should not cost the whole run.
    output_file = whole_file(settings.output) if trainer.is_global_zero else contextlib.nullcontext()
    with output_file as file:
        try:
            outputs = predictions.predict(model, data, trainer)
        except MisconfigurationException as error:
            raise MetalmError(f"trainer: {error}") from error
        if file is None:
            return
        file.writelines(f"{json.dumps(output, ensure_ascii=False)}\n".encode() for output in outputs)
    print(f"Wrote {len(outputs):,} predictions to {without_secrets(settings.output)}")
