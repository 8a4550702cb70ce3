"""Write a checkpoint whole or not at all: as one file, or as each rank's shards while training goes on."""

import contextlib
import io
import os
import shutil
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from datamodules.errors import MetalmError
from datamodules.files import PARTIAL, atomic_open, write_file
from lightning_modules.saving import archive
from lightning_modules.saving.archive import INDEX, SHARDS, is_sharded, write_archive
from lightning_modules.saving.checkpoint import read_checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Streams CPU tensors to a file beside the destination, then renames it. Loads tensors and plain values only."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        # A file cannot replace a folder of shards in one rename, but its index may hold everything.
        url = f"{path}/{INDEX}" if is_sharded(str(path)) else path
        try:
            with atomic_open(url, **storage_options or {}) as file:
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


class ShardWriter:
    """One write at a time. Every rank must make the same calls."""

    def __init__(self) -> None:
        self._group: Any = None
        self._writing: tuple[Any, str] | None = None

    def start(self, checkpoint: dict[str, Any], paths: Sequence[str], then: Callable[[], None]) -> None:
        """Returns once the shards are copied to the host. The first rank calls `then` when all `paths` are whole."""
        import torch.distributed.checkpoint as dcp

        self.wait()
        if self._group is None:
            # A group of its own, since the write's collectives run beside those of training, and on the host.
            self._group = torch.distributed.new_group(backend="gloo")
        names = [f"{SHARDS}{uuid.uuid4().hex[:8]}"]
        torch.distributed.broadcast_object_list(names, group=self._group, group_src=0)
        index, shards = archive.split_off_shards(checkpoint)
        index[archive.SHARDS_KEY] = {"format_version": archive.SHARDS_VERSION, "folder": names[0]}
        written = io.BytesIO()
        if torch.distributed.get_rank() == 0:
            write_archive(index, written)  # Now, before the next step changes what it refers to.
        folder = Path(paths[0], names[0])

        class Committing(dcp.FileSystemWriter):
            def finish(self, *arguments: Any, **options: Any) -> None:
                """torch calls this on the first rank, once every rank's file is on the disk."""
                super().finish(*arguments, **options)
                damage = archive.shards_damage(index, paths[0])
                if damage is not None:
                    raise OSError(damage)  # Another node has written to a disk of its own.
                for path in paths:
                    _commit(Path(path), folder, written.getvalue())
                then()

        future = dcp.async_save(shards, storage_writer=Committing(folder), process_group=self._group)
        self._writing = (future, paths[0])

    def wait(self) -> None:
        if self._writing is None:
            return
        from torch.distributed.checkpoint import CheckpointException

        future, path = self._writing
        self._writing = None
        try:
            future.result()
        except CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise MetalmError(
                f"Cannot write the checkpoint {path}: {cause}. Earlier checkpoints are intact.\n"
                "Free some space or choose a folder that all ranks share, then resume the run."
            ) from error

    def close(self) -> None:
        """For a run that is ending with an error of its own, a failed write is not reported."""
        with contextlib.suppress(MetalmError, RuntimeError):
            self.wait()
        self._group = None


def _commit(path: Path, shards: Path, index: bytes) -> None:
    if shards.parent != path:
        shutil.copytree(shards, path / shards.name, copy_function=_link_or_copy)
    write_file(path / INDEX, index)
    remove_stale(path, shards.name)


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)
        with open(destination, "rb") as file:
            os.fsync(file.fileno())


def remove_stale(path: Path, current: str | None) -> None:
    """Remove from a checkpoint's folder what an earlier or an interrupted write left."""
    for entry in path.iterdir():
        if entry.name.startswith(SHARDS) and entry.name != current:
            shutil.rmtree(entry)
        elif entry.name.endswith(PARTIAL):
            entry.unlink()
