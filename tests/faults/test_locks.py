"""Preparation and locks on a file system whose own locks fail or do nothing."""

import contextlib
import errno
import fcntl
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from datamodules import files
from datamodules.files import InUse, locked
from datamodules.store import arrays, cache
from tests import tiny
from tests.batches import data_module
from tests.datamodules.test_preparation import stores


def batches(folder):
    loader = data_module("corpus.jsonl", ["title"], cache_dir=folder).train_dataloader()
    return [batch.input_ids.tolist() for batch in loader]


@pytest.fixture
def alone():
    tiny.write_jsonl(Path("corpus.jsonl"), tiny.records(20))
    return batches("alone")


def test_four_builders_that_no_lock_holds_back_all_get_the_stores_of_one(alone, monkeypatch):
    monkeypatch.setattr(cache, "locked", lambda *_: contextlib.nullcontext())
    together, finish, first_inodes = threading.Barrier(4, timeout=60), arrays.StoreWriter.finish, {}

    def finish_together(writer):
        """So all four write every store at once, and race to give it its name."""
        finish(writer)
        together.wait()
        for store in Path("cache").glob("v*"):
            first_inodes.setdefault(store, store.stat().st_ino)
        together.wait()

    monkeypatch.setattr(arrays.StoreWriter, "finish", finish_together)
    with ThreadPoolExecutor(4) as builders:
        assert list(builders.map(batches, ["cache"] * 4)) == [alone] * 4
    assert stores("cache") == stores("alone") != {}
    assert all(store.stat().st_ino == inode for store, inode in first_inodes.items())
    assert not list(Path("cache").glob("*.partial"))


def test_a_late_builder_leaves_the_store_that_another_is_reading():
    with arrays.building(Path("store")) as late:
        with arrays.building(Path("store")):
            pass
        first = Path("store").stat().st_ino
    assert Path("store").stat().st_ino == first and not late.folder.exists()


def test_nothing_needs_the_file_systems_locks(alone, monkeypatch):
    def refuse(*_):
        raise OSError(524, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(fcntl, "lockf", refuse)
    assert batches("cache") == alone
    with locked("run", "In use."), ThreadPoolExecutor(1) as other, pytest.raises(InUse):
        other.submit(locked("run", "In use.").__enter__).result()


def test_a_lock_from_another_node_holds_while_it_beats_and_then_lapses(monkeypatch):
    monkeypatch.setattr(files, "_BEAT_SECONDS", 0.02)
    monkeypatch.setattr(files, "_machine", lambda: threading.current_thread().name)
    with monkeypatch.context() as patient, locked("run"), ThreadPoolExecutor(1) as other_node:
        patient.setattr(files, "_MISSED_BEATS", 10_000)
        with pytest.raises(InUse):
            other_node.submit(locked("run", "In use.").__enter__).result()
    Path(".run.lock").write_text('{"host": "a node that was switched off"}')
    with locked("run", "In use."):
        pass
    assert os.listdir() == []


def test_stores_and_partial_files_of_another_node_are_kept_until_it_is_long_silent(alone, monkeypatch):
    with monkeypatch.context() as other_node:
        other_node.setattr(files, "_machine", lambda: "0" * 12)
        loader = data_module("corpus.jsonl", cache_dir="cache").train_dataloader()
        partial = Path("cache", f".store.{files.signed_name()}.partial")
    shutil.copytree("alone", partial)
    assert cache.remove_unused(Path("cache")) == [] and partial.exists()
    for path in Path("cache").rglob("*"):
        os.utime(path, (0, 0))
    assert cache.remove_unused(Path("cache")) and not partial.exists()
    del loader


@pytest.mark.skipif(not psutil.LINUX, reason="Only there does a process's start depend on the clock.")
def test_setting_the_clock_does_not_free_a_live_holders_lock(monkeypatch):
    def take():
        with locked("run", "It is in use."):
            pass

    with locked("run"), ThreadPoolExecutor(1) as other_thread:
        later = psutil.boot_time() + 5
        monkeypatch.setattr("psutil._pslinux.boot_time", lambda: later)
        with pytest.raises(InUse):
            other_thread.submit(take).result()
