"""Parse a run's YAML and flags with LightningCLI, for every command that takes them and for experiments."""

import inspect
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import lightning as L
import yaml
from jsonargparse import ArgumentError, Namespace
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.optim import Optimizer

import metalm
from datamodules.base import DataModule
from datamodules.errors import MetalmError, suggestion
from datamodules.lightning_internals import UnseededCLI
from datamodules.redaction import without_secrets
from datamodules.store.cache import local_folder
from lightning_modules.base import TaskModule
from lightning_modules.models.opening import read_description
from lightning_modules.saving.checkpoint import own_part, read_index
from lightning_modules.settings import OPTIMIZER_DEFAULTS
from metalm.models import data_module_class, module_class
from metalm.recipes import find_config
from metalm.trainer import Trainer

# `--model=my.Model` keeps a recipe's settings. jsonargparse warns that its version 5 will not, and prints them all.
_KEPT_ARGUMENTS = r"\s*(Changing class_path|By default only one JsonargparseDeprecationWarning)"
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
                warnings.filterwarnings("ignore", _KEPT_ARGUMENTS)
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
                    args=_without_deep_dots(arguments),
                    run=False,
                    auto_configure_optimizers=False,
                    load_from_checkpoint_support=False,
                )
        except (ArgumentError, UnicodeDecodeError) as error:
            files = [word for before, word in itertools.pairwise(arguments) if before in CONFIG_FLAGS]
            for path in files:
                _require_yaml(path)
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
            setting = self.config.pop(name, None)
            if setting is not None:
                self.config.model.init_args[name] = setting
        for name in ("mixture", "where"):
            setting = self.config.data.init_args.get(name)
            if setting is not None:
                self.config.data.init_args[name] = _merged(name, setting)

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
            raise _metalm_error(error) or MetalmError(f"{part}: {error}") from error

    def data_settings_in(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The data module's arguments that some of this config's flags and files give, without the defaults."""
        classes = [f"--{part}={self.config[part].class_path}" for part in ("model", "data")]
        words = _without_deep_dots(_with_recipes([*classes, *arguments]))
        return self.parser.parse_args(words, defaults=False).data.as_dict().get("init_args", {})

    def dump(self) -> str:
        """The config as YAML, with the values that our optimizers use, and without secrets."""
        config = self.config.clone()
        model = config.model.init_args
        if isinstance(model.get("optimizer"), str):
            for name, default in OPTIMIZER_DEFAULTS.items():
                if name in model and model[name] is None:
                    model[name] = default
        text = self.parser.dump(config)
        settings = yaml.safe_load(text)
        written = without_secrets(settings)
        return text if written == settings else yaml.safe_dump(written, sort_keys=False, allow_unicode=True)


def load_config(path_or_recipe_name: str, overrides: Sequence[str] = ()) -> Namespace:
    """Parse a run's YAML, and build nothing."""
    return RunConfig("fit", ["--config", path_or_recipe_name, *overrides], add_checkpoint_option).config


def add_checkpoint_option(parser: LightningArgumentParser) -> None:
    parser.add_argument("--ckpt_path", type=str | None, default=None, help="A checkpoint to resume from or to score.")


def _metalm_error(error: BaseException | None) -> MetalmError | None:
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


# For the commands that use a trained model: whatever the user does not set comes from its export or checkpoint.

_CHOOSING_CLASSES = {*CONFIG_FLAGS, "--model", "--data", "--model.class_path", "--data.class_path"}


def task_flags(arguments: Sequence[str]) -> list[str]:
    """The flags that choose the classes of the model that the arguments name, if those choose none."""
    flags = dict(_flags(arguments))
    if _CHOOSING_CLASSES & flags.keys():
        return []
    if checkpoint := flags.get("--ckpt_path"):
        return class_flags(own_part(read_index(checkpoint))["description"])
    name = flags.get("--model.name_or_path") or flags.get("--model.init_args.name_or_path")
    return class_flags(read_description(local_folder(name))) if name else []


def class_flags(stored: Mapping[str, Any] | None) -> list[str]:
    if stored is None:
        return []
    data_module = data_module_class(stored["task"], stored["objective"])
    return [f"--model=metalm.{module_class(stored['task']).__name__}", f"--data=metalm.{data_module.__name__}"]


def build_data(config: RunConfig, arguments: Sequence[str]) -> Any:
    """Flags and the user's own files set a setting. A recipe's value gives way to the trained model's."""
    users_flags = [
        f"{flag}={value}"
        for flag, value in _flags(arguments)
        if flag.startswith("--data") or (flag in CONFIG_FLAGS and (Path(value).is_file() or "://" in value))
    ]
    data = config.build("data")
    data.leave_to_model(config.data_settings_in(users_flags))
    data.tokenizer = config.config.data.init_args.tokenizer  # Without one, the trained model's is used.
    return data


def _flags(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    for word, following in itertools.pairwise([*arguments, ""]):
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            yield flag, value if equals else following


# jsonargparse merges only the first level of a dict, so `--data.mixture.web.weight=3` would drop the source of `web`.
# Such a flag is parsed as one key without dots, and put in its place afterwards.

_FLAG = re.compile(r"(--data\.(?:init_args\.)?(?:mixture|where)\.)([^=]+)(.*)", re.DOTALL)
_DOT = "\u2192"  # An arrow, which stands in for a dot while jsonargparse reads the flag.


def _without_deep_dots(arguments: Sequence[str]) -> list[str]:
    return [_hide_dots(word) for word in arguments]


def _hide_dots(word: str) -> str:
    flag = _FLAG.fullmatch(word)
    if flag is None:
        return word
    setting, key, value = flag.groups()
    return setting + key.replace(".", _DOT) + value


def _merged(name: str, setting: dict[Any, Any]) -> dict[Any, Any]:
    """The `mixture` or the `where`, with those keys in their places.

    >>> _merged("mixture", {"web": {"source": "a", "where": {"x.y": {"min": 1}}}, "web→where→x→y→max": 3})
    {'web': {'source': 'a', 'where': {'x.y': {'min': 1, 'max': 3}}}}
    """
    result = {key: value for key, value in setting.items() if _DOT not in str(key)}
    for key, value in setting.items():
        if _DOT not in str(key):
            continue
        parts = key.split(_DOT)
        # In a mixture, a source's name and one of its settings come before the field.
        field_start = 2 if name == "mixture" else 0
        path = parts[:field_start] + _field_path(parts[field_start:])
        result = _with_value(result, path, value)
    return result


def _field_path(parts: list[str]) -> list[str]:
    """A field's name, which may have dots of its own, and then `min` or `max` if the flag sets a bound."""
    if not parts:
        return []
    if len(parts) > 1 and parts[-1] in ("min", "max"):
        return [".".join(parts[:-1]), parts[-1]]
    return [".".join(parts)]


def _with_value(mapping: Any, path: Sequence[str], value: Any) -> Any:
    if not path:
        return value
    known = mapping if isinstance(mapping, dict) else {}
    return known | {path[0]: _with_value(known.get(path[0]), path[1:], value)}


# Turn jsonargparse's errors into a few lines, with the nearest setting for a misspelt one.

_UNKNOWN = re.compile(
    r"(?:Option|[Kk]ey) '([\w.]+)' is not (?:accepted|expected)"
    r"|[Uu]nrecognized arguments: --([\w.]+)|does not accept option '([\w.]+)'"
)
_WRONG_VALUE = re.compile(r'Parser key "([\w.]+)"')


def _require_yaml(path: str) -> None:
    """jsonargparse parses a file's text, and so its errors do not name the file."""
    try:
        settings = yaml.safe_load(Path(path).read_text(encoding="utf-8"))
    except UnicodeDecodeError as error:
        raise MetalmError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from error
    except yaml.YAMLError as error:
        cause = str(error).replace('"<unicode string>"', path)
        raise MetalmError(f"{path}: the YAML is broken: {cause}") from error
    if not isinstance(settings, dict):
        raise MetalmError(f"{path}: it holds no settings. A config has keys such as model, data and trainer.")


def explain(message: str, command: str, files: Sequence[str], arguments: Sequence[str]) -> str:
    unknown = list(_UNKNOWN.finditer(message))
    if not unknown:
        keys = _WRONG_VALUE.findall(message)
        place = _place(keys[-1], files, arguments) if keys else ""
        cause = message.strip().replace('in "<unicode string>", ', "at ")
        return f"{place}{cause}\nSee metalm {command} --help."
    key = next(group for group in unknown[-1].groups() if group).replace("init_args.", "")
    name = key.rpartition(".")[2]
    names = _setting_names()
    remedy = suggestion(name, names)
    if name in names:
        remedy = f" {name!r} belongs to another section or class: see metalm {command} --help."
    return f"{_place(key, files, arguments)}There is no setting {key!r}.{remedy}"


def _place(key: str, files: Sequence[str], arguments: Sequence[str]) -> str:
    """The file that has the key, unless a flag may be to blame."""
    name = re.escape(key.rpartition(".")[2])
    if any(re.match(rf"--([\w.]+\.)?{name}\b", word) for word in arguments):
        return ""
    holders = [path for path in files if re.search(rf"\b{name}\W?:", Path(path).read_text(encoding="utf-8"))]
    return f"{holders[0]}: " if len(holders) == 1 else ""


def _setting_names() -> set[str]:
    public = [getattr(metalm, name) for name in metalm.__all__]
    classes: list[Any] = [value for value in public if inspect.isclass(value)]
    constructors = [base.__init__ for cls in classes for base in cls.__mro__ if inspect.isfunction(base.__init__)]
    names = {name for constructor in constructors for name in inspect.signature(constructor).parameters}
    top_level = {"model", "data", "trainer", "seed_everything", "ckpt_path"}
    return (names - {"self", "args", "kwargs"}) | top_level
