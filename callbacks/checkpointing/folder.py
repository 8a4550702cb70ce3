"""The files of a run's `checkpoints` folder."""

import contextlib
import os
import posixpath
import re

import fsspec
import psutil
from fsspec.implementations.local import LocalFileSystem

from callbacks.checkpointing.io import PARTIAL, partial_name, rename_durably
from datamodules.errors import MetalmError, log
from lightning_modules.training.archive import archive_damage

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
        found = (re.fullmatch(r"step-(\d{8,})\.ckpt", name) for name in self._names())
        return sorted(int(match[1]) for match in found if match)

    def newest_whole(self) -> tuple[int | None, dict[int, str]]:
        """The step to carry on from, and what is wrong with each later file. Nothing is changed."""
        damaged: dict[int, str] = {}
        for step in reversed(self.steps()):
            try:
                with self._filesystem.open(self._file(step), "rb") as file:
                    # An object store keeps checksums of its own, and reading all would be a second download.
                    damage = archive_damage(file, read_all=self._local)
            except OSError as error:
                # Not damage: going back to an older file would throw away work over a passing fault.
                raise MetalmError(f"Cannot read {self.at(step)}: {error}. Try again, or remove it.") from error
            if damage is None:
                return step, damaged
            damaged[step] = damage
        return None, damaged

    def set_aside(self, step: int, damage: str) -> None:
        log.warning("%s is damaged (%s). It is renamed to .damaged, and its steps are redone.", self.at(step), damage)
        (os.replace if self._local else self._filesystem.mv)(self._file(step), f"{self._file(step)}.damaged")

    def link_best(self, step: int) -> bool:
        """Make the best file that step's file too, where the file system has hard links."""
        if not self._local:
            return False
        try:
            os.link(f"{self._path}/best.ckpt", partial := partial_name(self._file(step)))
            rename_durably(partial, self._file(step))
        except OSError:
            return False
        return True

    def keep_last(self, count: int) -> None:
        for step in self.steps()[:-count]:
            self._remove(_name(step))

    def remove_partials(self) -> None:
        """What a process that was killed while saving left."""
        for name in self._names():
            if name.endswith(PARTIAL):
                self._remove(name)

    def _file(self, step: int) -> str:
        return f"{self._path}/{_name(step)}"

    def _remove(self, name: str) -> None:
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
