"""Weighted sources, filters, stages and named validation sets, without a Trainer."""

import hashlib
import itertools
import json
import logging
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import metalm
from datamodules.batches import Kind
from metalm import CausalLM, MetalmError
from metalm.cli.main import main
from tests import tiny, tiny_tasks
from tests.batches import chunks_of, data_module, epoch_chunks
from tests.training import trainer

SOURCES = {"long": tiny.records(40, 1, 200), "mid": tiny.records(60, 2, 30), "short": tiny.records(9, 3, 4)}


def mixture(*weights):
    return {name: {"source": SOURCES[name], "weight": weight} for name, weight in zip(SOURCES, weights, strict=True)}


def mixed(weights=(3, 1, 1), metadata=None, **options):
    return data_module(None, ["title"], metadata, **{"mixture": mixture(*weights), "batch_size": 4} | options)


def run(data, steps, **options):
    loader = data.train_dataloader(max_steps=steps, **options)
    return list(itertools.islice((batch for _ in itertools.count() for batch in loader), steps))


def tokens_by_source(data, batches):
    """[steps, sources]"""
    table = data.pipeline.split("train").table
    taken = [table[batch.info.examples] for batch in batches]
    counts = np.array([np.bincount(rows["source"], rows["text_tokens"], 3) for rows in taken])
    assert counts.sum(axis=1).tolist() == [batch.info.text_tokens for batch in batches]
    return counts


def assert_shares(counts, weights):
    totals = np.concatenate([np.zeros((1, 3)), counts.cumsum(axis=0)])
    spans = totals[200:] - totals[:-200]
    assert np.abs(spans / spans.sum(axis=1, keepdims=True) - np.array(weights) / sum(weights)).max() < 0.01


@pytest.mark.parametrize(
    ("rows", "batch_size", "weights"),
    [
        ("packed", 1, (1, 1, 1)),
        ("packed", 4, (90, 9.5, 0.5)),
        ("max_length", 4, (1, 0, 2)),
        ("buckets", 2, (3, 1, 1)),
        ("longest", 4, (1, 5, 2)),
    ],
)
def test_each_source_has_its_share_of_text_tokens_over_any_200_steps(rows, batch_size, weights):
    data = mixed(weights, rows=rows, batch_size=batch_size)
    assert_shares(tokens_by_source(data, run(data, 400)), weights)


@pytest.mark.parametrize("task", ["classification", "text_to_text"])
def test_examples_are_mixed_too(task):
    sources = {name: [record | {"label": name} for record in records] for name, records in SOURCES.items()}
    kind = {"classification": metalm.ClassificationDataModule, "text_to_text": metalm.TextToTextDataModule}[task]
    data = kind(
        mixture={name: {"source": records, "weight": len(name)} for name, records in sources.items()},
        tokenizer=tiny_tasks.tokenizer("bert" if task == "classification" else "t5"),
        seq_len=64,
        batch_size=4,
        validation_fraction=0,
    )
    assert_shares(tokens_by_source(data, run(data, 250)), (4, 3, 5))
    assert data.describe().label_names == (list(sources) if task == "classification" else [])


def test_a_source_that_runs_out_starts_again_in_a_new_order():
    data = mixed((1, 0, 1), rows="max_length")
    own = data.pipeline.split("train").table.source_range(2)
    seen = [index for batch in run(data, 40) for index in batch.info.examples.tolist() if index in own]
    passes = [tuple(seen[first : first + 9]) for first in range(0, 45, 9)]
    assert all(sorted(each) == list(own) for each in passes)
    assert len(set(passes)) == 5


def test_neither_the_scale_of_weights_nor_the_order_of_sources_matters():
    backwards = dict(reversed(mixture(0.6, 0.2, 0.2).items()))
    first, second = (run(data, 20) for data in (mixed(), mixed(mixture=backwards)))
    assert [batch.input_ids.tolist() for batch in first] == [batch.input_ids.tolist() for batch in second]


STAGES = [{"share": 0.75}, {"share": 0.25, "weights": {"mid": 1}, "metadata": {"probability": 0}}]


@pytest.mark.parametrize("rows", ["packed", "buckets"])
def test_a_stage_changes_weights_and_metadata_at_its_exact_step(rows):
    data = mixed(stages=STAGES, rows=rows)
    batches = run(data, 40)
    counts = tokens_by_source(data, batches)
    assert [bool((batch.kinds == Kind.PREFIX).any()) for batch in batches] == [True] * 30 + [False] * 10
    assert counts[:30].sum(axis=0).all() and counts[30:].sum(axis=0).nonzero()[0].tolist() == [1]


def test_a_stage_may_have_other_keys_and_another_format():
    other = {"keys": ["source"], "prefix_end": " >>"}
    data = data_module(tiny.records(), ["title"], stages=[{"share": 0.5}, {"share": 0.5, "metadata": other}])
    prefixes = [chunks_of(batch)[0].text(Kind.PREFIX) for batch in run(data, 6)]
    assert all(re.fullmatch(r"Title: .* \|\|\| ", prefix) for prefix in prefixes[:3])
    assert set(prefixes[3:]) <= {"source: log >> ", "source: letter >> "}


@given(st.sampled_from(["absent", "noise", "shuffled"]), st.sampled_from(["packed", "buckets"]), st.integers(0, 99))
def test_conditions_have_the_same_text_in_each_step_of_every_stage(condition, rows, seed):
    def texts(condition):
        data = mixed(metadata={"condition": condition, "probability": 0.7}, stages=STAGES, rows=rows, seed=seed)
        return [batch.input_ids[batch.kinds == Kind.TEXT].tolist() for batch in run(data, 8)]

    assert texts(condition) == texts("real")


@pytest.mark.parametrize("rows", ["packed", "buckets"])
def test_a_plain_loop_resumes_in_any_stage(rows):
    data = mixed(stages=STAGES, rows=rows)
    seen, states = [], []
    for batch in data.train_dataloader(max_steps=24):
        seen.append(batch.input_ids.tolist())
        states.append(json.dumps(data.state_dict()))
    assert len(seen) == 24
    for done in (5, 18, 21):
        resumed = mixed(stages=STAGES, rows=rows)
        resumed.load_state_dict(json.loads(states[done - 1]))
        assert [batch.input_ids.tolist() for batch in resumed.train_dataloader(max_steps=24)] == seen[done:]


def test_a_plain_loops_state_outlives_setup_and_is_checked_in_full():
    data = mixed()
    seen = [batch.input_ids.tolist() for batch in itertools.islice(data.train_dataloader(), 3)]
    resumed, other = mixed(), mixed(batch_size=2)
    for each in (resumed, other):
        each.load_state_dict(data.state_dict())
        each.setup()
    assert next(iter(resumed.train_dataloader())).input_ids.tolist() not in seen
    assert resumed.cursor.steps == 4
    with pytest.raises(MetalmError, match="Cannot resume: batch_size"):
        other.train_dataloader()


def test_shuffled_metadata_comes_from_each_source_by_its_weight():
    def source(name, count, weight):
        return {"source": [{"text": f"salt {number}", "title": name} for number in range(count)], "weight": weight}

    sources = {"a": source("dawn", 50, 3), "b": source("gulls", 300, 1), "c": source("ferry", 500, 0)}
    data = mixed(mixture=sources, metadata={"condition": "shuffled"})
    titles = [chunk.text(Kind.PREFIX).split()[1] for batch in run(data, 50) for chunk in chunks_of(batch)]
    assert set(titles) == {"dawn", "gulls"}
    assert titles.count("dawn") / len(titles) == pytest.approx(0.75, abs=0.06)


DATED = [
    {"text": "a", "timestamp": "2015-12-31", "language": "en", "meta": {"score": 0.5}},
    {"text": "b", "timestamp": "2016-01-01T08:00:00Z", "language": "fr", "meta": {"score": 2}},
    {"text": "c", "timestamp": "3 March 2009", "language": "no", "meta": {"score": "10"}},
    {"text": "d"},
]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"language": "fr"}, "b"),
        ({"language": ["en", "fr"]}, "ab"),
        ({"language": ["en", False]}, "ac"),  # As YAML reads [en, no].
        ({"timestamp": {"max": 2015}}, "ac"),
        ({"timestamp": {"min": "2015-12-31", "max": "2016-01-01"}}, "ab"),
        ({"timestamp": "2016-01-01"}, "b"),
        ({"timestamp": [2009, 2015]}, "ac"),
        ({"meta.score": {"min": 2}}, "bc"),
        ({"timestamp": {"max": 2015}, "language": ["en", "fr"]}, "a"),
    ],
)
def test_a_filter_keeps_values_lists_and_inclusive_ranges(where, kept):
    for data in (data_module(DATED, where=where), data_module(None, mixture={"a": {"source": DATED, "where": where}})):
        assert "".join(sorted({chunk.text(Kind.TEXT) for chunk in epoch_chunks(data)})) == kept


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mixture": mixture(1, -1, 1)}, r"data\.mixture\.mid\.weight is -1"),
        ({"mixture": mixture(1, float("nan"), 1)}, r"data\.mixture\.mid\.weight is nan"),
        ({"mixture": mixture(0, 0, 0)}, r"data\.mixture gives no source a weight"),
        ({"mixture": {"a": {"weight": 1}}}, r"data\.mixture\.a\.source is missing"),
        ({"mixture": {"a": {"source": DATED, "wieght": 1}}}, r"data\.mixture\.a\.wieght.*'weight'"),
        ({"mixture": {"a": {"source": DATED, "where": {}}}}, r"data\.mixture\.a\.where is \{\}"),
        ({"mixture": {"a": {"source": DATED, "where": {"language": "de"}}}}, r"data\.mixture\.a\.where keeps none"),
        ({"where": {"titel": "x"}}, r"(?s)data\.where keeps none.*Did you mean 'title'"),
        ({"where": {"year": {"maximum": 3}}}, r"data\.where\.year has 'maximum'"),
        ({"where": {"timestamp": {"max": "2015-06-01T12:00"}}}, "leave the time out"),
        ({"validation": {"news": None}}, r"data\.validation\.news is missing"),
        ({"stages": [{"share": 0.5}, {"share": 0.4}]}, r"shares of data\.stages add up to 0\.9"),
        ({"stages": [{"share": 1, "weights": {"mdi": 1}}]}, r"data\.stages\[0\]\.weights names 'mdi'.*'mid'"),
        ({"stages": [{"share": 1, "weights": {"mid": -2}}]}, r"data\.stages\[0\]\.weights\.mid is -2"),
        ({"stages": [{"share": 1, "metadata": {"probabilty": 0}}]}, r"data\.stages\[0\]\.metadata\.probabilty"),
        ({"stages": [{"share": 1, "metadata": {"probability": 2}}]}, r"data\.stages\[0\]: metadata\.probability"),
        ({"stages": STAGES, "metadata": {"cooldown": 0.1}}, "cooldown is shorthand"),
    ],
)
def test_a_mistake_names_its_setting(settings, message):
    with pytest.raises(MetalmError, match=message):
        mixed(**settings).setup()


def test_a_text_that_two_sources_share_is_held_out_of_both():
    records = tiny.records(60, max_words=8)
    data = data_module(None, mixture={"a": {"source": records[:40]}, "b": {"source": records[20:]}})
    data.validation_fraction = 0.3
    trained, held = (set(data.pipeline.split(name).documents().hash) for name in ("train", "validation"))
    assert held and not trained & held
    assert list(data.val_dataloader()) == ["a", "b"]


def test_a_hold_out_far_from_its_share_is_reported(caplog):
    texts = (f"yes {number}" for number in itertools.count())
    held_out = next(text for text in texts if hashlib.sha256(text.encode()).digest()[0] < 0.04 * 256)
    records = [{"text": held_out}] * 117 + [{"text": f"letter {number}"} for number in range(83)]
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        data_module(records, validation_fraction=0.05).setup()
    assert re.search(r"1\d\d of 200 documents are held out, which is far from", caplog.text)


def test_inspect_shows_each_sources_share_and_repeats_before_training(gpt2, capsys):
    for name, records in SOURCES.items():
        tiny.write_jsonl(Path(f"{name}.jsonl"), records)
    sources = "{long: {source: long.jsonl, weight: 1}, short: {source: short.jsonl}}"
    options = [f"--data.tokenizer={gpt2}", "--data.seq_len=64", "--data.validation_fraction=0"]
    main(["inspect", f"--data.mixture={sources}", "--data.mixture.long.weight=3", "--trainer.max_tokens=4e4", *options])
    shown = capsys.readouterr().out
    tokens = sum(len(tiny.tokenizer()(record["text"])["input_ids"]) for record in SOURCES["short"])
    found = re.search(rf"source short.* {tokens} text tokens, share 25.0%, repeats ([\d.]+)", shown)
    assert float(found[1]) == pytest.approx(10_000 / tokens, rel=0.02)


@pytest.mark.parametrize(
    "settings",
    [{"metadata": {"cooldown": 0.1}}, {"stages": [{"share": 0.9}, {"share": 0.1, "metadata": {"probability": 0}}]}],
)
def test_a_stage_that_would_be_skipped_is_refused(gpt2, settings):
    data = data_module(tiny.records(), ["title"], **settings)
    with pytest.raises(MetalmError, match="the run, which has no length"):
        data.train_dataloader()
    with pytest.raises(MetalmError, match="Stage 2 of 2 gets none of the run's 3 steps"):
        data.train_dataloader(max_steps=3)
    with pytest.raises(MetalmError, match="Stage 2 of 2 gets none of the run's 3 steps"):
        trainer(max_steps=3).fit(CausalLM(gpt2), data)
    trainer(fast_dev_run=True).fit(CausalLM(gpt2), data)
