"""What the cache keeps: whole stores, those in use, and one pass over a file for all its filters."""

import errno
import gc
import logging
import os
from pathlib import Path

import pytest

from datamodules.read import shards
from datamodules.store.arrays import Store, building
from datamodules.store.cache import list_entries, remove_unused
from datamodules.store.jobs import ShardJob
from tests import tiny
from tests.batches import data_module

CACHE = Path("cache")


@pytest.fixture
def files():
    return [tiny.write_jsonl(Path(f"{number}.jsonl"), tiny.records(6, seed=number)) for number in range(2)]


def test_a_loader_keeps_its_stores_when_its_data_module_is_gone(files):
    loader = data_module(files, cache_dir=CACHE).train_dataloader()
    gc.collect()
    assert remove_unused(CACHE) == []
    assert list(loader)
    del loader
    gc.collect()
    assert remove_unused(CACHE) and list_entries(CACHE) == []


def test_a_run_that_cannot_write_down_its_stores_keeps_them_all_the_same(files):
    data_module(files, cache_dir=CACHE).setup()
    gc.collect()
    real_open = Path.open

    def open_on_a_full_disk(path, mode="r", *arguments, **named):
        file = real_open(path, mode, *arguments, **named)
        if "r" in mode:
            return file
        file.close()
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", open_on_a_full_disk)
        loader = data_module(files, cache_dir=CACHE).train_dataloader()
    assert remove_unused(CACHE) == []
    assert list(loader)
    del loader
    gc.collect()
    assert remove_unused(CACHE)


def test_every_file_of_a_store_is_synced_before_the_store_has_its_name(monkeypatch):
    synced = set()
    folder = Path("store")
    monkeypatch.setattr(os, "fsync", lambda descriptor: folder.exists() or synced.add(os.fstat(descriptor).st_ino))
    with building(folder) as writer:
        for start in range(0, 60_000, 5000):
            writer.append("numbers", range(start, start + 5000), "i8")
        (writer.folder / "weights.bin").write_bytes(b"copied")
    assert synced == {path.stat().st_ino for path in [folder, *folder.iterdir()]}
    assert Store(folder)["numbers"].tolist() == list(range(60_000))


@pytest.mark.parametrize("limit", [None, 30])
def test_many_filters_over_one_file_read_it_as_often_as_one_does(limit, monkeypatch):
    records = [{"text": f"gull {number}", "topic": number % 8} for number in range(40)]
    tiny.write_jsonl(Path("all.jsonl"), records)
    readings, read_file = [], shards.read_file
    monkeypatch.setattr(shards, "read_file", lambda *arguments: readings.append(1) or read_file(*arguments))
    counts = []
    for sources in (1, 8):
        mixture = {f"t{topic}": {"source": "all.jsonl", "where": {"topic": topic}} for topic in range(sources)}
        readings.clear()
        split = data_module(None, mixture=mixture, max_documents=limit, cache_dir=f"{sources}").pipeline.split("train")
        counts.append(len(readings))
    assert counts[0] == counts[1] == (2 if limit else 1)  # Under a limit, a first reading finds whether it is reached.
    documents = split.documents()
    kept = [documents.record[documents.source == topic].tolist() for topic in range(8)]
    assert kept == [list(range(topic, limit or 40, 8)) for topic in range(8)]
    assert split.summary()["filtered_out"] == 7 * (limit or 40)


def test_ctrl_c_says_one_line_and_leaves_no_partial_store(files, monkeypatch, caplog):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(ShardJob, "_read", interrupted)
    with caplog.at_level(logging.INFO, "lightning.pytorch"), pytest.raises(KeyboardInterrupt):
        data_module(files, cache_dir=CACHE).setup()
    assert caplog.messages == ["Interrupted. The shards that were finished are kept."]
    assert not list(CACHE.glob("*.partial"))
