"""The files of a run's `checkpoints` folder."""

import contextlib
import os
import posixpath
import re
from pathlib import Path

import fsspec
import psutil
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.strategies import Strategy

from callbacks.checkpointing.writers import remove_stale
from datamodules.errors import MetalmError, log
from datamodules.files import PARTIAL, atomic_write, discard
from lightning_modules.saving.archive import INDEX, SHARDS_KEY, archive_damage, is_sharded, shards_damage
from lightning_modules.saving.checkpoint import read_index

_STEP = re.compile(r"step-(\d{8,})\.ckpt")
_DRIVE_FOLDERS = {"MyDrive", "My Drive", "Shareddrives"}


class CheckpointFolder:
    """Only names of our own pattern are ever deleted, so a checkpoint is kept by renaming it."""

    def __init__(self, run_folder: str) -> None:
        self.url = f"{run_folder}/checkpoints"
        self.best = f"{self.url}/best.ckpt"
        self._filesystem, self._path = fsspec.core.url_to_fs(self.url)
        self._local = isinstance(self._filesystem, LocalFileSystem)

    def at(self, step: int) -> str:
        return f"{self.url}/{_name(step)}"

    def holds(self, path: str, step: int | None = None) -> bool:
        """Whether `path` is in this folder, and that step's file if a step is given."""
        folder, name = posixpath.split(self._filesystem._strip_protocol(path))
        return folder == self._path and (step is None or name == _name(step))

    def steps(self) -> list[int]:
        """Oldest first."""
        matches = (_STEP.fullmatch(name) for name in self._names() if not self._is_unfinished(name))
        return sorted(int(match[1]) for match in matches if match)

    def newest_whole(self, strategy: Strategy | None = None) -> tuple[int | None, dict[int, str]]:
        """The step to carry on from, and what is wrong with each later file. Nothing is changed.

        Checking a file means reading all of it, so the first of a strategy's ranks does that for all.
        """
        steps = self.steps()
        damaged: dict[int, str] = {}
        for step in reversed(steps if strategy is None or strategy.is_global_zero else []):
            try:
                damage = self._damage(self._file(step))
            except OSError as error:
                # Not damage: going back to an older file would throw away work over a passing fault.
                raise MetalmError(f"Cannot read {self.at(step)}: {error}. Try again, or remove it.") from error
            if damage is None:
                break
            damaged[step] = damage
        if strategy is not None:
            damaged = strategy.broadcast(damaged)
        return max(set(steps) - set(damaged), default=None), damaged

    def _damage(self, path: str) -> str | None:
        has_shards = self._local and is_sharded(path)
        with self._filesystem.open(f"{path}/{INDEX}" if has_shards else path, "rb") as file:
            # An object store keeps checksums of its own, and reading all would be a second download.
            damage = archive_damage(file, read_all=self._local)
        return shards_damage(read_index(path), path) if has_shards and damage is None else damage

    def _is_folder(self, name: str) -> bool:
        return self._local and os.path.isdir(f"{self._path}/{name}")

    def _is_unfinished(self, name: str) -> bool:
        """A folder whose shards are still being written, or were when the run was killed."""
        return self._is_folder(name) and not is_sharded(f"{self._path}/{name}")

    def set_aside(self, step: int, damage: str) -> None:
        """A bucket cannot rename, so there the file is removed."""
        fate = "renamed to .damaged" if self._local else "removed"
        log.warning("%s is damaged (%s). It is %s, and its steps are redone.", self.at(step), damage, fate)
        if self._local:
            self._remove(f"{_name(step)}.damaged")  # A rename cannot replace a folder.
            os.replace(self._file(step), f"{self._file(step)}.damaged")
        else:
            self._remove(_name(step))

    def link_best(self, url: str) -> bool:
        """Give the best file a second name in this folder, where the file system has hard links."""
        if self._local:
            with contextlib.suppress(OSError):
                with atomic_write(self._filesystem._strip_protocol(url)) as partial:
                    os.link(f"{self._path}/best.ckpt", partial)
                return True
        return False

    def keep_last(self, count: int) -> None:
        for step in self.steps()[:-count]:
            self._remove(_name(step))

    def remove_partials(self) -> None:
        """Remove the files that a process left when it was killed while saving."""
        for name in self._names():
            is_our_folder = (name == "best.ckpt" or _STEP.fullmatch(name)) and self._is_folder(name)
            if name.endswith(PARTIAL) or (is_our_folder and self._is_unfinished(name)):
                self._remove(name)
            elif is_our_folder:
                path = f"{self._path}/{name}"
                with contextlib.suppress(MetalmError):  # A damaged index does not say which shards are its own.
                    remove_stale(Path(path), read_index(path).get(SHARDS_KEY, {}).get("folder"))

    def _file(self, step: int) -> str:
        return f"{self._path}/{_name(step)}"

    def _remove(self, name: str) -> None:
        if self._is_folder(name):
            discard(Path(self._path, name))
            return
        with contextlib.suppress(FileNotFoundError):
            if self._local:
                _empty_if_on_drive(f"{self._path}/{name}")
            self._filesystem.rm_file(f"{self._path}/{name}")

    def _names(self) -> list[str]:
        self._filesystem.invalidate_cache(self._path)
        try:
            return [posixpath.basename(path) for path in self._filesystem.ls(self._path, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []


def _empty_if_on_drive(path: str) -> None:
    """A file deleted on a mounted Google Drive goes to its Trash, where it still counts against the quota."""
    real = os.path.realpath(path)
    if _DRIVE_FOLDERS.isdisjoint(real.split("/")) or os.path.islink(path) or os.stat(path).st_nlink > 1:
        return
    if os.path.realpath(f"{os.path.dirname(path)}/best.ckpt") == real:
        return
    # Tensors from the checkpoint that this run resumed from may still read its pages.
    if not psutil.LINUX or all(mapped.path != real for mapped in psutil.Process().memory_maps()):
        with contextlib.suppress(OSError):
            os.truncate(path, 0)


def _name(step: int) -> str:
    return f"step-{step:08d}.ckpt"
