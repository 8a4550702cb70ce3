"""What an experiment keeps of one arm and seed, beside its checkpoints."""

import contextlib
import hashlib
import io
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec
import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_only

from callbacks.checkpointing.folder import CheckpointFolder
from datamodules.errors import MetalmError
from datamodules.files import PARTIAL, atomic_write
from datamodules.redaction import without_secrets
from lightning_modules.saving.checkpoint import own_part, read_index
from metalm.accelerators.launchers import launched_nodes
from metalm.runs.folder import claiming

FORMAT_VERSION = 3
BEGUN = "run.json"
FINISHED = "result.json"
_FORKS = "forks"


class RunFolder:
    """`run.json` is written before training and `result.json` after it. `scores` has a file for each scoring."""

    def __init__(self, root: str, arm: str, seed: int) -> None:
        self.arm = arm
        self.url = f"{root}/{arm}/seed-{seed}"
        self.checkpoints = CheckpointFolder(self.url)
        self._filesystem, self._path = fsspec.core.url_to_fs(self.url)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other experiments out, and clear what a killed one left. Every rank calls this."""
        if rank_zero_only.rank != 0:  # type: ignore[attr-defined]
            yield
            return
        with claiming(self.url):
            # Under a launcher, until the process group exists, another rank may still be writing a partial file.
            if torch.distributed.is_initialized() or not launched_nodes():
                for path in self._filesystem.find(self._path):
                    if path.endswith(PARTIAL):
                        self._filesystem.rm_file(path)
            yield

    def has(self, name: str) -> bool:
        self._filesystem.invalidate_cache()  # Another process may have written it.
        return self._filesystem.exists(f"{self._path}/{name}")

    def read(self, name: str) -> dict[str, Any] | None:
        return _read_record(f"{self.url}/{name}") if self.has(name) else None

    def write(self, name: str, record: Mapping[str, Any]) -> None:
        self._put(name, json.dumps({"format_version": FORMAT_VERSION, **without_secrets(record)}).encode())

    def record(self) -> dict[str, Any] | None:
        """How the run was begun, if it has left any work. An unfinished run of format 1 has an empty record."""
        if self.has(FINISHED):
            return self.read(FINISHED)
        if self.checkpoints.steps() or self.forks():
            return self.read(BEGUN) or {}
        return None

    def held_out(self) -> float:
        """The share of its training source that the run kept for validation. Format 1 has it in checkpoints alone."""
        record = self.record() or {}
        steps = self.checkpoints.steps()
        if "held_out" in record or not steps:
            return record.get("held_out", 0.0)
        return own_part(read_index(self.checkpoints.at(steps[0])))["description"]["held_out"]

    def final_checkpoint(self) -> str | None:
        """The path of a finished run's last checkpoint. None if it has been removed."""
        result = self.read(FINISHED) or {}
        steps = self.checkpoints.steps()
        # Format 1 does not record the last step.
        last = result.get("steps", steps[-1] if steps else None)
        return self.checkpoints.at(last) if last in steps else None

    def fork(self, step: int) -> str:
        """The path of the checkpoint from which other arms branch off this run."""
        return f"{self.url}/{_FORKS}/step-{step:08d}.ckpt"

    def forks(self) -> list[int]:
        """The steps that are saved for other arms."""
        paths = self._filesystem.ls(f"{self._path}/{_FORKS}", detail=False) if self.has(_FORKS) else []
        found = (re.search(r"step-(\d+)\.ckpt$", path) for path in paths)
        return sorted(int(match[1]) for match in found if match)

    def has_scores(self, key: Any) -> bool:
        return self.has(_scores_name(key))

    def read_scores(self, key: Any) -> dict[str, np.ndarray]:
        name = _scores_name(key)
        try:
            with np.load(io.BytesIO(self._filesystem.cat_file(f"{self._path}/{name}")), allow_pickle=False) as arrays:
                return dict(arrays)
        except Exception as error:  # A truncated zip file can raise many kinds of error.
            raise MetalmError(f"Cannot read {self.url}/{name}: {error}. Remove it to score the run again.") from error

    def write_scores(self, key: Any, arrays: Mapping[str, Any]) -> None:
        content = io.BytesIO()
        np.savez_compressed(content, **arrays)
        self._put(_scores_name(key), content.getvalue())

    def _put(self, name: str, content: bytes) -> None:
        """Write a file atomically. Every rank calls this, and finds the file there afterwards."""
        wait_for_ranks()  # A slower rank that found the file already written would skip this call and its barriers.
        if writes_files():
            try:
                with atomic_write(f"{self._path}/{name}", self._filesystem) as partial:
                    self._filesystem.pipe_file(partial, content)
            except OSError as error:
                raise MetalmError(
                    f"Cannot write {self.url}/{name}: {error}. Free some space, or set trainer.default_root_dir."
                ) from error
        wait_for_ranks()


def _read_record(url: str) -> dict[str, Any]:
    filesystem, path = fsspec.core.url_to_fs(url)
    try:
        record = json.loads(filesystem.cat_file(path))
        version = record["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise MetalmError(f"{url} is damaged. Remove it, and it is made again from the run's checkpoints.") from error
    if version > FORMAT_VERSION:
        raise MetalmError(f"{url} has format version {version}. Upgrade metalm to read it.")
    return record


def earlier_runs(root: str) -> list[RunFolder]:
    """The runs in an experiment's folder that have left any work, whatever arms and seeds the config now names."""
    filesystem, path = fsspec.core.url_to_fs(root)
    runs = []
    for arm in _folders(filesystem, path):
        for name in _folders(filesystem, f"{path}/{arm}"):
            if re.fullmatch(r"seed-\d+", name):
                runs.append(RunFolder(root, arm, int(name.removeprefix("seed-"))))
    return [run for run in runs if run.record() is not None]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:20]


def writes_files() -> bool:
    """Only rank 0 writes. Until the process group exists no rank can wait for it, so all write the same bytes."""
    return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0


def wait_for_ranks() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


def _scores_name(key: Any) -> str:
    return f"scores/{digest(key)}.npz"


def _folders(filesystem: Any, path: str) -> list[str]:
    if not filesystem.isdir(path):
        return []
    entries = filesystem.ls(path, detail=True)
    return sorted(entry["name"].rstrip("/").rpartition("/")[2] for entry in entries if entry["type"] == "directory")
