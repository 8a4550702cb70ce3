"""G1 to G3: the same text, all of it, under every condition."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.batches import IGNORE, Kind
from metalm import MetadataConfig, MetalmError
from tests import tiny
from tests.batches import chunks_of, data_module, documents_of, epoch_batches, epoch_chunks, span, tagged_records

pytestmark = pytest.mark.usefixtures("both_planners")
KEYS = ["url", "html", "title", "entity"]
METADATA = (Kind.PREFIX, Kind.TAG, Kind.SUFFIX)

usage = st.fixed_dictionaries(
    {
        "probability": st.sampled_from([1.0, 0.5]),
        "dropout": st.sampled_from([{}, {"url": 0.5, "html": 0.5}]),
        "train_on": st.sampled_from([[], ["html", "title"]]),
        "suffix_keys": st.sampled_from([[], ["title"]]),
        "announce": st.booleans(),
    }
)
shapes = st.fixed_dictionaries(
    {
        "seq_len": st.sampled_from([8, 23, 64, 200]),
        "batch_size": st.integers(1, 5),
        "rows": st.sampled_from(["packed", "max_length", "buckets", "longest"]),
        "long_documents": st.sampled_from(["chunk", "sentences"]),
        "seed": st.integers(0, 3),
    }
)


@given(st.integers(0, 5), usage, shapes, st.integers(0, 2))
def test_every_text_token_is_a_target_once_whatever_the_metadata(corpus, metadata, options, epoch):
    records = tagged_records(8, corpus)
    data = data_module(records, KEYS, metadata, **options)
    expected = tiny.tokenizer()([record["text"] for record in records], add_special_tokens=False).input_ids
    assert documents_of(epoch_chunks(data, epoch)) == expected
    batches = list(epoch_batches(data, epoch))
    assert all(batch.input_ids.shape[1] <= options["seq_len"] for batch in batches)
    assert all(batch.step_targets == (batch.labels != IGNORE).sum() for batch in batches)
    assert sum(int(batch.scored.sum()) for batch in batches) == sum(map(len, expected))
    assert sum(int(batch.text_bytes.sum()) for batch in batches) == sum(len(r["text"].encode()) for r in records)


@given(st.text(st.characters(codec="utf-8"), min_size=1, max_size=30).filter(str.strip), st.data())
def test_spans_never_change_the_text_or_split_a_character(text, draw):
    edges = draw.draw(st.lists(st.tuples(*[st.integers(0, len(text))] * 2).map(sorted), min_size=1, max_size=4))
    record = {"text": text, "metadata": [span("html", *edge, "b") for edge in edges]}
    (chunk,) = epoch_chunks(data_module([record], ["html"], seq_len=256))
    assert chunk.of(Kind.TEXT) == tiny.tokenizer()(text, add_special_tokens=False).input_ids
    assert chunk.text(Kind.TEXT, Kind.TAG).replace("<b>", "").replace("</b>", "") == text


def test_a_span_widens_to_whole_tokens():
    (chunk,) = epoch_chunks(data_module([{"text": "ferry Oban.", "metadata": [span("html", 6, 9, "b")]}], ["html"]))
    assert chunk.text() == "<|endoftext|>ferry<b> Oban</b>.<|endoftext|>"


def test_text_that_spells_a_special_token_or_a_marker_stays_text():
    text = "a <|endoftext|> b HTMLOn"
    record = {"text": text, "title": text, "metadata": [span("html", 0, 1, "b")]}
    settings = {"announce": True, "announce_markers": {"html": "HTMLOn"}, "special_tokens": ["HTMLOn"]}
    (chunk,) = epoch_chunks(data_module([record], ["html", "title"], settings, seq_len=128))
    marker = len(tiny.tokenizer())
    assert chunk.tokens[1] == marker
    assert (chunk.tokens.count(marker), chunk.tokens.count(0)) == (1, 2)
    assert chunk.text(Kind.TEXT) == text


def test_a_unigram_tokenizer_does_not_find_special_tokens_in_text():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((character, -3.0) for character in "a</s>")]
    backend = Tokenizer(models.Unigram(list(dict(pieces).items()), unk_id=0))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")
    (chunk,) = epoch_chunks(data_module([{"text": "a</s>é"}], tokenizer=tokenizer, add_characters=False))
    assert chunk.of(Kind.TEXT) == [2, 3, 4, 5, 6, 0]


@given(st.integers(0, 5), usage, shapes)
def test_conditions_share_chunks_and_steps(corpus, metadata, options):
    records = tagged_records(8, corpus)
    steps = {
        condition: [
            chunks_of(batch)
            for batch in epoch_batches(data_module(records, KEYS, metadata | {"condition": condition}, **options), 1)
        ]
        for condition in ("real", "absent", "noise", "shuffled")
    }
    text = {name: [[(c.index, c.of(Kind.TEXT)) for c in step] for step in run] for name, run in steps.items()}
    assert text["real"] == text["absent"] == text["noise"] == text["shuffled"]
    real, absent, noise, shuffled = ([chunk for step in run for chunk in step] for run in steps.values())
    assert not any(chunk.of(*METADATA) for chunk in absent)
    assert [chunk.kinds for chunk in noise] == [chunk.kinds for chunk in real]
    assert all(len(a.of(Kind.TAG)) == len(b.of(Kind.TAG)) for a, b in zip(shuffled, real, strict=True))
    assert all(len(a.tokens) <= len(b.tokens) for a, b in zip(shuffled, real, strict=True))
    for control in (noise, shuffled):
        assert all(
            kind in (Kind.TEXT, Kind.EOS) for c in control for kind, t in zip(c.kinds, c.targets, strict=True) if t
        )


@pytest.mark.parametrize("kind", [Kind.PREFIX, Kind.TAG])
def test_noise_changes_the_values_and_uses_no_special_token(kind):
    real, noise = (epoch_chunks(data_module(tagged_records(), KEYS, {"condition": c})) for c in ("real", "noise"))
    assert all(a.of(kind) != b.of(kind) and 0 not in b.of(kind) for a, b in zip(real, noise, strict=True) if a.of(kind))


@pytest.mark.parametrize(("order", "title"), [(4, "dawn"), (3, "dawn dawn dawn")])
def test_shuffled_takes_another_documents_value_whole_if_it_fits_and_an_old_run_repeats_it(order, title):
    records = [
        {"text": "x", "title": "ferry salt marsh", "metadata": [span("entity", 0, 1, "Oban")]},
        {"text": "y", "title": "dawn", "metadata": [span("entity", 0, 1, "Ober")]},
    ]
    first, second = epoch_chunks(
        data_module(records, ["title", "entity"], {"condition": "shuffled"}).replace(order=order)
    )
    assert (first.text(Kind.PREFIX), second.text(Kind.PREFIX)) == (f"Title: {title} ||| ", "Title: ferry ||| ")
    assert first.text(Kind.TAG).startswith(" [[Ober")
    assert second.text(Kind.TAG).startswith(" [[Oban")


def test_in_an_experiment_a_shuffled_value_is_whole_and_says_nothing_of_the_real_one():
    titles = ["dawn", "ferry salt marsh"]
    records = [
        {"text": f"{number} " + "the ferry left Oban " * 3, "title": titles[number % 2]} for number in range(200)
    ]
    data = data_module(records, ["title"], {"condition": "shuffled"}, seq_len=128)
    chunks = epoch_chunks(data.replace(pinned=True, matched_with=[data.metadata]))
    pairs = Counter((int(chunk.text(Kind.TEXT).split()[0]) % 2, chunk.text(Kind.PREFIX)) for chunk in chunks)
    assert set(pairs) == {(real, f"Title: {title} ||| ") for real in (0, 1) for title in titles}
    assert min(pairs.values()) > 35


@settings(max_examples=12)
@given(st.integers(0, 5), usage, shapes, st.sampled_from(["real", "shuffled"]))
def test_more_metadata_than_was_pinned_changes_no_step_and_is_written_in_full(corpus, metadata, options, condition):
    records = tagged_records(8, corpus)
    first = data_module(records, ["url"], **options)
    pins = {"pinned": True, "matched_with": [first.metadata]}
    later = data_module(records, KEYS, metadata | {"condition": condition}, **options)
    steps = [[chunks_of(batch) for batch in epoch_batches(data.replace(**pins))] for data in (first, later)]
    old, new = ([[(chunk.index, chunk.of(Kind.TEXT)) for chunk in step] for step in run] for run in steps)
    assert old == new
    if condition == "real" and options["seq_len"] >= 64:
        pinned, whole = later.replace(**pins), later.replace(seq_len=4096)
        tags = [[token for chunk in epoch_chunks(data) for token in chunk.of(Kind.TAG)] for data in (pinned, whole)]
        assert tags[0] == tags[1]


def test_shuffled_without_a_second_value_is_refused():
    data = data_module([{"text": "x", "title": "a"}, {"text": "y"}], ["title"], {"condition": "shuffled"})
    with pytest.raises(MetalmError, match="needs a second document with 'title'"):
        epoch_chunks(data)


def test_a_key_left_out_leaves_the_plan_alone():
    full, without = (data_module(tiny.records(), ["url", "title"], {"leave_out": out}) for out in ([], ["url"]))
    for a, b in zip(full.train_dataloader(), without.train_dataloader(), strict=True):
        assert a.info.examples.tolist() == b.info.examples.tolist()
        assert all(chunk.text(Kind.PREFIX).startswith("Title: ") for chunk in chunks_of(b))


def test_matched_settings_see_the_same_text_in_each_step():
    arms = [
        MetadataConfig(),
        MetadataConfig(keys=["url"], transforms={"url": "domain"}, probability=0.5),
        MetadataConfig(keys=["html", "title"], suffix_keys=["title"]),
    ]
    runs = []
    for arm in arms:
        data = data_module(tagged_records(), matched_with=arms, seq_len=40)
        data.metadata = arm
        runs.append([[chunk.of(Kind.TEXT) for chunk in chunks_of(batch)] for batch in epoch_batches(data, 1)])
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize("rows", [5, 8, 12])
def test_a_sample_of_the_validation_text_has_each_part_of_a_sorted_file_in_its_share(rows):
    records = [{"text": f"{word} " * 34} for word in ("ferry", "salt") for _ in range(100)]
    data = data_module(tiny.records(), validation=records, seq_len=32).replace(scored_rows=rows)
    chunks = [chunk for batch in data.val_dataloader() for chunk in chunks_of(batch)]
    words = Counter(word for chunk in chunks for word in chunk.text(Kind.TEXT).split())
    assert words["ferry"] == pytest.approx(words["salt"], abs=34)
    assert words.total() == pytest.approx(rows * 32, rel=0.25)
