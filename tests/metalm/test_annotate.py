import datetime
import json
import logging
import os
from pathlib import Path

import pytest

from datamodules.errors import MetalmError
from datamodules.read.reader import read_records
from metalm.annotate.command import annotate
from metalm.annotate.entities import Labelled, group_entities
from tests.datamodules.read.reading import save

PAGE = {"url": "https://news.example.org/2021/03/04/ferry", "html": "<title>Ferry</title><p>It left.", "id": 7}


def annotated(source, output="out.jsonl", **options):
    annotate(source, output, **options)
    return [record.fields for record in read_records(output)]


def global_values(record):
    return {entry["key"]: entry["value"] for entry in record["metadata"] if entry["type"] == "global"}


@pytest.mark.parametrize("output", ["out.jsonl", "new folder/out.jsonl.gz", "out.jsonl.zst", "memory://a/out.jsonl"])
def test_a_page_gives_every_key_that_needs_no_model(output):
    Path("sites.csv").write_text("Domain;Description\nhttps://www.example.org/;Coastal life.\nample.org;Wrong.\n")
    (record,) = annotated([PAGE], output, site_descriptions="sites.csv")
    assert record.keys() == {"text", "url", "id", "metadata"} and record["text"] == "It left."
    assert global_values(record) == {
        "title": "Ferry",
        "length": "8",
        "domain": "news.example.org",
        "datasource": "news.example.org > ferry",
        "timestamp": "2021-03-04",
        "website_description": "Coastal life.",
    }
    assert [entry["value"] for entry in record["metadata"] if entry["key"] == "html"] == ["body", "p"]


def test_what_a_record_has_is_kept_and_a_second_run_adds_nothing():
    once = annotated([PAGE | {"title": "Mine", "timestamp": datetime.date(1999, 1, 2)}], "once.jsonl")
    assert global_values(once[0]).keys() == {"length", "domain", "datasource"}
    assert (once[0]["title"], once[0]["timestamp"]) == ("Mine", "1999-01-02")
    assert annotated("once.jsonl") == once


def test_entries_go_to_columns_where_metadata_is_an_object():
    source = [{"body": "a", "metadata": {"url": "https://a.org/b"}}]
    assert annotated(source, keys=["domain"], text_field="body") == [
        {
            "text": "a",
            "metadata": {"url": "https://a.org/b"},
            "metadata_domain": [{"key": "domain", "type": "global", "value": "a.org"}],
        }
    ]


def test_saved_pages_are_read_in_their_declared_encoding():
    Path("site").mkdir()
    Path("site/robots.txt").write_text("User-agent: *")
    Path("site/a.HTML").write_bytes('<meta charset="shift_jis"><p>東京'.encode("shift_jis"))
    Path("site/b.htm").write_bytes('<meta charset=latin1><link rel=canonical href="http://b.org">café'.encode())
    first, second = annotated("site")
    assert (first["text"], second["text"], global_values(second)["url"]) == ("東京", "café", "http://b.org")


@pytest.mark.parametrize("names", ["more.jsonl", "more.csv", "1.txt 2.txt 3.txt"])
def test_documents_in_a_folder_of_pages_are_not_passed_over(names):
    for name in ["a.html", "b.html", *names.split()]:
        save(f"site/{name}", "<p>salt")
    with pytest.raises(MetalmError, match=rf"{names.split()[0]} may hold documents.*site/\*\*/\*\.html"):
        annotate("site", "out.jsonl")
    assert len(annotated("site/**/*.html")) == 2


def test_a_sites_search_index_is_named_and_an_earlier_output_is_no_input(caplog):
    for name in ("a.html", "b.html", "search.json"):
        save(f"site/{name}", "<p>salt")
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        assert len(annotated("site", "site/out.jsonl")) == len(annotated("site", "site/out.jsonl")) == 2
    assert "left out 1 files that are not web pages, such as 'site/search.json'" in caplog.text


def test_a_page_with_a_stray_byte_is_one_bad_record():
    Path("a.html").write_bytes("<p>Привет".encode() + b"\xff")
    Path("b.html").write_text("<p>b")
    with pytest.raises(MetalmError, match=r"a\.html, line 1: .* set read\.encoding"):
        annotate("*.html", "out.jsonl")
    assert [record["text"] for record in annotated("*.html", on_bad_record="skip")] == ["b"]


def test_a_bad_record_stops_the_run_and_leaves_the_old_output():
    Path("in.jsonl").write_text('{"text": "a"}\n{"body": "b"}\n')
    Path("out.jsonl").write_text("old")
    with pytest.raises(MetalmError, match=r"in\.jsonl, line 2: .*its fields are body"):
        annotate("in.jsonl", "out.jsonl")
    assert sorted(os.listdir()) == ["in.jsonl", "out.jsonl"] and Path("out.jsonl").read_text() == "old"


@pytest.mark.parametrize("entry", ["calm", None, {"key": "mood"}, {"value": "calm"}, {"key": 1, "value": "calm"}])
def test_a_malformed_metadata_list_is_a_bad_record(entry):
    records = [PAGE | {"metadata": [entry]}, PAGE | {"metadata": [{"key": "title", "type": "global", "value": "Mine"}]}]
    with pytest.raises(MetalmError, match=r"row 1: the metadata entry .* a `key` and a `value`"):
        annotate(records, "out.jsonl")
    (kept,) = annotated(records, on_bad_record="skip")
    assert global_values(kept)["title"] == "Mine"
    assert "metadata entry" in json.loads(Path("out.jsonl.skipped").read_text())["cause"]


def test_skipped_and_empty_records_are_counted_and_max_documents_stops_the_reading():
    Path("in.jsonl").write_text('{"text": 1}\n{"html": "<p> "}\n{"text": "a"}\n{"text": "b"}\nbroken\n')
    summary = annotate("in.jsonl", "out.jsonl", on_bad_record="skip", max_documents=2)
    assert (summary.documents, summary.empty, summary.bad, summary.coverage["length"]) == (2, 1, 1, 2)
    assert json.loads(Path("out.jsonl.skipped").read_text())["place"] == "in.jsonl, line 1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "in.jsonl"}, "also an input"),
        ({"output": "out.parquet"}, "End its name in"),
        ({"output": "in.jsonl/out.jsonl"}, "cannot be written"),
        ({"keys": ["entity"]}, "entity_model"),
        ({"keys": ["domain"], "url_field": "link"}, "url_field"),
        ({"site_descriptions": "in.jsonl"}, "no domain with a description"),
        ({"source": [{"text": " "}]}, "no document"),
        ({"source": [PAGE | {"text": "a", "metadata": [{"key": "mood", "type": "local"}]}]}, "spans into its text"),
    ],
)
def test_mistakes_are_named(options, message):
    Path("in.jsonl").write_text(json.dumps(PAGE))
    with pytest.raises(MetalmError, match=message):
        annotate(**{"source": "in.jsonl", "output": "out.jsonl"} | options)
    assert os.listdir() == ["in.jsonl"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("B-PER O I-PER B-PER O", [("Annie Lee", "PER"), ("Bo", "PER")]),
        ("B-PER B-LOC E-PER I-PER S-LOC", [("Annie Lee", "PER"), ("Bo", "PER"), ("港", "LOC")]),
        ("O PER PER PER LOC", [("Lee Bo", "PER"), ("港", "LOC")]),
    ],
)
def test_words_take_their_first_pieces_label_and_join_into_entities(labels, expected):
    text, pieces = "Annie Lee Bo港", [(0, 3), (3, 5), (5, 9), (9, 12), (12, 13)]
    tokens = [Labelled(*piece, label, 1.0) for piece, label in zip(pieces, labels.split(), strict=True)]
    assert [(text[each.start : each.end], each.label) for each in group_entities(text, tokens)] == expected


@pytest.fixture(scope="module")
def finds_oban(tmp_path_factory):
    """A BERT with 16 positions whose weights are set to call the piece "Ob" a place, and nothing else."""
    import torch
    from transformers import BertConfig, BertForTokenClassification, BertTokenizer

    folder = tmp_path_factory.mktemp("ner")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "Ob", "##an", "left", "."]
    BertTokenizer({piece: index for index, piece in enumerate(pieces)}, do_lower_case=False).save_pretrained(folder)
    sizes = {"hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(vocab_size=len(pieces), max_position_embeddings=16, id2label={0: "O", 1: "B-LOC"}, **sizes)
    model = BertForTokenClassification(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_(name.endswith("LayerNorm.weight"))
        model.bert.embeddings.word_embeddings.weight[:, 0] = 1
        model.bert.embeddings.word_embeddings.weight[pieces.index("Ob"), 0] = -1
        model.classifier.weight.copy_(torch.eye(2))
    model.save_pretrained(folder)
    model.bert.save_pretrained(folder / "headless")
    BertTokenizer.from_pretrained(folder).save_pretrained(folder / "headless")
    return str(folder)


def test_entities_are_found_once_each_across_windows_and_marked_as_model_labelled(finds_oban):
    texts = [" ".join("🌊 left " * gap + "Oban." for gap in range(9)), "Oban", "left [SEP]"]
    records = annotated([{"text": text} for text in texts], keys=["entity"], entity_model=finds_oban, batch_size=3)
    for text, record in zip(texts, records, strict=True):
        expected = [(start, start + 4) for start in range(len(text)) if text.startswith("Oban", start)]
        assert [(entry["char_start_idx"], entry["char_end_idx"]) for entry in record["metadata"]] == expected
    (entry,) = records[1]["metadata"]
    # The logits are -1 and 1, so the score is 1 / (1 + exp(-2)).
    assert (entry["value"], entry["label"], entry["score"], entry["origin"]) == (
        "Oban",
        "LOC",
        0.8808,
        "model-labelled",
    )


@pytest.mark.parametrize(("threshold", "values"), [(0.8, ["LOC"]), (0.9, [])])
def test_entities_below_the_threshold_are_left_out(finds_oban, threshold, values):
    options = {"entity_model": finds_oban, "entity_value": "label", "entity_threshold": threshold}
    (record,) = annotated([{"text": "Oban"}], keys=["entity"], **options)
    assert [entry["value"] for entry in record["metadata"]] == values


def test_a_model_without_a_trained_head_is_refused(finds_oban):
    with pytest.raises(MetalmError, match="no trained token-classification head"):
        annotate([{"text": "a"}], "out.jsonl", entity_model=f"{finds_oban}/headless")
