"""No score counts a document that is trained on, and every document is trained on or scored."""

import logging
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import metalm
from datamodules.batches import Kind
from tests import tiny, tiny_tasks
from tests.batches import chunks_of, data_module
from tests.training import trainer


def letters(numbers):
    return [{"text": f"letter {number}", "source": ["log", "salt"][number % 2]} for number in numbers]


def numbers_in(loaders):
    loaders = loaders.values() if isinstance(loaders, dict) else [loaders]
    chunks = (chunk for loader in loaders for batch in loader for chunk in chunks_of(batch))
    return sorted(int(chunk.text(Kind.TEXT).split()[1]) for chunk in chunks)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=20), st.lists(st.integers(0, 30), max_size=20))
def test_validation_and_test_leave_out_exactly_the_training_texts(trained, others):
    scored = letters([*others, 99])
    data = data_module(letters(trained), validation=scored, test=scored)
    expected = sorted(number for number in [*others, 99] if number not in trained)
    assert numbers_in(data.val_dataloader()) == numbers_in(data.test_dataloader()) == expected
    assert numbers_in(data.train_dataloader()) == sorted(trained)


def test_fit_and_compare_give_the_loss_of_the_other_documents_and_count_the_copies(gpt2, caplog):
    module = metalm.CausalLM(gpt2, learning_rate=0.01)
    mixed = data_module(letters(range(30)), ["source"], validation=letters(range(20, 50)))
    clean = data_module(None, ["source"], validation=letters(range(30, 50)))
    fitted = trainer(max_steps=4)
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        fitted.fit(module, mixed)
    note = "10 of the 30 documents of data.validation are trained on too"
    assert caplog.text.count(note) == 1
    (expected,) = trainer().validate(module, clean, verbose=False)
    assert fitted.callback_metrics["val/loss"].item() == pytest.approx(expected["val/loss"], rel=1e-5)
    report = metalm.compare(module, mixed).data
    assert report["documents"] == 20
    assert note in report["notes"][0]


@pytest.mark.parametrize("train", ["corpus", "corpus/*.jsonl", [f"corpus/part-{part}.jsonl" for part in range(3)]])
def test_a_file_that_is_named_for_scoring_is_not_trained_on(train):
    Path("corpus").mkdir()
    for part in range(3):
        tiny.write_jsonl(Path(f"corpus/part-{part}.jsonl"), letters(range(5 * part, 5 * part + 5)))
    data = data_module(train, validation={"last": "corpus/part-2.jsonl"}, test="./corpus/part-0.jsonl")
    assert numbers_in(data.train_dataloader()) == [5, 6, 7, 8, 9]
    assert numbers_in(data.val_dataloader()) == [10, 11, 12, 13, 14]
    assert numbers_in(data.test_dataloader()) == [0, 1, 2, 3, 4]


def test_training_needs_no_test_file():
    path = tiny.write_jsonl(Path("train.jsonl"), letters(range(3)))
    assert numbers_in(data_module(path, test="later.jsonl").train_dataloader()) == [0, 1, 2]


def test_the_same_source_for_both_is_scored_and_said_to_be(caplog):
    path = tiny.write_jsonl(Path("all.jsonl"), letters(range(6)))
    data = data_module(path, validation=path)
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        assert numbers_in(data.val_dataloader()) == numbers_in(data.train_dataloader()) == list(range(6))
    assert "data.validation is the training data itself" in caplog.text


def test_a_validation_set_of_nothing_but_training_texts_is_refused():
    data = data_module(letters(range(9)), validation={"new": letters([20]), "old": letters(range(3))})
    with pytest.raises(metalm.MetalmError, match=r"Every document of data\.validation\.old is in the training data"):
        data.setup()


def test_a_pair_is_a_copy_only_if_both_texts_are_and_prediction_leaves_none_out():
    def pairs(*texts):
        return [{"text": a, "other": b, "label": ["no", "yes"][index % 2]} for index, (a, b) in enumerate(texts)]

    scored = pairs(("salt", "gulls"), ("salt", "ferry"), ("dawn", "ferry"))
    data = metalm.ClassificationDataModule(
        pairs(("salt", "ferry"), ("dawn", "marsh")),
        validation=scored,
        test=scored,
        pair_field="other",
        tokenizer=tiny_tasks.tokenizer("bert"),
    )

    def examples(loader):
        return sorted(index for batch in loader for index in batch.info.examples.tolist())

    assert examples(data.val_dataloader()) == examples(data.test_dataloader()) == [0, 2]
    assert examples(data.predict_dataloader()) == [0, 1, 2]


@pytest.mark.parametrize("cap", [None, 20])
def test_every_document_is_either_trained_on_or_scored(cap):
    data = data_module(letters(range(400)), validation_fraction=0.5, max_held_out=cap)
    scored = numbers_in(data.val_dataloader())
    assert sorted(scored + numbers_in(data.train_dataloader())) == list(range(400))
    assert len(scored) == 20 if cap else 150 < len(scored) < 250


def test_what_a_capped_source_trains_on_is_not_scored_for_another_source():
    mixture = {"all": {"source": letters(range(400))}, "few": {"source": letters(range(0, 400, 7))}}
    data = data_module(None, mixture=mixture, validation_fraction=0.5, max_held_out=30)
    held_out_of_all = numbers_in(data.val_dataloader()["all"])
    assert len(held_out_of_all) == 30
    assert numbers_in(data.val_dataloader()["few"]) == [number for number in held_out_of_all if number % 7 == 0]


def documents_scored(module, data):
    trainer(limit_val_batches=1).validate(module, data, verbose=False)
    return numbers_in(data.val_dataloader())


def test_a_stored_model_is_scored_only_on_what_it_held_out_of_each_source(gpt2):
    module = metalm.CausalLM(gpt2)
    mixture = {"many": {"source": letters(range(400))}, "few": {"source": letters(range(400, 440))}}
    data = data_module(None, ["source"], mixture=mixture, validation_fraction=0.3, max_held_out=25)
    trainer(max_steps=1).fit(module, data)
    held_out = numbers_in(data.val_dataloader())
    module.export("export")
    wider = data_module(None, ["source"], mixture=mixture, validation_fraction=0.6)
    assert documents_scored(metalm.CausalLM("export"), wider) == held_out
    assert metalm.compare("export", wider).data["documents"] == len(held_out)
    a_part = data_module(letters(range(200)), validation_fraction=0.3)
    assert documents_scored(module, a_part) == [number for number in held_out if number < 200]


def test_a_model_that_held_nothing_out_is_not_scored_on_a_share_or_a_file_of_its_training_data(gpt2):
    Path("corpus").mkdir()
    for part in range(3):
        tiny.write_jsonl(Path(f"corpus/part-{part}.jsonl"), letters(range(9 * part, 9 * part + 9)))
    module = metalm.CausalLM(gpt2)
    data = data_module("corpus", validation="corpus/part-2.jsonl")
    trainer(max_steps=1).fit(module, data)
    assert documents_scored(module, data.replace()) == list(range(18, 27))
    with pytest.raises(metalm.MetalmError, match="The model held nothing out"):
        documents_scored(module, data_module("corpus", validation_fraction=0.3))
    with pytest.raises(metalm.MetalmError, match=r"Every document of data\.validation is in the training data"):
        documents_scored(module, data_module("corpus", validation="corpus/part-1.jsonl"))
