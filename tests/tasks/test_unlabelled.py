"""The label -1, which often means that an example has none."""

import logging
import warnings

import datasets
import pytest

from metalm import ClassificationDataModule, MetalmError
from tests import tiny_tasks

LABELS = [-1, 0, 1, 2, -1, 1]


def rows(labels=LABELS):
    return [{"text": word, "label": label} for word, label in zip(tiny_tasks.WORDS, labels, strict=False)]


def class_labelled(labels=LABELS):
    return datasets.Dataset.from_list(rows(labels)).cast_column("label", datasets.ClassLabel(names=["a", "b", "c"]))


def data_module(source, **settings):
    return ClassificationDataModule(source, source, source, tokenizer=tiny_tasks.tokenizer("bert"), **settings)


def labels_in(loader):
    return sorted(label for batch in loader for label in batch.labels[batch.scored].tolist())


@pytest.mark.parametrize("kind", ["ClassLabel", "Parquet", "among names", "listed"])
def test_such_examples_are_left_out_and_counted_but_can_be_predicted(kind, caplog):
    class_labelled().to_parquet("a.parquet")
    named = rows([-1, "a", "b", "c", -1, "b"])
    source = {"ClassLabel": class_labelled(), "Parquet": "a.parquet", "among names": named, "listed": rows()}[kind]
    data = data_module(source, labels=[0, 1, 2] if kind == "listed" else None)
    logger = logging.getLogger("lightning.pytorch")
    logger.addHandler(caplog.handler)
    try:
        assert labels_in(data.train_dataloader()) == labels_in(data.val_dataloader()) == [0, 1, 1, 2]
    finally:
        logger.removeHandler(caplog.handler)
    assert "2 examples have the label -1, which means none, and were skipped" in caplog.text
    assert data.describe().label_names == list("012" if kind == "listed" else "abc")
    assert len(labels_in(data.predict_dataloader())) == 6
    with pytest.raises(MetalmError, match="row 1: there is no label"):
        data.test_dataloader()


def test_among_other_numbers_it_needs_the_classes_listed():
    with pytest.raises(MetalmError, match=r"label -1 may be a class.*data.labels=\[0,1,2\]"):
        data_module(rows()).describe()


@pytest.mark.parametrize(
    ("labels", "listed"),
    [([-1, 1], None), ([-2, -1, 0, 1], None), ([-1, "a", "b"], [-1, "a", "b"]), ([-1, 0, 1], [-1, 0, 1])],
)
def test_it_is_a_class_beside_1_alone_on_a_scale_or_where_it_is_listed(labels, listed):
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert labels_in(data_module(rows(labels), labels=listed).train_dataloader()) == list(range(len(labels)))


def test_validation_data_without_any_label_is_refused():
    data = data_module(class_labelled()).replace(validation=class_labelled([-1, -1]))
    with pytest.raises(MetalmError, match=r"data\.validation has no example with a label"):
        data.val_dataloader()
