"""The order that never plans an epoch, with its sizes scaled down. G2, G3, G8 and G14 hold for it."""

import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules.batching import streams
from datamodules.batching.draws import ROUNDS, permuted
from datamodules.batching.packing import Cursor
from datamodules.batching.run import RunSettings
from datamodules.batching.streams import SourceOrder
from datamodules.store.examples import ExampleTable
from tests import tiny
from tests.batches import data_module, epoch_batches

RECORDS = tiny.records(300)
MODES = ["packed", "max_length", "buckets", "longest"]
pytestmark = pytest.mark.usefixtures("large_source")


def module(rows="packed", condition="real", records=RECORDS, **options):
    metadata = {"probability": 0.5, "condition": condition}
    return data_module(records, ["title"], metadata, **{"rows": rows, "batch_size": 4} | options)


def examples(batches):
    return [batch.info.examples.tolist() for batch in batches]


@given(st.integers(1, 3000), st.integers(0, 2**32))
def test_any_part_of_a_permutation_can_be_read_alone(size, seed):
    keys = np.random.default_rng(seed).integers(2**63, size=ROUNDS).astype(np.uint64)
    whole = permuted(np.arange(size), size, keys)
    assert sorted(whole) == list(range(size))
    assert permuted(np.arange(size // 2, size), size, keys).tolist() == whole[size // 2 :].tolist()


def test_a_window_is_a_fair_sample_of_the_source():
    keys = np.random.default_rng(0).integers(2**63, size=ROUNDS).astype(np.uint64)
    tenths = np.bincount(permuted(np.arange(8192), 10**9, keys) // 10**8)
    assert np.abs(tenths - 819.2).max() < 4 * np.sqrt(819.2)


@pytest.mark.parametrize("rows", MODES)
def test_each_epoch_has_every_example_once_in_a_new_order_and_in_the_batches_promised(rows):
    data = module(rows)
    loader = data.train_dataloader()
    assert isinstance(loader.run._order, SourceOrder)
    epochs = [examples(loader) for _ in range(3)]
    for epoch in epochs:
        assert len(epoch) == len(loader)
        assert sorted(index for batch in epoch for index in batch) == list(range(len(data.pipeline.split("train"))))
    assert epochs[0] != epochs[1] != epochs[2]


def test_no_example_is_left_out_however_the_tokens_fall_into_windows(monkeypatch):
    """The windows are large, so that their tokens differ by more than the row that each has to spare."""
    monkeypatch.setattr(streams, "WINDOW", 4096)
    words = np.random.default_rng(0).integers(1, 20, 40_000)
    data = data_module([{"text": " ferry" * count} for count in words], batch_size=2)
    for seed in range(8):
        steps = [step.rows for step in data.replace(seed=seed).pipeline.run(RunSettings()).steps(Cursor())]
        assert sorted(np.concatenate([step.indices for step in steps])) == list(range(40_000))
        assert {len(step.sizes) for step in steps} == {2}


def test_an_epoch_that_was_estimated_too_short_ends_with_a_wider_step(monkeypatch):
    monkeypatch.setattr(streams, "_MARGIN_IN_STANDARD_ERRORS", -30)
    data = module()
    *usual, last = data.train_dataloader()
    seen = sorted(index for batch in examples([*usual, last]) for index in batch)
    assert seen == list(range(len(data.pipeline.split("train"))))
    assert {len(batch.input_ids) for batch in usual} == {4}
    assert len(last.input_ids) > 4


def test_conditions_share_the_order():
    assert examples(epoch_batches(module())) == examples(epoch_batches(module(condition="absent")))


@pytest.mark.parametrize("rows", MODES)
def test_ranks_share_out_the_same_steps(rows):
    whole = list(module(rows).train_dataloader())
    halves = [list(module(rows, batch_size=2).train_dataloader(rank=rank, ranks=2)) for rank in range(2)]
    assert [a + b for a, b in zip(*map(examples, halves), strict=True)] == examples(whole)
    assert [batch.step_targets for batch in halves[1]] == [batch.step_targets for batch in whole]


@pytest.mark.parametrize("rows", ["packed", "buckets"])
def test_the_cursor_of_any_step_gives_the_batches_that_follow(rows):
    data = module(rows)
    seen, states = [], []
    for batch in data.train_dataloader():
        seen.append(batch.input_ids.tolist())
        states.append(json.dumps(data.state_dict()))
    for step in range(0, len(seen) - 1, 13):
        resumed = module(rows)
        resumed.load_state_dict(json.loads(states[step]))
        assert [batch.input_ids.tolist() for batch in resumed.train_dataloader()] == seen[step + 1 :]


def test_the_work_and_memory_to_the_first_batch_do_not_grow_with_the_corpus_or_the_step(monkeypatch, tmp_path):
    read, take = [], ExampleTable.take
    monkeypatch.setattr(ExampleTable, "take", lambda self, rows, *a: read.append(len(rows)) or take(self, rows, *a))
    costs = []
    for count in (1000, 1000, 12_000):  # The first pays for imports.
        path = tiny.write_jsonl(tmp_path / f"{count}.jsonl", tiny.records(count, max_words=8))
        data = module(records=path, batch_size=32)
        for step, _ in enumerate(data.train_dataloader()):
            if step == count // 200:
                break
        state = data.state_dict()
        resumed = data.replace()
        read.clear()
        tracemalloc.start()
        resumed.load_state_dict(state)
        next(iter(resumed.train_dataloader()))
        costs.append((sum(read), tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
    (small_rows, small_memory), (large_rows, large_memory) = costs[1:]
    assert large_rows < 1.2 * small_rows
    assert large_memory < small_memory + 30_000  # An index of four bytes for each example would add 44,000.
