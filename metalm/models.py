"""Open a model from wherever it is: a checkpoint, an export, a folder or the Hub."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import metalm
from datamodules.errors import MetalmError
from datamodules.files import reaching, resolve_url
from datamodules.metadata.formats import is_custom
from datamodules.redaction import without_secrets
from datamodules.store.cache import local_folder
from lightning_modules.base import TaskModule
from lightning_modules.models.opening import read_description
from lightning_modules.saving.archive import is_sharded
from lightning_modules.saving.checkpoint import own_part, read_index


def module_class(task: str) -> Any:
    """Looked up among the public names, so that a new task needs only to be exported."""
    for exported in _exported_from("lightning_modules."):
        if getattr(exported, "task", None) == task:
            return exported
    raise MetalmError(f"The model is for the task {task!r}, which this version of metalm lacks. Upgrade it.")


def data_module_class(task: str, objective: str | None = None) -> Any:
    """For a description's task and objective. A subclass that changes neither gives way to its parent."""
    data_modules = [exported for exported in _exported_from("datamodules.") if hasattr(exported, "spec_class")]
    for exported in sorted(data_modules, key=lambda exported: len(exported.__mro__)):
        if (exported.spec_class.task, exported.spec_class.variant) == (task, objective):
            return exported
    raise MetalmError(
        f"The model was trained for {objective or task!r}, which this version of metalm lacks. Upgrade it."
    )


def _exported_from(package: str) -> Iterator[Any]:
    return (getattr(metalm, name) for name, module in metalm._MODULE_OF.items() if module.startswith(package))


def load_checkpoint(path: str | Path, **overrides: Any) -> TaskModule:
    """The module of whichever task wrote the checkpoint."""
    task = own_part(read_index(str(path)))["description"]["task"]
    return module_class(task).load_from_checkpoint(path, **overrides)


def open_model(model: TaskModule | str | Path, task: str | None = None) -> TaskModule:
    """A module as it is, or from a checkpoint, an export, a folder or the Hub. It must be for `task`, if given."""
    if isinstance(model, TaskModule):
        module = model
    elif str(model).endswith(".ckpt") or _is_file(str(model)) or is_sharded(model):
        module = load_checkpoint(model)
    else:
        model = local_folder(model)
        stored = read_description(str(model)) or {"task": task or "causal_lm"}
        module = module_class(stored["task"])(model)
    if task and module.task != task:
        raise MetalmError(f"The model is a {type(module).__name__}, and this needs a {module_class(task).__name__}.")
    return module


def _is_file(name: str) -> bool:
    if "://" not in name:
        return Path(name).is_file()
    filesystem, path = resolve_url(name)
    with reaching(name):
        return filesystem.isfile(path)


def stored_description(module: TaskModule) -> dict[str, Any] | None:
    """The data that a module was trained on, or that the export which it came from was."""
    stored = module.training_description()
    if not stored and module.description:
        stored = module.description.to_dict()
    if not stored:
        return None
    for key in stored.get("custom_formats", ()):
        if not is_custom(key):
            raise MetalmError(
                f"The model was trained with a custom format for {key!r}. Call register_format first, in Python."
            )
    return stored


def export_checkpoint(checkpoint: str, folder: str, trust_remote_code: bool = False, adapters: bool = False) -> None:
    """Write a checkpoint as a folder that plain transformers loads.

    Args:
        checkpoint: A .ckpt file, or such a folder of shards.
        folder: A new or empty folder, or an earlier export.
        trust_remote_code: Run the code that comes with the model.
        adapters: Write what LoRA trained as a peft folder, instead of merging it into the model.
    """
    load_checkpoint(checkpoint, trust_remote_code=trust_remote_code).export(folder, adapters)
    print(f"Exported the model to {without_secrets(folder)}")
