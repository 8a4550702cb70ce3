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


@pytest.mark.parametrize("kind", ["ClassLabel", "listed"])
def test_such_examples_are_left_out_and_counted_but_can_be_predicted(kind, caplog):
    data = data_module(class_labelled()) if kind == "ClassLabel" else data_module(rows(), labels=[0, 1, 2])
    logger = logging.getLogger("lightning.pytorch")
    logger.addHandler(caplog.handler)
    try:
        assert labels_in(data.train_dataloader()) == labels_in(data.val_dataloader()) == [0, 1, 1, 2]
    finally:
        logger.removeHandler(caplog.handler)
    assert "2 examples have the label -1, which means none, and were skipped" in caplog.text
    assert data.describe().label_names == ["0", "1", "2"]
    assert len(labels_in(data.predict_dataloader())) == 6


def test_a_file_cannot_say_so_and_gets_a_warning():
    with pytest.warns(UserWarning, match=r"label -1 becomes a class.*data.labels=\[0,1,2\]"):
        assert data_module(rows()).describe().label_names == ["-1", "0", "1", "2"]


@pytest.mark.parametrize(("labels", "listed"), [([-1, 1], None), ([-1, 0, 1], [-1, 0, 1])])
def test_it_is_a_class_beside_1_alone_or_where_it_is_listed(labels, listed):
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert labels_in(data_module(rows(labels), labels=listed).train_dataloader()) == list(range(len(labels)))


def test_validation_data_without_any_label_is_refused():
    data = data_module(class_labelled()).replace(validation=class_labelled([-1, -1]))
    with pytest.raises(MetalmError, match=r"data\.validation has no example with a label"):
        data.val_dataloader()
