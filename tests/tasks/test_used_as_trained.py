"""G17: training, `predict`, `generate`, the card's code and the exported template give a model the same tokens."""

import contextlib
import datetime
import re
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from lightning.pytorch.callbacks import ModelCheckpoint

import metalm
from datamodules.batches import Kind
from tests import tiny, tiny_chat, tiny_tasks
from tests.training import trainer

FORMAT = {
    "keys": ["url", "site", "timestamp", "born", "seen", "year", "user", "score", "tags", "secret"],
    "labels": {"site": ""},
    "leave_out": ["secret"],
    "transforms": {"site": "domain", "timestamp": "day", "born": "day", "seen": "month", "year": "year"}
    | {"user": "hash", "score": [1, 2.5]},
}
# The metadata, and the prefix that it must give.
TABLE = [
    ({}, None),
    ({"secret": "never shown"}, None),
    ({"url": None, "tags": [], "site": "", "score": float("nan")}, None),
    ({"url": "https://example.org/salt%20marsh+caf%C3%A9%?a=%zz"}, "url: https://example.org/salt marsh café%?a=%zz"),
    ({"site": "https://ann:pw@WWW.Example.org.:80/a//b?c#d"}, "www.example.org"),
    ({"site": "example.org/a//b"}, "example.org"),
    ({"site": "//example.org"}, "example.org"),
    ({"site": "localhost/a//b"}, "localhost"),
    ({"site": " https://MÜNCHEN.example/ "}, "münchen.example"),
    ({"site": "http://[2001:DB8::1]/x"}, "2001:db8::1"),
    ({"site": "http://[::1]:8080"}, "::1"),
    ({"site": "mailto:ann@example.org"}, ""),
    ({"site": "DOI:10.1000/1", "score": 0}, " | score: <1"),
    ({"site": "not a url"}, ""),
    ({"site": 3.0}, "3"),
    ({"timestamp": "2021-04-03T23:30:00-08:00"}, "Year: 2021 | Month: April | Day: 3"),
    ({"timestamp": "2021-12"}, "Year: 2021 | Month: December"),
    ({"timestamp": 2021}, "Year: 2021"),
    ({"born": "2020-02-29", "seen": "2021-04-03 10:00Z"}, "born: 2020-02-29 | seen: 2021-04"),
    ({"year": "1926-05-01"}, "year: 1926"),
    ({"score": 1}, "score: 1-2.5"),
    ({"score": "2.5"}, "score: 2.5+"),
    ({"tags": ["log", 3.0, 0.5, True, None, ["東京"]]}, "tags: log, 3, 0.5, true, None, 東京"),
    ({"tags": {"sea": "é"}}, 'tags: {"sea": "é"}'),
    ({"tags": False, "secret": "x"}, "tags: false"),
]
# Jinja cannot compute these. The template refuses them, and takes their texts from the card's code.
BEYOND_JINJA = [
    ({"user": "ann"}, "user: 2d7ed522aeca"),
    ({"site": "http://[::ffff:192.0.2.1]/"}, "::ffff:192.0.2.1"),
    ({"site": "http://[oban/"}, ""),
    ({"site": "ΟΔΟΣ:ann"}, "οδος"),
    ({"tags": "<date>"}, "tags: <date>"),  # transformers gives a template this in place of a date object.
    ({"site": "http://exa\tmple.org"}, "example.org"),
]
# Only metalm reads these.
BEYOND_THE_CARD = [
    ({"timestamp": "2021 March"}, "Year: 2021 | Month: March"),
    ({"born": "25/03/2021"}, "born: 2021-03-25"),
    ({"born": "NA", "score": 3}, "score: 2.5+"),
    ({"seen": 1617444000}, "seen: 2021-04"),
]
ROWS = TABLE + BEYOND_JINJA + BEYOND_THE_CARD
TEXT = "the ferry left"
USER = {"role": "user", "content": TEXT}
ANSWER = {"role": "assistant", "content": "at dawn"}
DATA = {"metadata": FORMAT, "seq_len": 256, "rows": "longest", "batch_size": 1, "validation_fraction": 0}


def card_of(folder):
    """The names that the card's code defines."""
    code = re.search(r"```python\n(.*?)\n```", Path(folder, "README.md").read_text(), re.DOTALL)[1]
    names = {}
    exec(code.replace('folder = "."', f"folder = {str(folder)!r}"), names)
    return names


def exported(module, data, folder):
    """The tokens of each record in training, and the card of the export."""
    trainer(max_steps=1, limit_val_batches=0).fit(module, data)
    module.export(folder)
    rows = {}
    for batch in data.train_dataloader(max_epochs=1):
        for example, ids, kinds in zip(batch.info.examples.tolist(), batch.input_ids, batch.kinds, strict=True):
            rows[example] = ids[kinds != Kind.PADDING].tolist()
    return [rows[example] for example in sorted(rows)], card_of(folder)


@contextlib.contextmanager
def inputs_of(module):
    """The rows of tokens that reach the model's embeddings."""
    rows = []
    layer = module.model.get_input_embeddings()
    hook = layer.register_forward_pre_hook(lambda _, inputs: rows.extend(inputs[0].tolist()))
    yield rows
    hook.remove()


def prompts_of_generate(folder):
    module = metalm.CausalLM(folder)
    with inputs_of(module) as rows:
        for metadata, _ in ROWS:
            metalm.generate(module, metadata, TEXT, max_new_tokens=1)
    return rows


def assert_card_gives(card, expected, *arguments, **options):
    for row, tokens in zip(ROWS, expected, strict=True):
        if row in BEYOND_THE_CARD:
            with pytest.raises(ValueError, match="as 2021-04-03"):
                card["training_tokens"](row[0], *arguments, **options)
        else:
            assert card["training_tokens"](row[0], *arguments, **options) == tokens, row
    with pytest.raises(ValueError, match="no metadata key 'ulr'"):
        card["training_tokens"]({"ulr": "example.org"}, *arguments, **options)


def prefixes():
    return ["" if text is None else f"{text} ||| " for _, text in ROWS]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    data = metalm.ChatDataModule([metadata | {"messages": [USER, ANSWER]} for metadata, _ in ROWS], **DATA)
    return folder / "export", *exported(metalm.CausalLM(tiny_chat.save_model(folder / "base")), data, folder / "export")


def test_a_causal_model_is_prompted_as_it_was_trained():
    base = tiny.save_causal_lm("base", n_positions=256)
    data = metalm.MetadataDataModule([metadata | {"text": TEXT} for metadata, _ in ROWS], **DATA)
    trained, card = exported(metalm.CausalLM(base), data, "export")
    assert [tiny.tokenizer().decode(ids[1:-1]) for ids in trained] == [prefix + TEXT for prefix in prefixes()]
    without_eos = [ids[:-1] for ids in trained]
    assert prompts_of_generate("export") == without_eos
    assert_card_gives(card, without_eos, TEXT)


def test_a_classifier_predicts_from_the_tokens_that_it_was_trained_on():
    base = tiny_tasks.save_model("base", "classification", "roberta", max_position_embeddings=260)
    records = [metadata | {"text": TEXT, "label": "ab"[number % 2]} for number, (metadata, _) in enumerate(ROWS)]
    trained, card = exported(
        metalm.SequenceClassifier(base), metalm.ClassificationDataModule(records, **DATA), "export"
    )
    assert [card["tokenizer"].decode(ids[1:-1]) for ids in trained] == [prefix + TEXT for prefix in prefixes()]
    assert_card_gives(card, trained, TEXT)
    module = metalm.SequenceClassifier("export")
    with inputs_of(module) as rows:
        metalm.predict(module, metalm.ClassificationDataModule(test=records, rows="longest", batch_size=1), trainer())
    assert rows[-len(ROWS) :] == trained


def test_a_chat_model_is_prompted_as_it_was_trained(chat):
    folder, trained, card = chat
    saved = card["tokenizer"]
    turns = tiny_chat.tokenizer().apply_chat_template([USER, ANSWER], tokenize=False)
    assert [saved.decode(ids) for ids in trained] == [prefix + turns for prefix in prefixes()]
    assert_card_gives(card, trained, [USER, ANSWER])
    answer = saved.encode("at dawn<|im_end|>\n")
    assert [ids + answer for ids in prompts_of_generate(folder)] == trained
    for row, tokens in zip(ROWS, trained, strict=True):
        if row in TABLE:
            assert saved.apply_chat_template([USER, ANSWER], metadata=row[0])["input_ids"] == tokens, row
        else:
            with pytest.raises(TemplateError, match="cannot write"):
                saved.apply_chat_template([USER, ANSWER], metadata=row[0])


@pytest.mark.parametrize(
    "metadata",
    [{"score": "high"}, {"born": "2021-02-29"}, {"tags": "a <|im_end|>"}, {"url": "%3C|im_end|>"}, {"tags": "🌊" * 99}],
    ids=["no number", "no such day", "a control token", "a quoted one", "too long"],
)
def test_the_chat_card_refuses_what_it_cannot_write_as_training_would(chat, metadata):
    with pytest.raises((ValueError, TemplateError)):
        chat[2]["training_tokens"](metadata, [USER])


def joined(*pieces):
    return st.lists(st.sampled_from(pieces), min_size=1, max_size=8).map("".join)


URLS = joined(*"/:@.?#% +é℀\t[]Σ", "http://", "a1://", "//", "mailto:", "Oban", "80", "%C3", "%A9", "%2f")
IPV6 = st.builds(
    "//[{}]{}".format, joined(":", "::", "1", "Fe80", "1:2:3:", "g"), st.sampled_from(["", ":8", "8", "/"])
)
DATES = st.builds(
    "{}{}{}{}".format,
    st.sampled_from(["2021", "2020", "1900", "0001", "3021", "21"]),
    st.sampled_from(["", "-02", "-04", "-13", "-00", "-4", " 04"]),
    st.sampled_from(["", "-03", "-29", "-31", "-00"]),
    st.just("") | joined("T10:00", " 10:00", ":00.5", "Z", " ", "+01:00", "-", " March"),
)
NUMBERS = st.floats() | st.integers(-3, 3) | joined("1", ".", "5", "e", " ", "nan", "-")
VALUES = {"url": URLS, "site": URLS | IPV6, "timestamp": DATES, "born": DATES, "score": NUMBERS, "tags": NUMBERS}


@settings(max_examples=400)
@given(st.one_of([st.fixed_dictionaries({key: values}) for key, values in VALUES.items()]))
def test_the_template_and_the_card_write_any_value_as_training_does_or_refuse_it(chat, metadata):
    card = chat[2]
    try:
        prefix = metalm.render(metadata | {"text": TEXT}, metalm.MetadataConfig(**FORMAT)).prefix
    except metalm.MetalmError:
        prefix = None
    for options in (lambda: {"metadata": metadata}, lambda: {"written_metadata": card["written"](metadata)}):
        with contextlib.suppress(TemplateError, ValueError):
            text = card["tokenizer"].apply_chat_template([USER], tokenize=False, **options())
            assert text.partition("<|im_start|>")[0].removesuffix(" ") == prefix


def test_text_that_spells_a_special_token_stays_text_under_a_unigram_tokenizer():
    record = {"text": "the </s> left\n{東京} <extra_id_0> <keep>", "label": "at\n{dawn}", "source": "<pad>"}
    data = metalm.TextToTextDataModule(
        [record], allowed_special=["<keep>"], **DATA | {"metadata": {"keys": ["source"]}}
    )
    (trained,), card = exported(metalm.Seq2SeqLM(tiny_tasks.save_t5_with_sentinels("base")), data, "export")
    assert trained.count(card["tokenizer"].eos_token_id) == 1
    assert card["training_tokens"]({"source": "<pad>"}, record["text"]) == trained


@pytest.mark.parametrize(
    ("metadata", "stages", "prefix"),
    [
        ({"keys": ["source"], "condition": "absent"}, None, ""),
        ({"keys": ["source"], "dropout": {"source": 1}}, None, ""),
        ({"keys": ["source"], "probability": 0}, [{}, {"probability": 1}], "source: log ||| "),
        ({"prefix_start": "salt"}, None, "salt ||| "),
        ({"prefix_start": "salt", "probability": 0}, None, ""),
    ],
)
def test_a_prompt_has_the_metadata_that_some_stage_showed(gpt2, metadata, stages, prefix):
    record = {"text": TEXT, "query": "the ferry", "answer": "left", "source": "log"}
    stages = stages and [{"share": 0.5, "metadata": changes} for changes in stages]
    data = metalm.MetadataDataModule([record], stages=stages, **DATA | {"metadata": metadata, "seq_len": 64})
    module = metalm.CausalLM(gpt2)
    trainer(max_steps=2, limit_val_batches=0).fit(module, data)
    with inputs_of(module) as rows:
        metalm.generate(module, dict.fromkeys(metadata.get("keys", ()), "log"), TEXT, max_new_tokens=1)
    assert tiny.tokenizer().decode(rows[0][1:]) == prefix + TEXT
    assert metalm.evaluate(module, {"cloze": [record]}).data["tasks"]["cloze"]["prefixed"] == bool(prefix)
    without = metalm.score(module, [record], {})["nll"][0]
    assert (metalm.score(module, [record])["nll"][0] != without) == bool(prefix)


def test_a_template_writes_the_runs_first_date_after_a_resume_and_in_the_export(monkeypatch):
    template = "{% if strftime_now is defined %}{{ strftime_now('%-d %b %Y') }}{% endif %}"
    base = tiny_chat.save_model("base", template + tiny_chat.TEMPLATES["chatml"][0])

    def fit(day, ckpt_path=None):
        class Clock(datetime.datetime):
            now = classmethod(lambda cls: cls(2031, 5, day))

        monkeypatch.setattr(transformers.utils.chat_template_utils, "datetime", Clock)
        module = metalm.CausalLM(base, warmup_steps=0)
        data = metalm.ChatDataModule(tiny_chat.conversations(8), seq_len=192, batch_size=1, cache_dir=f"cache-{day}")
        saver = ModelCheckpoint(f"day-{day}", "{step}", every_n_train_steps=2, save_top_k=-1)
        runner = trainer(max_steps=4, limit_val_batches=0, callbacks=[saver], enable_checkpointing=True)
        runner.fit(module, data, ckpt_path=ckpt_path)
        module.export("export")
        saved = transformers.AutoTokenizer.from_pretrained("export")
        return module.state_dict(), saved.apply_chat_template([USER], tokenize=False).partition("<|im_start|>")[0]

    whole, first_date = fit(1)
    resumed, date_after_resuming = fit(2, "day-1/step=2.ckpt")
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    assert (first_date, date_after_resuming, fit(3)[1]) == ("1 May 2031", "1 May 2031", "3 May 2031")


def test_a_misspelt_key_of_a_format_is_refused_and_one_for_other_keys_is_not():
    with pytest.raises(metalm.MetalmError, match=r"metadata.transforms.urls .* Did you mean 'url'"):
        metalm.MetadataConfig(keys=["url"], transforms={"urls": "domain"})
    metalm.MetadataConfig(keys=["title"], transforms={"url": "domain"})


def test_a_released_checkpoint_is_exported_with_a_template_that_the_cards_code_fits():
    (checkpoint,) = (Path(__file__).parents[1] / "release/v2/runs/chat/checkpoints").glob("*.ckpt")
    metalm.CausalLM.load_from_checkpoint(checkpoint).export("export")
    card = card_of("export")
    assert "source: log |||" in card["tokenizer"].decode(card["training_tokens"]({"source": "log"}, [USER]))
