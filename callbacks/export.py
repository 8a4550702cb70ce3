"""Export the model when training ends."""

from typing import Any

import lightning as L
from lightning.pytorch.utilities import rank_zero_info

from lightning_modules.base import TaskModule
from lightning_modules.saving.export import adapter_base
from lightning_modules.settings import REPLACE_WEIGHTS


class Export(L.Callback):
    """Write a folder that plain transformers loads.

    Example:
        ```python
        trainer = metalm.Trainer(callbacks=[metalm.Export("exported")])
        ```

    Args:
        folder: Where to write. The default is `export` in the run's folder.
        adapters: Write what LoRA trained as a peft folder, instead of merging it into the model.
    """

    def __init__(self, folder: str | None = None, adapters: bool = False) -> None:
        self.folder = folder
        self.adapters = adapters

    def setup(self, trainer: Any, pl_module: L.LightningModule, stage: str) -> None:
        if self.adapters and stage == "fit":
            adapter_base(pl_module.hparams, self.folder)  # It refuses now what it would refuse at the end.
        # These change the weights when training ends, so they must come before the export.
        last = [callback for callback in trainer.callbacks if isinstance(callback, REPLACE_WEIGHTS)]
        if last:
            others = [callback for callback in trainer.callbacks if callback is not self]
            others.insert(others.index(last[-1]) + 1, self)
            trainer.callbacks = others

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        assert isinstance(pl_module, TaskModule)
        folder = self.folder or f"{trainer.log_dir}/export"
        pl_module.export(folder, self.adapters)
        rank_zero_info(f"Exported the model to {folder}")
