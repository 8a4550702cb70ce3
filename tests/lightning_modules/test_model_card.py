"""An export's README, and its code, which must give the tokens of training without metalm."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import metalm
from datamodules.batches import Kind
from metalm import CausalLM, MetadataDataModule
from tests import tiny, tiny_tasks
from tests.training import trainer

RECORD = {
    "text": "the ferry left <|endoftext|> café",
    "other": "at dawn",
    "label": "yes",
    "url": "https://www.example.org/salt%20marsh?a=1",
    "timestamp": "2021-04-03T10:00:00",
    "title": "gulls <go> circled",
    "tags": ["log", 3.0],
    "score": 2.5,
}
KEYS = ["url", "timestamp", "title", "tags", "score"]
FORMATS = {
    "none": {},
    "plain": {"keys": KEYS},
    "markers": {"keys": KEYS, "prefix_start": "<meta>", "prefix_end": "<go>", "special_tokens": ["<meta>", "<go>"]},
    "transforms": {"keys": KEYS, "transforms": {"url": "domain", "timestamp": "day", "title": "hash", "score": [1, 3]}},
    "labels": {"keys": KEYS, "labels": {"url": "", "timestamp": "`''' {x}"}, "separator": "\n", "prefix_end": "\n\n"},
    "learnable tokens": {"prefix_start": "<a><b>", "prefix_end": "<go>", "special_tokens": ["<a>", "<b>", "<go>"]},
    "suffix": {"keys": KEYS, "suffix_keys": ["url", "score"], "transforms": {"url": "hash", "timestamp": "year"}},
    "left out": {"keys": KEYS, "leave_out": ["url"], "dropout": {"score": 1}, "suffix_keys": ["score"]},
    "absent": {"keys": KEYS, "condition": "absent"},
    "never drawn": {"prefix_start": "<a>", "special_tokens": ["<a>"], "probability": 0},
}


def code_of(folder):
    blocks = re.findall(r"^(`{3,})python\n(.*?)\n\1$", Path(folder, "README.md").read_text(), re.DOTALL | re.MULTILINE)
    return [code.replace('folder = "."', f"folder = {str(folder)!r}") for _, code in blocks]


def exported(module, data, folder="export"):
    """The tokens of the first record in a training batch, without a causal model's final EOS."""
    module.prepare(data.describe())
    module.export(folder)
    for batch in data.train_dataloader():
        ids, kinds = batch.input_ids[0], batch.kinds[0]
        tokens = ids[kinds != Kind.PADDING].tolist()
        return tokens[:-1] if module.task == "causal_lm" else tokens


def causal_data(gpt2, metadata, **settings):
    usual = {"tokenizer": gpt2, "rows": "longest", "batch_size": 1, "validation_fraction": 0, "seq_len": 512}
    return MetadataDataModule([RECORD], metadata=metadata, **usual | settings)


def tokens_by_the_card(record, *arguments, **options):
    names = {}
    exec(code_of("export")[0], names)
    metadata = {key: value for key, value in record.items() if key in names["KEYS"]}
    return names["training_tokens"](metadata, *arguments, **options)


@pytest.fixture(scope="module")
def long_gpt2(tmp_path_factory):
    return tiny.save_causal_lm(tmp_path_factory.mktemp("long"), n_positions=512)


@pytest.mark.parametrize("name", FORMATS)
def test_the_code_gives_a_causal_models_tokens(long_gpt2, name):
    expected = exported(CausalLM(long_gpt2), causal_data(long_gpt2, FORMATS[name]))
    assert tokens_by_the_card(RECORD, RECORD["text"]) == expected


def test_the_code_leaves_out_a_key_without_a_value(gpt2):
    expected = exported(CausalLM(gpt2), causal_data(gpt2, {"keys": ["title"]}, seq_len=128))
    exported(CausalLM(gpt2), causal_data(gpt2, {"keys": ["url", "title"]}, seq_len=128))
    assert tokens_by_the_card({"title": RECORD["title"]}, RECORD["text"]) == expected


def test_the_code_announces_local_keys(gpt2):
    # A rule drops the tags themselves.
    metadata = {"keys": ["html", "title"], "announce": True, "html_drop": [{}]}
    tag = {"key": "html", "type": "local", "value": "b", "char_start_idx": 0, "char_end_idx": 3}
    data = causal_data(gpt2, metadata, seq_len=128).replace(train=[RECORD | {"metadata": [tag]}])
    expected = exported(CausalLM(gpt2), data)
    assert tokens_by_the_card(RECORD, RECORD["text"], announce=["html"]) == expected


@pytest.mark.parametrize("task", ["causal_lm", "masked_lm"])
def test_the_card_says_that_tags_are_not_rebuilt(gpt2, task, tmp_path):
    tag = {"key": "entity", "type": "local", "value": "boat", "char_start_idx": 4, "char_end_idx": 9}
    records = [{"text": "the ferry left", "metadata": [tag]}]
    base = gpt2 if task == "causal_lm" else tiny_tasks.save_model(tmp_path / "base", task)
    module, data = (CausalLM, MetadataDataModule) if base is gpt2 else (metalm.MaskedLM, metalm.MaskedLMDataModule)
    for keys in (["entity"], []):
        exported(
            module(base), data(records, tokenizer=base, metadata={"keys": keys}, seq_len=64, validation_fraction=0)
        )
        assert ("Tags inside the text are not rebuilt" in Path("export/README.md").read_text()) == bool(keys)


def test_the_code_cuts_a_long_prefix_as_training_does(gpt2):
    expected = exported(CausalLM(gpt2), causal_data(gpt2, FORMATS["plain"], seq_len=64))
    assert tokens_by_the_card(RECORD, RECORD["text"]) == expected


@pytest.mark.parametrize("seq_len", [64, 128], ids=["cut", "whole"])
@pytest.mark.parametrize("task", tiny_tasks.TASKS)
def test_the_code_gives_the_other_tasks_tokens(task, seq_len, tmp_path):
    module, data, *_ = tiny_tasks.TASKS[task]
    base = tiny_tasks.save_model(tmp_path / "base", task)
    own = {"classification": {"pair_field": "other", "labels": ["no", "yes"]}, "masked_lm": {"mask_probability": 1e-9}}
    settings = {"tokenizer": base, "rows": "longest", "validation_fraction": 0, "seq_len": seq_len} | own.get(task, {})
    record = RECORD | {"text": "the ferry left"}
    data = getattr(metalm, data)([record], metadata={"keys": ["url", "timestamp"]}, **settings)
    expected = exported(getattr(metalm, module)(base), data)
    if task == "masked_lm":
        batch = next(iter(data.train_dataloader()))
        for column, label in zip(batch.columns[batch.scored], batch.labels[batch.scored], strict=True):
            expected[column] = int(label)
    second = [record["other"]] if task == "classification" else []
    assert tokens_by_the_card(record, record["text"], *second) == expected


@pytest.mark.slow
def test_all_the_code_runs_in_a_process_that_cannot_import_metalm(long_gpt2):
    expected = exported(CausalLM(long_gpt2), causal_data(long_gpt2, FORMATS["markers"]))
    forbidding = (
        "import sys; sys.modules.update(dict.fromkeys(['metalm', 'datamodules', 'lightning_modules', 'lightning']))"
    )
    metadata = {key: RECORD[key] for key in KEYS}
    asking = f"print(training_tokens({metadata!r}, {RECORD['text']!r}))"
    Path("use.py").write_text("\n".join([forbidding, *code_of("export"), asking]))
    done = subprocess.run([sys.executable, "use.py"], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout.splitlines()[-1]) == expected


def test_the_card_has_the_settings_and_an_edited_one_is_kept(gpt2):
    module = CausalLM(gpt2, learning_rate=0.25)
    exported(module, causal_data(gpt2, {"keys": ["title"]}, seq_len=64))
    card = Path("export/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["pipeline_tag"] == "text-generation"
    settings = yaml.safe_load(re.search(r"```yaml\n(.*?)```", card, re.DOTALL)[1])
    assert (settings["model"]["learning_rate"], settings["data"]["metadata"]["keys"]) == (0.25, ["title"])
    Path("export/README.md").write_text("My own words.")
    module.export("export")
    assert Path("export/README.md").read_text() == "My own words."
    assert Path("export/USAGE.md").read_text() == card


def outside_fences(card):
    return re.sub(r"^(`{3,}).*?^\1$", "", card, flags=re.DOTALL | re.MULTILINE)


def test_the_card_shows_common_values_and_steers_with_them_but_no_rare_or_private_one(long_gpt2, capsys):
    hostile = "```\n# <b>"
    sources = ["log"] * 30 + [hostile] * 15 + ["ann"] * 5
    records = [
        {"text": f"the ferry {number}", "source": source, "title": f"gulls {number}", "file": "/home/ann/a.txt"}
        | {"secret": "salt", "score": 2}
        for number, source in enumerate(sources)
    ]
    metadata = {"keys": ["source", "title", "file", "secret", "score"], "leave_out": ["secret"]}
    data = causal_data(long_gpt2, metadata | {"transforms": {"score": [1, 3]}}).replace(train=records)
    exported(CausalLM(long_gpt2), data)
    card = Path("export/README.md").read_text()
    assert "source: log | Title: … | file: … | score: 1-3 |||\n" in card
    assert f'"source"\n   60%  "log"\n   30%  {json.dumps(hostile)}\n"score"\n  100%  "1-3"\n' in card
    assert not re.search(r"\bann\b|gulls|salt", card + Path("export/metalm.json").read_text())
    assert "<b>" not in outside_fences(card) and "Tags inside" not in card

    capsys.readouterr()
    exec("\n".join(code_of("export")), {})
    samples = re.findall(r'^(\{"source".*)\n    (".*")$', card, re.MULTILINE)
    assert [json.loads(values) for values, _ in samples] == [{"source": "log"}, {"source": hostile}]
    assert capsys.readouterr().out == "".join(json.loads(text) + "\n" for _, text in samples)


def test_a_card_steers_with_made_up_values_where_none_is_common(long_gpt2):
    exported(CausalLM(long_gpt2), causal_data(long_gpt2, FORMATS["transforms"]))
    card = Path("export/README.md").read_text()
    assert '{"url": "https://example.org/", "timestamp": "2021-04-03", ' in card and "marsh" not in card


def test_a_card_without_metadata_is_short_and_has_the_runs_length_and_scores_from_a_checkpoint_too(gpt2):
    module, runner = CausalLM(gpt2), trainer(max_steps=2)
    runner.fit(module, MetadataDataModule(tiny.records(12), tiny.records(4, seed=1), seq_len=32, batch_size=2))
    (scores,) = runner.validate(module, runner.datamodule, verbose=False)
    runner.save_checkpoint("last.ckpt")
    module.export("export")
    card = Path("export/README.md").read_text()
    assert "It took 2 steps, on " in card and f"| `val/loss` | {scores['val/loss']:.4g} |" in card
    assert "prefix" not in card.lower() and len(card.splitlines()) < 80
    CausalLM.load_from_checkpoint("last.ckpt").export("again")
    assert Path("again/README.md").read_text() == card
