import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules.batches import Kind
from datamodules.batching.packing import choose_shapes, pack
from metalm import MetalmError
from tests import tiny
from tests.batches import chunks_of, data_module, epoch_batches, epoch_chunks, span

TEN = " ferry" * 10  # Ten tokens.


def trained(chunk):
    return tiny.tokenizer().decode([token for token, target in zip(chunk.tokens, chunk.targets, strict=True) if target])


def test_a_chunk_is_bos_prefix_text_suffix_eos():
    record = {"text": "the ferry", "title": "Oban", "source": "log"}
    (chunk,) = epoch_chunks(data_module([record], ["source", "title"], {"suffix_keys": ["source"]}))
    assert chunk.text() == "<|endoftext|>Title: Oban ||| the ferry ||| source: log<|endoftext|>"
    assert trained(chunk) == "the ferry<|endoftext|>"


def test_only_the_keys_named_are_trained_on():
    record = {"text": "ferry", "title": "Oban", "metadata": [span("html", 0, 5, "b"), span("entity", 0, 5, "X")]}
    settings = {"train_on": ["html"], "announce": True}
    (chunk,) = epoch_chunks(data_module([record], ["title", "html", "entity"], settings))
    assert chunk.text(Kind.PREFIX) == "Title: Oban | html | entity ||| "
    assert trained(chunk) == "<b>ferry</b><|endoftext|>"


@pytest.mark.parametrize(
    ("options", "lengths", "dropped"),
    [
        ({}, [7, 3], 0),
        ({"long_documents": "first"}, [7], 3),
        ({"min_last_chunk": 4}, [7], 3),
        ({"min_last_chunk": 3}, [7, 3], 0),
    ],
)
def test_what_a_policy_drops_is_counted(options, lengths, dropped):
    data = data_module([{"text": TEN}], seq_len=8, **options)
    assert [len(chunk.of(Kind.TEXT)) for chunk in epoch_chunks(data)] == lengths
    assert data.preview().summary["dropped_tokens"] == dropped
    assert sum(int(batch.text_bytes.sum()) for batch in data.train_dataloader()) == 6 * sum(lengths)


def test_cuts_fall_at_sentence_ends():
    data = data_module([{"text": " ferry left. salt 1.5 marsh over gulls."}], seq_len=12, long_documents="sentences")
    assert [chunk.text(Kind.TEXT) for chunk in epoch_chunks(data)] == [" ferry left.", " salt 1.5 marsh over gulls."]


def test_a_span_that_crosses_a_cut_is_not_opened_again():
    data = data_module([{"text": TEN, "metadata": [span("html", 0, 60, "b")]}], ["html"], seq_len=12)
    assert [chunk.text(Kind.TAG) for chunk in epoch_chunks(data)] == ["<b>", "</b>"]


def test_a_prefix_is_capped_at_half_a_chunk_and_counted():
    data = data_module([{"text": TEN, "title": TEN * 3}], ["title"], seq_len=16)
    chunks = epoch_chunks(data)
    assert [len(chunk.of(Kind.PREFIX)) for chunk in chunks] == [8, 8]
    assert all(chunk.text(Kind.PREFIX).endswith(" ||| ") for chunk in chunks)
    assert data.preview().summary["capped_prefixes"] == 2


def test_tags_that_leave_no_room_are_capped_and_counted():
    data = data_module([{"text": " ferry", "metadata": [span("html", 0, 6, "b")] * 3}], ["html"], seq_len=16)
    (chunk,) = epoch_chunks(data)
    assert (len(chunk.tokens), chunk.text(Kind.TEXT)) == (16, " ferry")
    assert data.preview().summary["capped_tag_tokens"] == 3 * (3 + 4) - 13


def test_draws_are_new_each_epoch_and_free_room_for_packing():
    records = tiny.records(1000, max_words=4)
    data = data_module(records, ["url", "title"], {"probability": 0.5, "dropout": {"url": 0.5}}, seq_len=128)
    first, again, second = ([c.text(Kind.PREFIX) for c in epoch_chunks(data, epoch)] for epoch in (0, 0, 1))
    assert first == again != second
    assert np.mean(["Title" in prefix for prefix in first]) == pytest.approx(0.5, abs=0.06)
    assert np.mean(["url" in prefix for prefix in first]) == pytest.approx(0.25, abs=0.06)
    assert data.preview().summary["share"]["padding"] < 0.05


@given(st.lists(st.integers(1, 20), max_size=40))
def test_packing_is_best_fit_decreasing(lengths):
    rooms = []
    for length in sorted(lengths, reverse=True):
        fitting = [row for row, room in enumerate(rooms) if room >= length]
        if fitting:
            rooms[min(fitting, key=rooms.__getitem__)] -= length
        else:
            rooms.append(20 - length)
    assert sorted(20 - np.bincount(pack(np.array(lengths, int), 20), lengths)) == sorted(rooms)


def test_buckets_follow_the_lengths_of_both_sequences():
    lengths = np.array([[7, 30]] * 5 + [[30, 7]] * 5 + [[60, 60]])
    assert set(choose_shapes(lengths, (64, 64), 3)) == {(8, 32), (32, 8), (64, 64)}


@pytest.mark.parametrize("rows", ["packed", "max_length", "buckets"])
def test_shapes_are_few_and_within_the_token_budget(rows):
    data = data_module(tiny.records(61), rows=rows, buckets=3, batch_size=4)
    shapes = {tuple(batch.input_ids.shape) for epoch in range(3) for batch in epoch_batches(data, epoch)}
    assert len(shapes) == (3 if rows == "buckets" else 1)
    assert all(count * length <= 4 * 64 for count, length in shapes)


def test_a_short_last_batch_is_filled_with_rows_that_count_for_nothing():
    (batch,) = data_module([{"text": TEN}], batch_size=3).train_dataloader()
    assert batch.input_ids.shape == (3, 64)
    assert batch.scored.sum(dim=1).tolist() == [10, 0, 0]


def test_workers_make_the_same_batches():
    alone, helped = (data_module(tiny.records(), ["url"], num_workers=n).train_dataloader() for n in (0, 1))
    assert [chunks_of(batch) for batch in alone] == [chunks_of(batch) for batch in helped]


def test_no_text_is_on_both_sides_of_the_split():
    data = data_module(tiny.records(40, max_words=8) * 2, validation_fraction=0.25)
    train, held = (
        [c.text(Kind.TEXT) for batch in loader for c in chunks_of(batch)]
        for loader in (data.train_dataloader(), data.val_dataloader())
    )
    assert not set(train) & set(held)
    assert len(train) + len(held) == 80
    assert 8 < len(held) < 36


def test_a_preview_keeps_markup_and_escape_codes_as_text():
    preview = data_module([{"text": "<script>x</script> \x1b[2J"}]).preview()
    assert "<script>" not in preview._repr_html_()
    assert "\x1b" not in repr(preview)


def test_a_setting_out_of_range_is_named():
    with pytest.raises(MetalmError, match=r"data\.batch_size is 0"):
        data_module([], batch_size=0)
