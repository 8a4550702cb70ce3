"""A trained classifier, used with settings and files that were meant for something else."""

import pytest

from metalm import ClassificationDataModule, MetalmError, ReadOptions, SequenceClassifier, predict
from tests import tiny_tasks
from tests.training import trainer

ROWS = [{"text": "the ferry", "label": "y"}, {"text": "salt", "label": "x"}]


def test_a_new_head_is_not_scored_in_place_of_the_trained_one(tmp_path):
    folder = tiny_tasks.save_model(tmp_path / "m", "classification", id2label={0: "x", 1: "y"})
    with pytest.raises(MetalmError, match="would replace this trained head"):
        trainer().validate(SequenceClassifier(folder, new_head=True), ClassificationDataModule(validation=ROWS))


@pytest.mark.parametrize("names", [("x", "y"), (1, 2), (-1, 1)])
def test_unnamed_classes_are_not_matched_to_labels_by_a_guess(tmp_path, names):
    folder = tiny_tasks.save_model(tmp_path / "m", "classification", initializer_range=1.0)

    def loss(values, **settings):
        records = [row | {"label": label} for row, label in zip(ROWS, values, strict=True)]
        data = ClassificationDataModule(validation=records, **settings)
        return trainer().validate(SequenceClassifier(folder), data, verbose=False)[0]["val/loss"]

    with pytest.raises(MetalmError, match=r"classes have no names.*data\.labels"):
        loss(names)
    assert loss(names, labels=names[::-1]) == loss([1, 0]) != loss([0, 1])
    outputs = predict(SequenceClassifier(folder), ClassificationDataModule(test=ROWS), trainer())
    assert list(outputs[0]["probabilities"]) == ["LABEL_0", "LABEL_1"]


def test_a_read_option_leaves_each_line_an_input(tmp_path):
    (tmp_path / "inputs.txt").write_text("the ferry\nsalt\ndawn\n")
    data = ClassificationDataModule(test="inputs.txt", read=ReadOptions(encoding="utf-8"))
    assert (
        len(predict(SequenceClassifier(tiny_tasks.save_model(tmp_path / "m", "classification")), data, trainer())) == 3
    )


def test_labels_that_yaml_made_booleans_are_explained():
    with pytest.raises(MetalmError, match="Quote them"):
        ClassificationDataModule(ROWS, labels=[False, True])
