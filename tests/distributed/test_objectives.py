"""Conversations, span corruption, several labels and frozen weights on two CPU ranks, against one."""

import contextlib
from functools import partial

import pytest
import torch

from tests import tiny, tiny_chat, tiny_tasks
from tests.distributed.fits import assert_same_end, fit
from tests.distributed.processes import needs_fsdp, run_jobs

pytestmark = [needs_fsdp, pytest.mark.slow]
STRATEGIES = {
    "chat": "ddp",
    "span corruption": "ddp",
    "several labels": "ddp",
    "quantised": "ddp",
    "adapters alone": "fsdp",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("objectives")


@pytest.fixture(scope="module")
def cases(folder, gpt2):
    def files(name, records):
        splits = {"train": records[:-5], "validation": records[-5:]}
        return {split: tiny.write_jsonl(folder / f"{name}-{split}.jsonl", part) for split, part in splits.items()}

    documents = files("documents", tiny_tasks.examples(40, max_words=40))
    return {
        "chat": {
            "task": ("CausalLM", "ChatDataModule"),
            "model": {"name_or_path": tiny_chat.save_model(folder / "chat")},
            "data": files("chats", tiny_chat.conversations(60)) | {"seq_len": 192, "metadata": {"keys": ["source"]}},
        },
        "span corruption": {
            "task": ("Seq2SeqLM", "SpanCorruptionDataModule"),
            "model": {"name_or_path": tiny_tasks.save_t5_with_sentinels(folder / "t5")},
            "data": documents,
        },
        "several labels": tiny_tasks.arguments(folder, "classification", label_field="tags", multi_label=True),
        "quantised": {"model": {"name_or_path": gpt2, "lora": {"rank": 2}, "weights_dtype": "int8"}, "data": documents},
        "adapters alone": {
            "model": {"name_or_path": gpt2, "lora": {"rank": 2}, "save_frozen_weights": False},
            "data": documents,
        },
    }


def job(case, devices, strategy="auto", **options):
    trainer = {"accelerator": "cpu", "devices": devices, "strategy": strategy}
    return partial(fit, **case | {"data": case["data"] | {"batch_size": 4 // devices}}, trainer=trainer, **options)


@pytest.fixture(scope="module")
def ran(folder, cases):
    jobs = {name: job(cases[name], 2, strategy, save=f"{name}.ckpt") for name, strategy in STRATEGIES.items()}
    jobs["resumed"] = job(cases["adapters alone"], 2, "fsdp", resume="adapters alone.ckpt")
    return run_jobs(folder, jobs)


@pytest.mark.parametrize("name", STRATEGIES)
def test_two_ranks_train_and_score_as_one_does(folder, cases, ran, name):
    with contextlib.chdir(folder):
        tiny_tasks.assert_same_fit(ran[name][0], job(cases[name], 1)())


def test_a_sharded_run_resumes_from_its_adapters_alone(folder, ran):
    saved = torch.load(folder / "adapters alone.ckpt", weights_only=True)["state_dict"]
    assert saved and all(".lora_" in name for name in saved)
    assert_same_end(ran["resumed"][0], ran["adapters alone"][0])
