import logging

import numpy as np
import pytest
import scipy.stats
import torch
from torchmetrics import functional
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from metalm import ClassificationDataModule, MetadataConfig, MetalmError, SequenceClassifier
from metalm.predictions import predict
from tests import tiny_tasks
from tests.batches import split_loader
from tests.training import trainer

ROWS = tiny_tasks.examples(13)
TOKENIZER = tiny_tasks.tokenizer("bert")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_tasks.save_model(tmp_path_factory.mktemp("bert"), "classification")


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """Its classes are not in alphabetical order."""
    return tiny_tasks.save_model(tmp_path_factory.mktemp("named"), "classification", id2label={0: "YES", 1: "NO"})


def plain_logits(folder, rows, *fields, **options):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    inputs = [tokenizer(*(row[field] for field in fields), return_tensors="pt", **options) for row in rows]
    with torch.no_grad():
        return torch.cat([model(**one).logits for one in inputs])


def validate(model, **data):
    return trainer().validate(SequenceClassifier(model), ClassificationDataModule(**data), verbose=False)[0]


def shown(split="validation", **settings):
    """Each example's text and label."""
    data = ClassificationDataModule(tokenizer=TOKENIZER, rows="longest", batch_size=1, **settings)
    names = data.describe().label_names
    return [
        (TOKENIZER.decode(batch.input_ids[0]), names[batch.labels.item()] if names else batch.labels.item())
        for batch in split_loader(data, split)
    ]


def write(tmp_path, text, name="dev.tsv"):
    (tmp_path / name).write_text(text)
    return name


@pytest.mark.parametrize(
    ("model_type", "rows"),
    [("bert", "packed"), ("bert", "buckets"), ("roberta", "packed"), ("distilbert", "packed"), ("gpt2", "packed")],
)
def test_pairs_get_the_outputs_of_plain_transformers(tmp_path, model_type, rows):
    folder = tiny_tasks.save_model(tmp_path, "classification", model_type)
    data = ClassificationDataModule(test=ROWS, pair_field="other", rows=rows, seq_len=64, batch_size=2)
    outputs = predict(SequenceClassifier(folder), data, trainer())
    found = torch.tensor([list(output["probabilities"].values()) for output in outputs])
    torch.testing.assert_close(found, plain_logits(folder, ROWS, "text", "other").softmax(dim=1))


def test_a_head_that_reads_the_whole_row_refuses_packing_and_takes_buckets(tmp_path):
    folder = tiny_tasks.save_model(tmp_path, "classification", "bart", id2label={0: "no", 1: "yes"})
    with pytest.raises(MetalmError, match="rows=buckets"):
        validate(folder, validation=ROWS)
    loss = torch.nn.functional.cross_entropy(plain_logits(folder, ROWS, "text"), torch.arange(13) % 2)
    assert validate(folder, validation=ROWS, rows="buckets")["val/loss"] == pytest.approx(float(loss), rel=1e-4)


@pytest.mark.parametrize("classes", [2, 3])
def test_class_metrics_equal_torchmetrics_at_any_batch_size(tmp_path, classes):
    folder = tiny_tasks.save_model(tmp_path, "classification", num_labels=classes, initializer_range=1.0)
    rows = [row | {"label": index % classes} for index, row in enumerate(tiny_tasks.examples(31))]
    logits, labels = plain_logits(folder, rows, "text"), torch.arange(31) % classes
    kind = {"task": "binary"} if classes == 2 else {"task": "multiclass", "num_classes": 3}
    found = logits.argmax(dim=1)
    assert len(found.unique()) > 1
    expected = {
        "val/loss": torch.nn.functional.cross_entropy(logits, labels).item(),
        "val/accuracy": (found == labels).float().mean().item(),
        "val/f1": functional.f1_score(found, labels, average="macro", **kind).item(),
        "val/matthews": functional.matthews_corrcoef(found, labels, **kind).item(),
    }
    for settings in ({"batch_size": 1, "seq_len": 16}, {"batch_size": 7, "rows": "max_length"}):
        assert validate(folder, validation=rows, **settings) == pytest.approx(expected, abs=1e-4)


def test_regression_is_scored_as_scipy_does(tmp_path):
    folder = tiny_tasks.save_model(tmp_path, "classification", num_labels=1)
    found, true = plain_logits(folder, ROWS, "text")[:, 0].numpy(), np.array([row["score"] for row in ROWS])
    expected = {
        "val/loss": np.mean((found - true) ** 2),
        "val/pearson": scipy.stats.pearsonr(found, true)[0],
        "val/spearman": scipy.stats.spearmanr(found, true)[0],
    }
    figures = validate(folder, validation=ROWS, label_field="score", regression=True, seq_len=16, batch_size=3)
    assert figures == pytest.approx(expected, abs=1e-4)


def test_labels_are_matched_to_the_models_by_name(named):
    loss = torch.nn.functional.cross_entropy(plain_logits(named, ROWS, "text"), 1 - torch.arange(13) % 2)
    assert validate(named, train=ROWS, validation=ROWS)["val/loss"] == pytest.approx(loss.item())
    assert validate(named, validation=ROWS)["val/loss"] == pytest.approx(loss.item())


def test_scoring_data_that_lacks_a_class_keeps_the_trained_head(tmp_path):
    folder = tiny_tasks.save_model(tmp_path, "classification", num_labels=3)
    rows = [row | {"label": index % 2 * 2} for index, row in enumerate(ROWS)]
    loss = torch.nn.functional.cross_entropy(plain_logits(folder, ROWS, "text"), torch.arange(13) % 2 * 2)
    assert validate(folder, validation=rows)["val/loss"] == pytest.approx(loss.item())


def test_other_labels_need_a_new_head_and_are_exported_with_it(named):
    data = ClassificationDataModule([row | {"label": n % 11} for n, row in enumerate(ROWS)], validation_fraction=0)
    with pytest.raises(MetalmError, match="new_head"):
        trainer(max_steps=1).fit(SequenceClassifier(named), data)
    model = SequenceClassifier(named, new_head=True)
    trainer(max_steps=1).fit(model, data)
    model.export("export")
    assert AutoModelForSequenceClassification.from_pretrained("export").config.id2label == {
        index: str(index) for index in range(11)
    }


def test_a_checkpoint_is_not_loaded_under_other_labels(bert):
    runner = trainer(max_steps=1)
    runner.fit(SequenceClassifier(bert), ClassificationDataModule(ROWS, ROWS))
    runner.save_checkpoint("last.ckpt")
    trainer().validate(SequenceClassifier(bert), ClassificationDataModule(ROWS, ROWS), ckpt_path="last.ckpt")
    swapped = ClassificationDataModule(validation=ROWS, labels=["yes", "no"])
    with pytest.raises(MetalmError, match=r"checkpoint has the labels \['no', 'yes'\]"):
        trainer().validate(SequenceClassifier(bert), swapped, ckpt_path="last.ckpt")


def test_an_unseen_label_names_its_line(tmp_path, named):
    file = write(tmp_path, "text\tlabel\nferry\tyes\nsalt\tmaybe\n")
    for train in (ROWS, None):
        with pytest.raises(MetalmError, match=r"dev.tsv, line 3: the label 'maybe'"):
            validate(named, train=train, validation=file)


@pytest.mark.parametrize(
    ("cell", "settings"), [("", {}), ("high", {"regression": True}), ("nan", {"regression": True})]
)
def test_a_missing_or_unreadable_label_is_a_bad_record(tmp_path, cell, settings):
    file = write(tmp_path, f"text\tlabel\nferry\t1\nsalt\t{cell}\n")
    with pytest.raises(MetalmError, match=r"dev.tsv, line 3: .*label"):
        shown(validation=file, **settings)
    assert len(shown(validation=file, on_bad_record="skip", **settings)) == 1


def test_a_number_is_no_index_into_classes_that_were_only_found():
    with pytest.raises(MetalmError, match="the label '0'"):
        shown(train=ROWS, validation=[{"text": "salt", "label": 0}])


def test_tsv_is_literal_and_a_spreadsheets_1_0_is_1(tmp_path):
    file = write(tmp_path, 'text\tlabel\n"salt\t1.0\nnull\t1\nNA\tNA\n007\t007\nferry"\tnull\n')
    texts, labels = zip(*shown(validation=file), strict=True)
    assert texts == tuple(f"[CLS] {text} [SEP]" for text in ('" salt', "null", "NA", "007", 'ferry "'))
    assert labels == ("1", "1", "NA", "007", "null")


@pytest.mark.parametrize(
    ("task", "text", "expected"),
    [
        ("SST-2", "sentence\tlabel\nsalt\t1\n", ("[CLS] salt [SEP]", "positive")),
        ("cola", "gj04\t0\t*\tsalt\n", ("[CLS] salt [SEP]", "unacceptable")),
        ("mrpc", "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t5\t6\tsalt\tferry\n", "equivalent"),
        ("rte", "index\tsentence1\tsentence2\tlabel\n0\tsalt\tferry\tnot_entailment\n", "not_entailment"),
        ("mnli", "sentence1\tsentence2\tlabel1\tgold_label\nsalt\tferry\tentailment\tneutral\n", "neutral"),
        ("qqp", "id\tquestion1\tquestion2\tis_duplicate\n1\tsalt\tferry\t1\n", "duplicate"),
        ("sts-b", "index\tsentence1\tsentence2\tscore\n0\tsalt\tferry\t4.750\n", 4.75),
    ],
)
def test_glue_files_are_read_by_the_tasks_name(tmp_path, task, text, expected):
    expected = expected if isinstance(expected, tuple) else ("[CLS] salt [SEP] ferry [SEP]", expected)
    assert shown(validation=write(tmp_path, text), glue_task=task) == [expected]


def test_glue_without_files_is_the_hubs_and_its_test_split_can_only_be_predicted(bert):
    sources = ClassificationDataModule(glue_task="mnli").sources
    assert [(s.name, s.config, s.split) for s in sources.values()] == [
        ("nyu-mll/glue", "mnli", split) for split in ("train", "validation_matched", "test_matched")
    ]
    data = ClassificationDataModule(test=[{"sentence": "salt", "label": -1, "idx": 0}], glue_task="sst2")
    assert predict(SequenceClassifier(bert), data, trainer())[0]["label"] in ("negative", "positive")
    with pytest.raises(MetalmError, match="no label"):
        trainer().test(SequenceClassifier(bert), data)


@pytest.mark.parametrize("seq_len", [10, 11])
def test_long_pairs_are_cut_as_transformers_cuts_them(seq_len):
    rows = tiny_tasks.examples(60, max_words=8)
    cut = [TOKENIZER(row["text"], row["other"], truncation=True, max_length=seq_len)["input_ids"] for row in rows]
    found = shown(validation=rows, pair_field="other", seq_len=seq_len)
    assert [text for text, _ in found] == [TOKENIZER.decode(ids) for ids in cut]


@pytest.mark.parametrize(("policy", "fate", "left"), [("cut", "cut", 8), ("skip", "skipped", 1)])
def test_long_examples_are_reported_with_their_lines(tmp_path, caplog, policy, fate, left):
    file = write(tmp_path, "text\tlabel\nsalt\t0\n" + ("salt " * 7 + "\t1\n") * 7)
    with caplog.at_level(logging.INFO):
        assert len(shown(validation=file, seq_len=8, long_examples=policy)) == left
    assert f"7 examples were too long, and were {fate}: " in caplog.text
    assert "dev.tsv, line 3, line 4, line 5, line 6, line 7 and 2 more." in caplog.text


def test_metadata_follows_the_start_token_and_spans_are_refused():
    row = {"text": "gulls", "label": "a", "source": "ferry"}
    [(text, _)] = shown(validation=[row], metadata=MetadataConfig(keys=["source"], prefix_end=" |"))
    assert text == "[CLS] source : ferry | gulls [SEP]"
    span = {"key": "entity", "type": "local", "char_start_idx": 0, "char_end_idx": 5, "value": "gull"}
    with pytest.raises(MetalmError, match="only global metadata"):
        shown(validation=[row | {"metadata": [span]}], metadata=MetadataConfig(keys=["entity"]))
