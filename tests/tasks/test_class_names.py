"""A `datasets.ClassLabel` column names its classes, and they are matched to a model's by those names."""

import dataclasses

import datasets
import pytest

from datamodules.store.arrays import stored_text
from metalm import ClassificationDataModule, HubDataset, MetalmError, SequenceClassifier, TextToTextDataModule
from tests import tiny_tasks
from tests.training import trainer

TEXTS = tiny_tasks.WORDS[:4]
NUMBERS = [0, 1, 1, 1]


def table(names, labels=NUMBERS, feature=lambda kind: kind):
    features = datasets.Features({"text": datasets.Value("string"), "label": feature(datasets.ClassLabel(names=names))})
    return datasets.Dataset.from_dict({"text": TEXTS, "label": labels}, features)


def rows(labels, ending=""):
    return [{"text": text + ending, "label": label} for text, label in zip(TEXTS, labels, strict=True)]


def classes(train, validation=None, **settings):
    """The names, and the validation examples' indices into them."""
    usual = {"tokenizer": tiny_tasks.tokenizer("bert"), "rows": "max_length", "batch_size": 9}
    data = ClassificationDataModule(train, validation or train, **usual | settings)
    (batch,) = data.val_dataloader()
    return data.describe().label_names, batch.labels[batch.scored].tolist()


def loss(folder, source, train=None, **settings):
    data = ClassificationDataModule(train, source, **settings)
    return trainer().validate(SequenceClassifier(folder), data, verbose=False)[0]["val/loss"]


def model(tmp_path, names):
    id2label = dict(enumerate(names))
    return tiny_tasks.save_model(tmp_path / "model", "classification", id2label=id2label, initializer_range=1.0)


@pytest.mark.parametrize("form", ["Dataset", "IterableDataset", "Parquet", "save_to_disk", "Hub"])
def test_the_classes_are_the_columns_in_its_own_order(form, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    source = table(["yes", "no", "unused"])
    source.to_parquet("hub/train.parquet")
    source.save_to_disk("saved")
    forms = {
        "Dataset": source,
        "IterableDataset": source.to_iterable_dataset(),
        "Parquet": "hub/train.parquet",
        "save_to_disk": "saved",
        "Hub": HubDataset("hub", split="train"),
    }
    assert classes(forms[form]) == (["yes", "no", "unused"], NUMBERS)


def test_a_list_or_a_nested_column_names_its_classes_too():
    listed = table(["sea", "log"], [[0, 1], [1, 0], [1, 0], [0, 1]], datasets.List)
    assert classes(listed, multi_label=True) == (["sea", "log"], [[1, 1]] * 4)
    nested = table(["yes", "no"], [{"gold": number} for number in NUMBERS], lambda kind: {"gold": kind})
    assert classes(nested, label_field="label.gold") == (["yes", "no"], NUMBERS)


@pytest.mark.parametrize("mark", [" ", "/"])
def test_labels_that_may_be_joined_by_a_space_or_a_slash_need_the_classes_listed(mark):
    source = rows(["sea", f"sea{mark}log", "log", "log"])
    with pytest.raises(MetalmError, match=r"may be one class or several.*data\.labels"):
        classes(source, multi_label=True)
    assert classes(source, multi_label=True, labels=["sea", "log"])[1][1] == [1, 1]
    assert classes(source, multi_label=True, labels=["sea", "log", f"sea{mark}log"])[1][1] == [0, 0, 1]
    assert classes(rows(["sea", "open sea", "log", "log"]), multi_label=True)[0] == ["log", "open sea", "sea"]


def test_a_score_for_each_class_is_not_taken_for_a_class():
    with pytest.raises(MetalmError, match=r"0\.25 may be a class or a score"):
        classes(rows([[0.75, 0.25], [0.25, 0.75], [1, 0.5], [0.5, 0]]), multi_label=True)


def test_files_that_number_the_classes_differently_agree_by_name():
    table(["yes", "no"]).to_parquet("a.parquet")
    table(["no", "yes"]).to_parquet("b.parquet")
    assert classes(["a.parquet", "b.parquet"]) == (["yes", "no"], [0, 1, 1, 1, 1, 0, 0, 0])


def test_a_split_of_plain_numbers_goes_with_one_that_names_them():
    assert classes(table(["yes", "no"]), rows(NUMBERS, ".")) == (["yes", "no"], NUMBERS)
    assert classes(rows(NUMBERS, "."), table(["yes", "no"])) == (["0", "1"], NUMBERS)


@pytest.mark.parametrize(
    ("listed", "indices"), [(["NO", "YES"], [1, 0, 0, 0]), (["aye", "nay"], NUMBERS), (["0", "1"], NUMBERS)]
)
def test_listed_classes_reorder_a_columns_names_or_stand_for_them(listed, indices):
    assert classes(table(["yes", "no"]), labels=listed) == (listed, indices)


@pytest.mark.parametrize(("order", "written"), [(3, ["yes", "no", "no", "no"]), (2, ["0", "1", "1", "1"])])
def test_a_target_is_the_name_of_its_class(order, written):
    data = TextToTextDataModule(table(["yes", "no"]), tokenizer=tiny_tasks.tokenizer("t5"), validation_fraction=0)
    data.spec = dataclasses.replace(data.spec, order=order)
    (shard,) = data.pipeline.split("train").table.shards
    assert [stored_text(shard.text, "reference", document) for document in range(4)] == written


def test_a_target_without_a_class_is_only_for_prediction():
    source = table(["yes", "no"], [0, 1, -1, 1])
    data = TextToTextDataModule(test=source, tokenizer=tiny_tasks.tokenizer("t5"))
    (shard,) = data.pipeline.split("test").table.shards
    assert shard.text["has_second"].tolist() == [1, 1, 0, 1]
    with pytest.raises(MetalmError, match="row 3: the label is -1"):
        TextToTextDataModule(source, tokenizer=tiny_tasks.tokenizer("t5")).setup()


def test_a_run_of_an_earlier_data_order_keeps_its_own_classes():
    table(["yes", "no"], [0, 1, -1, 1]).to_parquet("a.parquet")
    joined = {"train": rows(["log;sea", "log", "sea", "log"]), "multi_label": True}
    for settings, names in (({"train": "a.parquet"}, ["-1", "0", "1"]), (joined, ["log", "log;sea", "sea"])):
        data = ClassificationDataModule(tokenizer=tiny_tasks.tokenizer("bert"), **settings)
        data.spec = dataclasses.replace(data.spec, order=2)
        assert data.describe().label_names == names


@pytest.mark.parametrize("has_train", [False, True])
@pytest.mark.parametrize(
    ("names", "meant"), [(["NO", "YES"], [1, 0, 0, 0]), (["0", "1"], NUMBERS), (["LABEL_0", "LABEL_1"], NUMBERS)]
)
def test_a_model_is_scored_by_name_or_by_number_if_it_has_no_names(tmp_path, names, meant, has_train):
    folder = model(tmp_path, names)
    source = table(["yes", "no"])
    other = [1 - number for number in meant]
    found = loss(folder, source, source if has_train else None)
    assert found == loss(folder, rows(meant)) != loss(folder, rows(other))


@pytest.mark.parametrize("has_train", [False, True])
def test_other_names_than_the_models_need_the_classes_listed(tmp_path, has_train):
    folder = model(tmp_path, ["NO", "YES"])
    source = table(["aye", "nay"])
    with pytest.raises(MetalmError, match=r"data\.labels"):
        loss(folder, source, source if has_train else None)
    assert loss(folder, source, labels=["YES", "NO"]) == loss(folder, rows([1, 0, 0, 0]))
