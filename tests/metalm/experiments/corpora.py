"""Synthetic corpora whose answer is known."""

import random

import yaml

from tests import tiny

TOPICS = ["ferry", "salt", "gulls", "dawn", "marsh", "keeper", "ledger", "Oban"]


def records(count, seed, informative):
    """A text repeats one word. The topic names that word, or is drawn apart from it."""
    rng = random.Random(seed)
    words = rng.choices(TOPICS, k=count)
    return [
        {
            "text": f" {word}" * 2,
            "topic": word if informative else rng.choice(TOPICS),
            "junk": rng.choice(["the", "and"]),
            "source": ["<script>alert(1)</script>", "[bold]log"][index % 2],
            "timestamp": f"{2019 + index % 3}-04-01",
        }
        for index, word in enumerate(words)
    ]


def experiment_file(folder, model, informative=True, **settings):
    data = {
        "train": tiny.write_jsonl(folder / "train.jsonl", records(1500, 0, informative)),
        "validation": tiny.write_jsonl(folder / "validation.jsonl", records(120, 1, informative)),
        "seq_len": 32,
        "batch_size": 8,
        "metadata": {"keys": ["topic"], "labels": {"topic": "at"}, "prefix_end": "\n"},
    }
    config = {
        "model": {"name_or_path": model, "pretrained": False, "learning_rate": 1e-2},
        "data": data,
        "trainer": {"max_steps": 80, "accelerator": "cpu", "enable_progress_bar": False},
        "curve_points": 4,
    }
    (folder / "experiment.yaml").write_text(yaml.safe_dump(config | settings, sort_keys=False))
    return folder / "experiment.yaml"


def documents_file(folder, model, **settings):
    """An experiment of one short seed, on documents that are all different."""
    validation = [record | {"id": f"doc-{number}"} for number, record in enumerate(tiny.records(30, 1))]
    data = {
        "train": tiny.write_jsonl(folder / "documents.jsonl", tiny.records(60)),
        "validation": tiny.write_jsonl(folder / "held.jsonl", validation),
        "seq_len": 64,
        "batch_size": 4,
        "metadata": {"keys": ["title"]},
    }
    short = {"trainer": {"max_steps": 8, "accelerator": "cpu", "enable_progress_bar": False}, "curve_points": 2}
    return experiment_file(folder, model, **{"data": data, "seeds": [0]} | short | settings)
