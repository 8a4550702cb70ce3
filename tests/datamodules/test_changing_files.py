"""G15: whenever a source changes, a run gives its new content or an error, and the next run is right."""

import contextlib
import json
import os
import random
import shutil
from pathlib import Path

import datasets
import fsspec
import pytest

from datamodules.batches import Kind
from datamodules.read import shards
from datamodules.read.files import SourceFile, Stamp
from datamodules.store import jobs
from metalm import MetalmError, TextToTextDataModule
from tests import tiny, tiny_tasks
from tests.batches import data_module, epoch_chunks

# Just before one of these is called, a file may change. Among them they cover every gap in a preparation.
MOMENTS = [
    (jobs, "divide"),
    (jobs, "building"),
    (shards, "read_file"),
    (jobs, "TokenisedBlock"),
    (jobs, "build_examples"),
]


def trained_on(source, keys=(), **options):
    chunks = epoch_chunks(data_module(source, keys, **{"cache_dir": "cache", "seq_len": 128} | options))
    return [chunk.text(Kind.TEXT) for chunk in chunks]


def lines(texts):
    return "".join(json.dumps({"text": text, "title": "log"}) + "\n" for text in texts)


def write(path, texts):
    """With a fixed modification time, as some archives give."""
    Path(path).write_text(lines(texts))
    os.utime(path, (1e9, 1e9))


class Corpus:
    """A folder of files that change at random, and the texts that it holds."""

    def __init__(self, rng):
        self.rng = rng
        self.files = {}
        self.earlier = []
        Path("corpus").mkdir()
        for _ in range(3):
            self.add()

    @property
    def texts(self):
        return [text for name in sorted(self.files) for text in self.files[name]]

    def drawn(self, count):
        return [f"{self.rng.choice(tiny.WORDS)} {self.rng.randrange(1000)}" for _ in range(count)]

    def put(self, name, texts):
        self.earlier += [(name, self.files[name])] if name in self.files else []
        self.files[name] = texts
        if self.rng.random() < 0.5:
            write(f"corpus/{name}", texts)
        else:
            write("next", texts)
            os.replace("next", f"corpus/{name}")

    def add(self):
        self.put(f"{self.rng.randrange(10**6)}.jsonl", self.drawn(self.rng.randint(4, 16)))

    def change(self):
        name = self.rng.choice(sorted(self.files))
        texts = self.files[name]
        match self.rng.choice(["same size", "same size", "grow", "cut", "add", "remove", "undo", "copy again"]):
            case "same size":
                self.put(name, self.rng.sample(texts, len(texts)))
            case "grow":
                self.put(name, texts + self.drawn(3))
            case "cut":
                self.put(name, texts[: len(texts) // 2 + 1])
            case "remove" if len(self.files) > 1:
                del self.files[name]
                os.remove(f"corpus/{name}")
            case "undo" if self.earlier:
                self.put(*self.rng.choice(self.earlier))
            case "copy again":
                self.put(name, texts)
            case _:
                self.add()


@contextlib.contextmanager
def changing_at(moments, corpus):
    """Change the corpus at these of the moments that come, counted from 0."""
    count = iter(range(10**6))

    def hooked(function):
        def call(*arguments):
            if next(count) in moments:
                corpus.change()
            return function(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, name in MOMENTS:
            patch.setattr(module, name, hooked(getattr(module, name)))
        yield


@pytest.mark.parametrize("seed", range(9))
def test_files_that_change_before_during_or_after_a_preparation_never_give_stale_text(seed, monkeypatch):
    rng = random.Random(seed)
    if seed % 3 == 1:
        monkeypatch.setattr(shards, "PART_BYTES", 150)
    if seed % 3 == 2:
        monkeypatch.setattr(shards, "_FILES_IN_A_GROUP", 2)
    corpus = Corpus(rng)
    for _ in range(6):
        limit = rng.choice([None, None, 12])
        settings = {"keys": rng.choice([[], ["title"]]), "max_documents": limit}
        corpus.change()
        with changing_at(rng.sample(range(16), 2), corpus):
            try:
                assert trained_on("corpus", **settings) == corpus.texts[:limit]
            except MetalmError as error:
                assert "changed while" in str(error) or "missing" in str(error)
        assert trained_on("corpus", **settings) == corpus.texts[:limit]
    # A store that was committed under another content's digest would be found by that content.
    for name, texts in corpus.earlier:
        write(name, texts)
        assert trained_on(name) == texts


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_file_that_is_whole_again_by_the_end_of_its_reading_leaves_no_store_of_its_half(is_remote, tmp_path):
    texts = [f"gull {number}" for number in range(10)]
    source = f"memory://{tmp_path.name}/a.jsonl" if is_remote else "a.jsonl"
    read_file = shards.read_file

    def save(count):
        with fsspec.open(source, "w") as file:
            file.write(lines(texts[:count]))

    def read_while_it_is_copied(*arguments):
        save(4)
        yield from read_file(*arguments)
        save(10)

    save(10)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(MetalmError, match=r"a\.jsonl changed while"):
        patch.setattr(shards, "read_file", read_while_it_is_copied)
        trained_on(source)
    assert trained_on(source) == texts


def test_a_warm_start_opens_no_file(monkeypatch):
    write("a.jsonl", ["salt"])
    trained_on("a.jsonl")
    monkeypatch.delattr(SourceFile, "open")
    monkeypatch.delattr(shards.hashlib, "file_digest")
    assert trained_on("a.jsonl") == ["salt"]


def test_records_are_not_read_again_from_a_file_that_has_changed_since_its_tokens_were_stored():
    write("a.jsonl", ["salt"])
    split = data_module("a.jsonl").pipeline.split("train")
    write("a.jsonl", ["dawn"])
    with pytest.raises(MetalmError, match=r"a\.jsonl changed while"):
        list(split.records())


def test_old_chunks_are_not_laid_over_new_tokens_even_where_no_stamp_shows_the_change(monkeypatch):
    monkeypatch.setattr(SourceFile, "stamp", lambda self: Stamp(0, [1]))
    write("a.jsonl", ["the ferry left at dawn", "rain"])
    trained_on("a.jsonl")
    write("a.jsonl", ["snow", "the pass was shut"])
    shutil.rmtree(next(Path("cache").glob("*-text")))
    trained_on("a.jsonl", ["title"])
    assert trained_on("a.jsonl") == ["snow", "the pass was shut"]


def test_aligned_files_are_other_data_when_either_side_changes():
    def targets(inputs):
        data = TextToTextDataModule(
            inputs, train_target=["a.txt", "b.txt"], tokenizer=tiny_tasks.tokenizer("t5"), validation_fraction=0
        )
        return data.identity()

    Path("a.txt").write_text("salt\n")
    Path("b.txt").write_text("dawn\n")
    first = targets([{"text": "the ferry"}, {"text": "the marsh"}])
    assert targets([{"text": "the marsh"}, {"text": "the ferry"}]) != first
    Path("b.txt").write_text("salt\n")
    assert targets([{"text": "the ferry"}, {"text": "the marsh"}]) != first


def rows_of_the_log():
    for line in Path("log.txt").read_text().splitlines():
        yield {"text": line}


def test_a_generator_whose_late_rows_change_is_not_served_from_the_cache():
    source = datasets.IterableDataset.from_generator(rows_of_the_log)
    for texts in (["salt"] * 120, ["salt"] * 130, ["salt"] * 129 + ["dawn"]):
        Path("log.txt").write_text("\n".join(texts))
        assert trained_on(source) == texts


def test_a_saved_data_set_is_compared_by_what_its_transform_gives():
    datasets.Dataset.from_dict({"text": ["salt"] * 101 + ["?"]}).save_to_disk("saved")
    source = datasets.load_from_disk("saved").with_transform(
        lambda rows: {"text": [text.replace("?", Path("word.txt").read_text()) for text in rows["text"]]}
    )
    for word in ("dawn", "ferry"):
        Path("word.txt").write_text(word)
        assert trained_on(source)[-1] == word


class Endless:
    def __init__(self, seed):
        self.seed = seed

    def __iter__(self):
        rng = random.Random(self.seed)
        while True:
            yield {"text": f"gull {rng.random()}", "unused": random.Random(1)}


def test_rows_without_an_end_are_read_only_up_to_max_documents():
    rng = random.Random(0)
    assert trained_on(Endless(seed=0), max_documents=3) == [f"gull {rng.random()}" for _ in range(3)]


def test_rows_that_differ_on_each_reading_are_refused_and_leave_no_tokens():
    with pytest.raises(MetalmError, match=r"rows changed between one reading and the next\. Seed"):
        trained_on(Endless(seed=None), max_documents=3)
    assert not list(Path("cache").glob("*-text"))
