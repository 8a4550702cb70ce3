"""What an experiment keeps on disk.

config.yaml                  the experiment as it was last run, without secrets
results.json                 what the report is made from, once all runs have finished
[SETTING/]ARM/seed-N/
    run.json                 written before training: the run's identity, and what its experiment has pinned
    result.json              written after it: the same, and its curve and its counts
    checkpoints/, forks/     its own, and those from which other runs branch
    scores/                  a file for each scoring, named by a digest of all its inputs

ARM is followed by `@learning_rate=0.01` for the values from `tune`, and by `@1.4x` for a budget.
"""

import contextlib
import hashlib
import io
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_only

from callbacks.checkpointing.folder import CheckpointFolder
from datamodules.errors import MetalmError
from datamodules.files import explaining_disks, remove_abandoned, resolve_url, write_file
from datamodules.redaction import without_secrets
from datamodules.upgrading import upgraded_run_record
from lightning_modules.saving.checkpoint import own_part, read_index
from metalm.runs.folder import claiming

FORMAT_VERSION = 3
BEGUN = "run.json"
FINISHED = "result.json"

Record = dict[str, Any]


class RunFolder:
    """`name` is its path within the experiment's `root`, such as `small/real/seed-0`."""

    def __init__(self, root: str, name: str) -> None:
        self.name = name
        self.url = f"{root}/{name}"
        self.checkpoints = CheckpointFolder(self.url)
        self._filesystem, self._path = resolve_url(self.url)

    @property
    def arm(self) -> str:
        return self.name.split("/")[-2].partition("@")[0]

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other experiments out, and clear what a killed one left. Every rank calls this."""
        is_first_rank = rank_zero_only.rank == 0  # type: ignore[attr-defined]
        with claiming(self.url) if is_first_rank else contextlib.nullcontext():
            for part in ("", "checkpoints", "forks", "scores"):
                remove_abandoned(Path(self.url, part))
            yield

    def has(self, name: str) -> bool:
        self._filesystem.invalidate_cache()  # Another process may have written it.
        return self._filesystem.exists(f"{self._path}/{name}")

    def read(self, name: str) -> Record:
        """Empty if there is no such file."""
        remedy = "Remove it, and it is made again from the run's checkpoints."
        return upgraded_run_record(read_record(f"{self.url}/{name}", remedy)) if self.has(name) else {}

    def write(self, name: str, record: Mapping[str, Any]) -> None:
        content = json.dumps({"format_version": FORMAT_VERSION, **without_secrets(record)})
        write_for_all_ranks(f"{self.url}/{name}", content.encode())

    def record(self) -> Record | None:
        """How the run was begun, if it has left any work. An unfinished run of format 1 has an empty record."""
        if self.has(FINISHED):
            return self.read(FINISHED)
        return self.read(BEGUN) if self.checkpoints.steps() or self.forks() else None

    def held_out(self) -> float:
        """The share of its training source that the run kept for validation. Format 1 has it in checkpoints alone."""
        record = self.record() or {}
        steps = self.checkpoints.steps()
        if "held_out" in record or not steps:
            return record.get("held_out", 0.0)
        return own_part(read_index(self.checkpoints.at(steps[0])))["description"]["held_out"]

    def final_checkpoint(self) -> str | None:
        """The path of a finished run's last checkpoint. None if it has been removed, or the run diverged."""
        result = self.read(FINISHED)
        steps = self.checkpoints.steps()
        last = result.get("steps", max(steps, default=None))  # Format 1 does not record the last step.
        return self.checkpoints.at(last) if last in steps and not result.get("diverged") else None

    def fork(self, step: int) -> str:
        return f"{self.url}/forks/step-{step:08d}.ckpt"

    def forks(self) -> list[int]:
        """The steps that are saved for other runs."""
        paths = self._filesystem.ls(f"{self._path}/forks", detail=False) if self.has("forks") else []
        matches = (re.search(r"step-(\d+)\.ckpt$", path) for path in paths)
        return sorted(int(match[1]) for match in matches if match)

    def read_scores(self, name: str) -> dict[str, np.ndarray]:
        try:
            with np.load(io.BytesIO(self._filesystem.cat_file(f"{self._path}/{name}")), allow_pickle=False) as arrays:
                return dict(arrays)
        except Exception as error:  # A truncated zip file can raise many kinds of error.
            raise MetalmError(f"Cannot read {self.url}/{name}: {error}. Remove it to score the run again.") from error

    def write_scores(self, name: str, arrays: Mapping[str, Any]) -> None:
        content = io.BytesIO()
        np.savez_compressed(content, **arrays)
        write_for_all_ranks(f"{self.url}/{name}", content.getvalue())


def read_record(url: str, remedy: str) -> Record:
    filesystem, path = resolve_url(url)
    try:
        record = json.loads(filesystem.cat_file(path))
        version = record["format_version"]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        raise MetalmError(f"{url} is {'missing' if isinstance(error, OSError) else 'damaged'}. {remedy}") from error
    if version > FORMAT_VERSION:
        raise MetalmError(f"{url} has format version {version}. Upgrade metalm to read it.")
    return record


def earlier_runs(root: str, setting: str) -> list[RunFolder]:
    """The runs in a setting's folder that have left any work, whatever arms and seeds the config now names."""
    names = [name for arm in _folders(root, setting) for name in _folders(root, f"{arm}/")]
    runs = [RunFolder(root, name) for name in names if re.search(r"/seed-\d+$", name)]
    return [run for run in runs if run.record() is not None]


def _folders(root: str, prefix: str) -> list[str]:
    filesystem, path = resolve_url(f"{root}/{prefix}")
    entries = filesystem.ls(path, detail=True) if filesystem.isdir(path) else []
    paths = (entry["name"].rstrip("/") for entry in entries if entry["type"] == "directory")
    return sorted(prefix + path.rpartition("/")[2] for path in paths)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:20]


@contextlib.contextmanager
def first_rank_writes() -> Iterator[bool]:
    """Give whether this rank is to write. Every rank enters this, and finds the file there afterwards.

    Until the process group exists no rank can wait for the first, so all write the same bytes.
    """
    if not torch.distributed.is_initialized():
        yield True
        return
    torch.distributed.barrier()  # A slower rank that found the file already written would skip these barriers.
    yield torch.distributed.get_rank() == 0
    torch.distributed.barrier()


def write_for_all_ranks(url: str, content: bytes) -> None:
    with first_rank_writes() as writes, explaining_disks(url):
        if writes:
            write_file(url, content)
