"""The quick ways to read spans and to find tokens' offsets, against the plain ones."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers

from datamodules.errors import RecordError
from datamodules.metadata import document, formats
from datamodules.store.tokenising import TextTokenizer
from datamodules.store.vocabulary import Vocabulary
from metalm import MetadataConfig, render
from tests import tiny, tiny_tasks
from tests.batches import span

ODD = st.sampled_from(
    [None, -1, 0, 3, 99, 2.0, 10**30, True, "4", "global", "", [], {}, {"attrs": ["a"], "values": []}]
)


def rendered(entries):
    try:
        return render({"text": "The ferry left.", "metadata": entries}, MetadataConfig(keys=["html"]))
    except RecordError as error:
        return str(error)


def sound_entries():
    attributes = {"attrs": ["id"], "values": ["x"]}
    return [
        span("html", 4, end, "b", html_attrs=attributes, relative_start_pos=rank, relative_end_pos=0)
        for rank, end in enumerate([14, 9])
    ]


def test_sound_html_entries_are_read_by_column():
    assert list(document._regular_spans(sound_entries(), 15))[1] == (4, 9, "b", (("id", "x"),), 1, 0)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(sorted(sound_entries()[0])), ODD, max_size=2))
def test_spans_read_by_column_equal_those_read_one_by_one(damage):
    first, second = sound_entries()
    quick = rendered([first, second | damage])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(document, "_regular_spans", lambda *_: None)
        patch.setattr(formats, "_Html", type("Other", (), {}))  # So that each span's tags are written by `tags`.
        assert quick == rendered([first, second | damage])


@pytest.fixture(scope="module", params=["gpt2", "roberta", "bert", "t5"])
def vocabulary(request):
    return Vocabulary(tiny_tasks.tokenizer(request.param))


@given(st.lists(st.sampled_from([*tiny.WORDS, " ", "  ", "\n", "e\u0301", "<|endoftext|>"]) | st.text(), max_size=12))
def test_the_ranges_of_tokens_are_the_tokenizers_offsets(vocabulary, words):
    encoding = vocabulary.plain.encode(text := "".join(words), add_special_tokens=False)
    ranges = TextTokenizer(vocabulary, allow_fast=False).with_ranges(text).ranges
    assert list(map(tuple, ranges.tolist())) == encoding.offsets


def test_lengths_stand_for_offsets_only_where_nothing_is_trimmed_or_normalised():
    normalising = Vocabulary(tiny.tokenizer()).tokenizer
    normalising.backend_tokenizer.normalizer = normalizers.NFC()
    tokenizers = [tiny.tokenizer(), normalising, tiny_tasks.tokenizer("roberta")]
    assert [Vocabulary(tokenizer).spells_bytes for tokenizer in tokenizers] == [True, False, False]
