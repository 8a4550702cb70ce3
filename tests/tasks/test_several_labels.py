"""Classification with any number of labels for an example, and classifiers in experiments."""

from pathlib import Path

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torchmetrics.functional import classification

import metalm
from metalm import ClassificationDataModule, MetalmError, SequenceClassifier
from tests import tiny, tiny_tasks
from tests.training import Gradients, trainer

TRAIN = tiny_tasks.examples(32)
# With a stop, so that none is in the training data, which an experiment would leave out.
VALIDATION = [each | {"text": each["text"] + "."} for each in tiny_tasks.examples(12, seed=1)]
NAMES = ["bird", "log", "sea"]
SETTINGS = {"label_field": "tags", "multi_label": True, "seq_len": 32, "batch_size": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_tasks.save_model(tmp_path_factory.mktemp("bert"), "classification")


def build(folder, lora=None, **settings):
    model = SequenceClassifier(folder, learning_rate=1e-2, warmup_steps=0, lora=lora)
    return model, ClassificationDataModule(TRAIN, VALIDATION, VALIDATION, **SETTINGS | settings)


def from_labels(*labels, **settings):
    records = [{"text": "the ferry", "tags": each} for each in labels]
    usual = {"tokenizer": tiny_tasks.tokenizer("bert"), "rows": "max_length", "batch_size": 9}
    return ClassificationDataModule(records, records, **SETTINGS | usual | settings)


def test_labels_are_a_list_or_json_or_text_with_commas():
    data = from_labels(["sea", "log"], '["log", "sea"]', "log, sea", "bird", [], "", None)
    assert data.describe().label_names == NAMES
    (batch,) = data.val_dataloader()
    assert batch.labels[batch.scored].tolist() == [[0, 1, 1]] * 3 + [[1, 0, 0]] + [[0, 0, 0]] * 3
    (batch,) = from_labels([2, 0], [1], labels=["c", "b", "a"]).val_dataloader()
    assert batch.labels[batch.scored].tolist() == [[1, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    ("label", "settings", "message"),
    [
        ([0, 1, 0], {}, "row 2: .* classes or flags"),
        ("log;sea,bird", {}, "row 2: .* two ways.*data.labels"),
        ("['log']", {}, "row 2: .* not JSON"),
        ([["log"]], {}, "row 2: .* not all names"),
        (["log", "see"], {"labels": NAMES}, "row 2: the label 'see' is not one of"),
        (["log"], {"multi_label": False}, "row 2: .* set data.multi_label=true"),
        (["log"], {"regression": True}, "does not go with"),
    ],
)
def test_labels_that_cannot_be_read_are_refused(label, settings, message):
    with pytest.raises(MetalmError, match=message):
        from_labels("log,sea", label, **settings).setup()


@pytest.mark.parametrize("lora", [None, metalm.Lora(rank=2)])
def test_a_module_its_checkpoint_and_its_export_give_transformers_loss_and_torchmetrics_scores(folder, lora):
    model, data = build(folder, lora)
    runner = trainer(max_steps=3, limit_val_batches=0)
    runner.fit(model, data)
    runner.save_checkpoint("last.ckpt")
    model.export("export")

    plain = transformers.AutoModelForSequenceClassification.from_pretrained("export")
    assert plain.config.problem_type == "multi_label_classification"
    inputs = model.tokenizer([each["text"] for each in VALIDATION], padding=True, return_tensors="pt")
    true = torch.tensor([[name in each["tags"] for name in NAMES] for each in VALIDATION])
    output = plain(**inputs, labels=true.float())
    chances = output.logits.detach().sigmoid()
    assert 0 < (chances > 0.5).sum() < chances.numel()
    expected = {
        "val/loss": output.loss.item(),
        "val/accuracy": classification.multilabel_exact_match(chances, true, 3).item(),
        "val/f1": classification.multilabel_f1_score(chances, true, 3, average="macro").item(),
        "val/micro_f1": classification.multilabel_f1_score(chances, true, 3, average="micro").item(),
    }
    for again in (model, SequenceClassifier.load_from_checkpoint("last.ckpt"), SequenceClassifier("export")):
        assert trainer().validate(again, data, verbose=False)[0] == pytest.approx(expected, rel=1e-4)
    reordered = data.replace(labels=NAMES[::-1])
    assert trainer().validate(again, reordered, verbose=False)[0] == pytest.approx(expected, rel=1e-4)

    unlabelled = ClassificationDataModule(test=[{"text": each["text"]} for each in VALIDATION], **SETTINGS)
    for found, own in zip(metalm.predict(SequenceClassifier("export"), unlabelled, trainer()), chances, strict=True):
        assert found["probabilities"] == pytest.approx(dict(zip(NAMES, own.tolist(), strict=True)), abs=1e-5)
        assert found["labels"] == [name for name, chance in zip(NAMES, own, strict=True) if chance > 0.5]
    with pytest.raises(MetalmError, match="several labels, and here each has one"):
        trainer().validate(SequenceClassifier("export"), data.replace(multi_label=False, label_field="label"))


def test_accumulation_gives_the_gradient_of_one_large_batch(folder):
    steps = []
    for batch_size, accumulation in ((4, 1), (1, 4)):
        gradients = Gradients()
        runner = trainer(max_steps=1, accumulate_grad_batches=accumulation, callbacks=[gradients], limit_val_batches=0)
        torch.manual_seed(0)
        runner.fit(*build(folder, batch_size=batch_size))
        steps.append(gradients.steps[0])
    torch.testing.assert_close(*steps, atol=1e-5, rtol=1e-4)


def test_a_resumed_run_ends_with_the_same_weights(folder):
    settings = {"max_steps": 4, "limit_val_batches": 0}
    whole, data = build(folder)
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer(callbacks=[saver], enable_checkpointing=True, **settings).fit(whole, data)
    resumed, data = build(folder)
    trainer(**settings).fit(resumed, data, ckpt_path="step=2.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("labels", [{}, pytest.param(SETTINGS, marks=pytest.mark.slow)], ids=["one", "several"])
def test_an_experiment_scores_classifiers_by_example(tmp_path, folder, labels):
    data = {"seq_len": 32, "batch_size": 2, "metadata": {"keys": ["source"]}} | labels
    for split, records in (("train", TRAIN), ("validation", VALIDATION)):
        data[split] = tiny.write_jsonl(tmp_path / f"{split}.jsonl", records)
    loss = tiny_tasks.experiment_loss({"name_or_path": folder}, "SequenceClassifier", "ClassificationDataModule", data)
    assert loss["absent"] != loss["real"] == pytest.approx(loss["real, validated"], rel=1e-5)
    page = Path("runs/experiment/report.html").read_text()
    assert "12 validation examples" in page and "nats per example" in page and "nats per token" not in page
    with pytest.raises(MetalmError, match="a regression has none"):
        metalm.experiment("study.yaml", {"data.regression": True, "data.multi_label": False})


def targets(data):
    (batch,) = data.val_dataloader()
    return data.describe().label_names, batch.labels[batch.scored].tolist()


@pytest.mark.parametrize("mark", [";", "; ", "|"])
def test_labels_may_be_joined_by_semicolons_or_bars(mark):
    assert targets(from_labels(f"log{mark}sea", "log", "sea")) == (["log", "sea"], [[1, 1], [1, 0], [0, 1]])


def test_listed_classes_may_hold_a_separator():
    data = from_labels("sea, salt;log", "sea, salt", "a|b", labels=["sea, salt", "log", "a|b"])
    assert targets(data)[1] == [[1, 1, 0], [1, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("written", "flags"),
    [
        ([[1, 0], [0, 1]], [[1, 0], [0, 1]]),
        (["[1.0, 0.0, 0.0]", "0;1;0", [True, True, False]], [[1, 0, 0], [0, 1, 0], [1, 1, 0]]),
    ],
)
def test_flags_are_a_class_each_even_if_one_is_never_set(written, flags):
    count = len(flags[0])
    assert targets(from_labels(*written)) == (["0", "1", "2"][:count], flags)
    for listed in (["sea", "log", "bird"][:count], ["2", "1", "3"][:count]):
        assert targets(from_labels(*written, labels=listed)) == (listed, flags)
    with pytest.raises(MetalmError, match=f"{count} flags.*data.labels"):
        from_labels(*written, labels=list("abcd")).setup()


def test_0_and_1_are_classes_where_the_lists_differ_in_length():
    assert targets(from_labels([1, 0], [1], [0, 1])) == (["0", "1"], [[1, 1], [0, 1], [1, 1]])
    with pytest.raises(MetalmError, match=r"row 1: .* classes or flags"):
        from_labels([0, 1], [0, 1]).setup()
