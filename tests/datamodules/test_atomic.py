"""A file or a folder appears under its name whole, or not at all."""

import os
from pathlib import Path

import fsspec
import pytest

from datamodules.files import atomic_open, atomic_write


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(protocol, tmp_path):
    filesystem = fsspec.filesystem(protocol)
    path = f"{tmp_path}/new/tides.txt"
    with atomic_open(f"{protocol}://{path}") as file:
        file.write(b"high water")
        assert not filesystem.exists(path)
    with pytest.raises(KeyboardInterrupt), atomic_open(f"{protocol}://{path}") as file:
        file.write(b"low")
        raise KeyboardInterrupt
    assert filesystem.ls(os.path.dirname(path), detail=False) == [path]
    assert filesystem.cat_file(path) == b"high water"


def test_a_file_is_synced_before_it_has_its_name_and_its_folder_afterwards(monkeypatch, tmp_path):
    path = tmp_path / "tides.txt"
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, path.exists())))
    with atomic_write(path) as partial:
        Path(partial).write_text("high water")
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
