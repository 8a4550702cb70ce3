"""The model and the libraries that a report comes from, in words."""

import importlib.metadata
import platform
from pathlib import Path

import metalm
from datamodules.redaction import shareable
from lightning_modules.base import TaskModule

_LIBRARIES = ("torch", "lightning", "transformers", "tokenizers")


def versions() -> str:
    libraries = [f"{name} {importlib.metadata.version(name)}" for name in _LIBRARIES]
    return ", ".join([f"metalm {metalm.__version__}", *libraries, f"Python {platform.python_version()}"])


def model_text(module: TaskModule, source: object = None) -> str:
    """`source` is what the module was opened from, such as a checkpoint's path."""
    config = module.model.config.get_text_config()
    weights = sum(weight.numel() for weight in module.parameters())
    shape = f"{config.model_type}, {weights:,} weights"
    if hasattr(config, "num_hidden_layers") and hasattr(config, "hidden_size"):
        shape += f", depth {config.num_hidden_layers}, width {config.hidden_size}"
    name = module.settings["name_or_path"]
    text = f"{shareable(name)}: {shape}" if name else shape
    return f"{shareable(source)}, {text}" if isinstance(source, str | Path) and str(source) != name else text
