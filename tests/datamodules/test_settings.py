"""Assigning a setting takes effect or is refused, and a loop needs no Trainer."""

import copy
import dataclasses
import inspect
import pickle

import pytest

import metalm
from datamodules.batches import Kind
from metalm import MetadataConfig, MetalmError
from tests import tiny, tiny_tasks
from tests.batches import data_module, epoch_chunks

KINDS = [
    metalm.MetadataDataModule,
    metalm.MaskedLMDataModule,
    metalm.ClassificationDataModule,
    metalm.TextToTextDataModule,
]
PAIRS = [{"text": "the ferry", "other": "salt marsh", "label": label} for label in ("dawn", "gulls")]


def paired(task, **options):
    kind = metalm.ClassificationDataModule if task == "classification" else metalm.TextToTextDataModule
    return kind(
        PAIRS,
        tokenizer=tiny_tasks.tokenizer("bert" if task == "classification" else "t5"),
        validation_fraction=0,
        **options,
    )


def inputs(data):
    return [batch.input_ids.tolist() for batch in data.train_dataloader()]


@pytest.mark.parametrize("kind", KINDS)
def test_every_argument_is_spelt_out_documented_and_readable(kind):
    data = kind()
    defaults = {field.name: field.default for field in dataclasses.fields(data.spec)}
    for name, parameter in inspect.signature(kind).parameters.items():
        assert parameter.kind != parameter.VAR_KEYWORD
        assert f" {name}: " in kind.__doc__
        assert name in dir(data) and name in data.hparams
        assert parameter.default in (defaults[name], None)


@pytest.mark.parametrize(
    ("task", "name", "value"),
    [
        ("text_to_text", "input_template", "{other}"),
        ("classification", "text_field", "other"),
        ("classification", "pair_field", "other"),
        ("classification", "seq_len", 16),
    ],
)
def test_an_assignment_gives_what_the_argument_gives(task, name, value):
    data = paired(task)
    before = inputs(data)
    setattr(data, name, value)
    assert inputs(data) == inputs(paired(task, **{name: value})) != before
    assert getattr(data, name) == data.hparams[name] == value


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("rows", "packed", r"data\.rows is 'packed'"),
        ("target_len", 1, r"data\.target_len is 1"),
        ("seq_length", 32, "Did you mean 'seq_len'"),
        ("whole_words", True, "another task"),
        ("metadata", {"keyz": []}, r"data\.metadata\.keyz"),
    ],
)
def test_a_wrong_assignment_is_refused_and_changes_nothing(name, value, message):
    data = paired("text_to_text")
    spec = data.spec
    with pytest.raises(MetalmError, match=message):
        setattr(data, name, value)
    assert data.spec is spec


def test_settings_cannot_be_changed_behind_the_modules_back():
    data = data_module(tiny.records(), where={"source": ["log"]})
    with pytest.raises(dataclasses.FrozenInstanceError):
        data.spec.seq_len = 32
    with pytest.raises(TypeError):
        data.where["source"] = "letter"
    with pytest.raises(AttributeError):
        data.where["source"].append("letter")
    data.where = data.where | {"title": "x"}
    copy.copy(data).seq_len = 16
    assert (data.hparams.where, data.hparams.seq_len) == ({"source": ["log"], "title": "x"}, 64)
    with pytest.raises(MetalmError, match=r"assign data\.seq_len"):
        data.hparams.seq_len = 32


@pytest.mark.parametrize("task", ["classification", "text_to_text"])
def test_read_options_may_be_a_dict(task):
    assert paired(task, read={"encoding": "cp1252"}).read == metalm.ReadOptions(encoding="cp1252", documents="line")


def test_a_module_that_has_been_used_can_be_copied_and_pickled():
    data = data_module(tiny.records())
    data.setup()
    copies = [copy.deepcopy(data), pickle.loads(pickle.dumps(data)), data.replace()]
    first = inputs(data)
    assert all(inputs(other) == first for other in copies)


def test_each_pass_without_a_trainer_is_the_next_epoch():
    data, other = data_module(tiny.records()), data_module(tiny.records())
    loader = other.train_dataloader()
    epochs = [inputs(data) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    assert [[batch.input_ids.tolist() for batch in loader] for _ in range(2)] == epochs[:2]
    loader.set_epoch(1)
    assert next(iter(loader)).input_ids.tolist() == epochs[1][0]
    assert inputs(other) == epochs[2]


def test_a_plain_loop_ends_with_the_step_that_reaches_its_tokens():
    loader = data_module(tiny.records()).train_dataloader(max_tokens=2500)
    tokens = [batch.info.text_tokens for _ in range(9) for batch in loader]
    assert sum(tokens[:-1]) < 2500 <= sum(tokens)


def test_a_prefix_start_needs_no_key():
    metadata = {"prefix_start": "<soft>", "prefix_end": "\n", "special_tokens": ["<soft>"]}
    data = data_module(tiny.records(4), metadata=metadata)
    assert {data.vocabulary.decode(chunk.of(Kind.PREFIX)) for chunk in epoch_chunks(data)} == {"<soft>\n"}
    data.metadata = metadata | {"condition": "absent"}
    assert not any(chunk.of(Kind.PREFIX) for chunk in epoch_chunks(data))


def test_a_list_of_transforms_is_refused():
    with pytest.raises(MetalmError, match=r"transforms\.url.*Give one transform"):
        MetadataConfig(keys=["url"], transforms={"url": ["domain", "hash"]})
