"""Which files a folder or a glob gives: each once, and all but those that are plainly another split's."""

import json
import os
import shutil
from pathlib import Path

import datasets
import fsspec
import pytest

from datamodules.errors import MetalmError
from metalm import TextToTextDataModule
from tests import tiny_tasks
from tests.batches import data_module
from tests.datamodules.read.reading import save, texts


def corpus(names):
    for name in names.split():
        save(f"corpus/{name}", json.dumps({"text": name}) if name.endswith("jsonl") else name)
    return "corpus"


@pytest.mark.parametrize(
    ("training", "others"),
    [
        ("eval-harness.jsonl license.jsonl sea-test-log.jsonl sha256.md _success-stories.jsonl", ""),
        ("dev-diary.jsonl poems.jsonl", "test.jsonl"),
        ("copying.txt notice.txt train-times.txt", "README.md NOTICE"),
        ("extra.jsonl train.jsonl", "dev.jsonl test.jsonl"),
        ("train-00000-of-00001-9f86d081884c7d65.jsonl", "test-00000-of-00001-60303ae22b998861.jsonl"),
        ("c4-train.00000-of-00002.jsonl c4-train.00001-of-00002.jsonl", "c4-validation.00000-of-00001.jsonl"),
        ("train.jsonl", "dev_matched.jsonl test_matched.jsonl"),
        ("train-v1.1.jsonl", "dev-v1.1.jsonl test_set.jsonl"),
        ("split=train/0.jsonl", "split=test/0.jsonl"),
        ("train/dev-diary.jsonl", "val/poems.jsonl"),
        ("train.jsonl", "dev.jsonl labels.txt stats.json sample_submission.csv"),
        ("training/a.txt", "testing/a.txt"),
        ("install.md testing.md", ""),
        ("more.txt train.txt", "test.txt"),
        ("en/train-00000-of-00001.jsonl", "en/test-00000-of-00001.jsonl en/unsupervised-00000-of-00002.jsonl"),
        ("a/train-00000-of-00001.jsonl b/news-00000-of-00001.jsonl", "a/test-00000-of-00001.jsonl"),
        ("a.md b.md c.md training.md unit-test-guide.md", ""),
    ],
)
def test_only_a_file_that_is_plainly_another_splits_is_left_out(training, others):
    assert sorted(texts(corpus(f"{training} {others}"))) == sorted(training.split())


@pytest.mark.parametrize(("plain", "doubtful"), [("train.jsonl", "test-hard.jsonl"), ("a.jsonl", "a_test.jsonl")])
def test_a_name_that_may_be_a_splits_stops_the_run_unless_it_is_named_for_one(plain, doubtful):
    with pytest.raises(MetalmError, match=f"{doubtful} may be test data or training data. Name it in data.test"):
        texts(corpus(f"{plain} {doubtful}"))
    assert texts("corpus", excluded=[(f"corpus/{doubtful}", "test")]) == [plain]


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize(
    "names", ["train.jsonl test_easy.jsonl test_fair.jsonl test_hard.jsonl", "train_noisy.jsonl test_clean.jsonl"]
)
def test_splits_with_names_of_their_own_are_not_read_as_one(names, split):
    with pytest.raises(MetalmError, match="may be test data or training data"):
        texts(corpus(names), split=split)


def test_a_saved_data_set_gives_neither_its_other_splits_nor_what_map_left_in_it():
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test", "unsupervised")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda row: {"text": row["text"].upper()})
    assert list(Path("saved/train").glob("cache-*.arrow"))
    assert texts("saved") == ["train"]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_glob_reads_the_folders_that_it_matches_as_folders(is_remote, tmp_path):
    root = corpus("a.jsonl b/c/train.jsonl b/c/test.jsonl images/map.png z.jsonl")
    if is_remote:
        root = f"memory://{tmp_path.name}"
        fsspec.filesystem("memory").put("corpus", root, recursive=True)
    assert texts(f"{root}/*") == ["a.jsonl", "b/c/train.jsonl", "z.jsonl"]
    assert texts(f"{root}/**") == ["a.jsonl", "b/c/test.jsonl", "b/c/train.jsonl", "images/map.png", "z.jsonl"]


@pytest.mark.parametrize("source", ["corpus", "corpus/", "corpus/*", "corpus/**", "corpus/**/*.jsonl", "**/v?/*"])
def test_each_file_is_read_once_whatever_the_links(source):
    corpus("v1/a.jsonl v2/b.jsonl")
    links = {
        "latest": "v2",
        "v1/up": "..",
        "v2/up": "..",
        "v1/next": "../v2",
        "v2/last": "../v1",
        "v1/c.jsonl": "a.jsonl",
    }
    for link, target in links.items():
        os.symlink(target, f"corpus/{link}")
    os.link("corpus/v2/b.jsonl", "corpus/v2/hard.jsonl")
    assert sorted(texts(source)) == ["v1/a.jsonl", "v2/b.jsonl"]


def test_a_link_leads_out_of_the_folder_but_not_above_it():
    corpus("a.jsonl")
    save("elsewhere/b.txt", "linked")
    save("beside.txt", "not linked")
    os.symlink("../elsewhere", "corpus/more")
    os.symlink("..", "corpus/above")
    assert texts("corpus") == texts("corpus/*") == texts("corpus/**") == ["a.jsonl", "linked"]


def test_a_link_that_is_named_for_a_split_takes_its_file_out_of_training():
    corpus("raw/1/a.jsonl raw/2/a.jsonl")
    os.symlink("raw/2", "corpus/test")
    assert texts("corpus") == ["raw/1/a.jsonl"]
    assert texts("corpus", split="test") == ["raw/2/a.jsonl"]


@pytest.mark.parametrize("cache_dir", ["corpus/cache", "corpus"])
def test_a_cache_in_the_corpus_is_not_data(cache_dir):
    running = data_module(corpus("a.jsonl"), cache_dir=cache_dir)
    running.setup()
    assert texts("corpus") == texts("corpus/*") == texts("corpus/**") == ["a.jsonl"]


@pytest.mark.parametrize("source", ["corpus", "corpus/*.jsonl", ["corpus/0.jsonl", "corpus/1.jsonl", "corpus/2.jsonl"]])
def test_a_file_that_is_named_for_validation_or_test_is_left_out_by_any_path(source):
    corpus("0.jsonl 1.jsonl 2.jsonl")
    os.symlink("corpus/1.jsonl", "held.jsonl")
    excluded = [("held.jsonl", "validation"), ([Path("corpus/2.jsonl").absolute(), "not-yet-there.jsonl"], "test")]
    assert texts(source, excluded=[*excluded, ([{"text": "rows"}], "test"), ("owner/name", "test")]) == ["0.jsonl"]


def test_a_remote_file_that_is_named_for_validation_is_left_out(tmp_path):
    root = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(corpus("0.jsonl 1.jsonl"), root, recursive=True)
    assert texts(root, excluded=[(f"{root}/1.jsonl", "validation")]) == ["0.jsonl"]


def test_files_of_one_name_in_two_archives_are_not_the_same_file():
    corpus("0.jsonl 1.jsonl")
    for name in ("train", "validation"):
        shutil.make_archive(name, "zip", ".", "corpus")
    excluded = [("zip://corpus/1.jsonl::validation.zip", "validation")]
    assert texts("zip://corpus/*::train.zip", excluded=excluded) == ["0.jsonl", "1.jsonl"]
    assert texts("zip://corpus/*::validation.zip", excluded=excluded) == ["0.jsonl"]
    assert len(data_module("zip://corpus/*::train.zip").pipeline.split("train")) == 2


def test_the_very_same_source_is_kept_and_one_that_would_be_emptied_is_refused():
    corpus("0.jsonl 1.jsonl")
    assert texts("corpus", excluded=[("./corpus/", "validation")]) == ["0.jsonl", "1.jsonl"]
    assert texts("corpus", excluded=[("corpus", "validation"), ("corpus/1.jsonl", "test")]) == ["0.jsonl"]
    with pytest.raises(MetalmError, match=r"all of its files are validation data too.*data\.validation"):
        texts("corpus/0.jsonl", excluded=[("corpus", "validation")])


def test_both_sides_of_aligned_files_leave_out_those_of_validation():
    corpus("en/0.txt en/1.txt de/0.txt de/1.txt")
    sides = {"train": "corpus/en", "train_target": "corpus/de"}
    sides |= {"validation": "corpus/en/1.txt", "validation_target": "corpus/de/1.txt"}
    data = TextToTextDataModule(**sides, tokenizer=tiny_tasks.tokenizer("t5"))
    records = data.pipeline.split("train").records()
    assert [list(record.fields.values()) for record in records] == [["en/0.txt", "de/0.txt"]]
