"""Write a checkpoint whole or not at all."""

from pathlib import Path
from typing import Any

import fsspec
import lightning as L
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.plugins import TorchCheckpointIO

from datamodules.atomic import atomic_write
from datamodules.errors import MetalmError
from lightning_modules.saving.archive import INDEX, is_sharded, write_archive
from lightning_modules.saving.checkpoint import read_checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Streams CPU tensors to a file beside the destination, then renames it. Loads tensors and plain values only."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        filesystem, name = fsspec.core.url_to_fs(str(path), **storage_options or {})
        if isinstance(filesystem, LocalFileSystem) and is_sharded(name):
            name = f"{name}/{INDEX}"  # A file cannot replace a folder in one rename. An index may hold everything.
        try:
            with atomic_write(name, filesystem) as partial, filesystem.open(partial, "wb") as file:
                write_archive(checkpoint, file)
        except OSError as error:
            raise MetalmError(
                f"Cannot write the checkpoint {path}: {error.strerror or error}. Earlier checkpoints are intact.\n"
                "Free some space or choose another folder, then resume the run."
            ) from error

    def load_checkpoint(self, path: str | Path, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        # Not mapped: the optimizer would keep the tensors, and with them a file that is soon deleted.
        return read_checkpoint(str(path), mapped=False)


def use_atomic_io(trainer: L.Trainer) -> None:
    """Replace Lightning's default, which builds the whole file in memory. A plugin of the user's stays."""
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()
