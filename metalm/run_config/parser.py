"""LightningCLI, as all commands that take a run's YAML use it."""

import itertools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import lightning as L
import yaml
from jsonargparse import ArgumentError, Namespace
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.optim import Optimizer

import metalm
from datamodules.base import DataModule
from datamodules.errors import MetalmError
from datamodules.redaction import without_secrets
from datamodules.store.cache import local_folder
from lightning_modules.base import TaskModule
from lightning_modules.lightning_internals import UnseededCLI
from lightning_modules.settings import OPTIMIZER_DEFAULTS
from metalm.run_config import nested_flags
from metalm.run_config.mistakes import explain, require_yaml
from metalm.run_config.recipes import find_config
from metalm.trainer import Trainer

CONFIG_FLAGS = ("--config", "-c")


class _Parser(LightningArgumentParser):
    def dump(self, *args: Any, **kwargs: Any) -> str:
        """Name our classes as users import them, so that a saved config outlives a move of their code."""
        text = super().dump(*args, **kwargs)
        return re.sub(r"(?<=class_path: )([\w.]+)\.(\w+)$", _public_name, text, flags=re.MULTILINE)


def _public_name(path: re.Match[str]) -> str:
    module, name = path.groups()
    is_ours = name in metalm.__all__ and getattr(metalm, name).__module__ == module
    return f"metalm.{name}" if is_ours else path[0]


class RunConfig(UnseededCLI):
    """Parses when it is made. The model, the data and the Trainer are built only when asked for."""

    def __init__(
        self, command: str, arguments: Sequence[str], more: Callable[[LightningArgumentParser], Any] | None = None
    ) -> None:
        self._add_command_options = more
        arguments = _with_recipes(arguments)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "LightningCLI's args parameter")
                super().__init__(
                    TaskModule,
                    DataModule,
                    save_config_callback=None,
                    trainer_class=Trainer,
                    seed_everything_default=0,
                    parser_kwargs={
                        "prog": f"metalm {command}",
                        "exit_on_error": False,
                        "allow_abbrev": False,
                        "description": "",
                    },
                    parser_class=_Parser,
                    subclass_mode_model=True,
                    subclass_mode_data=True,
                    args=nested_flags.without_deep_dots(arguments),
                    run=False,
                    auto_configure_optimizers=False,
                    load_from_checkpoint_support=False,
                )
        except (ArgumentError, UnicodeDecodeError) as error:
            files = [word for before, word in itertools.pairwise(arguments) if before in CONFIG_FLAGS]
            for path in files:
                require_yaml(path)
            raise MetalmError(explain(str(error), command, files, arguments)) from error

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.add_subclass_arguments(TaskModule, "model", default={"class_path": "metalm.CausalLM"})
        parser.add_subclass_arguments(DataModule, "data", default={"class_path": "metalm.MetadataDataModule"})
        parser.add_optimizer_args((Optimizer,))
        parser.add_lr_scheduler_args()
        if self._add_command_options:
            self._add_command_options(parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """LightningCLI's `--optimizer` and `--lr_scheduler` are the model's arguments of those names."""
        super().parse_arguments(parser, args)
        for name in ("optimizer", "lr_scheduler"):
            given = self.config.pop(name, None)
            if given is not None:
                self.config.model.init_args[name] = given
        model = self.config.model.init_args
        if isinstance(model.get("optimizer"), str):  # A saved config, and a study's arms, need the values in use.
            for name, default in OPTIMIZER_DEFAULTS.items():
                if name in model and model[name] is None:
                    model[name] = default
        for name in ("mixture", "where"):
            given = self.config.data.init_args.get(name)
            if given is not None:
                self.config.data.init_args[name] = nested_flags.merged(name, given)

    def instantiate_classes(self) -> None:
        """LightningCLI would build everything here. `build` does so on demand."""

    def build(self, part: str) -> Any:
        """Make the `model`, the `data` or the `trainer`."""
        if part == "model":
            seed = self.config.seed_everything
            if seed is not False:
                L.seed_everything(None if seed is True else seed, verbose=False)
        config = self.config[part].clone()
        if part == "data" and config.init_args.tokenizer is None:
            config.init_args.tokenizer = self.config.model.init_args.name_or_path
        if part == "model" and config.init_args.get("name_or_path"):
            config.init_args.name_or_path = local_folder(config.init_args.name_or_path)
        try:
            built = self.parser.instantiate(Namespace({part: config}))[part]
            if part != "trainer":
                return built
            trainer = Trainer(**built)
            trainer.configured_seed = self.config.seed_everything
            return trainer
        except (ValueError, TypeError, MisconfigurationException) as error:
            raise _own_error(error) or MetalmError(f"{part}: {error}") from error

    def data_settings_in(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The data module's arguments that some of this config's flags and files give, without the defaults."""
        classes = [f"--{part}={self.config[part].class_path}" for part in ("model", "data")]
        words = nested_flags.without_deep_dots(_with_recipes([*classes, *arguments]))
        return self.parser.parse_args(words, defaults=False).data.as_dict().get("init_args", {})

    def dump(self) -> str:
        """The config as YAML, without secrets."""
        text = self.parser.dump(self.config)
        settings = yaml.safe_load(text)
        written = without_secrets(settings)
        return text if written == settings else yaml.safe_dump(written, sort_keys=False, allow_unicode=True)


def load_config(path_or_recipe_name: str, overrides: Sequence[str] = ()) -> Namespace:
    """Parse a run's YAML, and build nothing."""
    return RunConfig("fit", ["--config", path_or_recipe_name, *overrides], add_checkpoint_option).config


def add_checkpoint_option(parser: LightningArgumentParser) -> None:
    parser.add_argument("--ckpt_path", type=str | None, default=None, help="A checkpoint to resume from or to score.")


def _own_error(error: BaseException | None) -> MetalmError | None:
    """The `MetalmError` among an error's causes, if any: jsonargparse wraps what a constructor raises."""
    while error is not None and not isinstance(error, MetalmError):
        error = error.__cause__
    return error


def _with_recipes(arguments: Sequence[str]) -> list[str]:
    """The arguments, with the value of each `--config` replaced by a local file's path."""
    words: list[str] = []
    for argument in arguments:
        words += argument.split("=", 1) if argument.partition("=")[0] in CONFIG_FLAGS else [argument]
    return [find_config(word) if before in CONFIG_FLAGS else word for before, word in itertools.pairwise(["", *words])]
