"""What is rehearsed, and how near the CPU's run it must come."""

import pytest
import torch

from tests import tiny, tiny_tasks

PRECISIONS = {"32-true": "torch.float32", "bf16-mixed": "torch.bfloat16", "16-mixed": "torch.float16"}
TASKS = ["causal_lm", *tiny_tasks.TASKS]


def causal(folder, model_type, **config):
    """With an odd vocabulary, as GPT-2 has, and several chunks in a row."""
    folder.mkdir()
    model = tiny.save_causal_lm(folder, model_type, vocab_size=397, initializer_range=0.1, **config)
    splits = {"train": tiny.records(80, max_words=14), "validation": tiny.records(5, seed=1, max_words=14)}
    return {
        "task": ("CausalLM", "MetadataDataModule"),
        "model": {"name_or_path": model},
        "data": splits | {"seq_len": 32, "batch_size": 2},
    }


def of_task(folder, task):
    if task == "causal_lm":
        return causal(folder / task, "llama")
    (folder / task).mkdir()
    case = tiny_tasks.arguments(folder / task, task, batch_size=2)
    if task == "text_to_text":  # T5 is refused in fp16.
        case["model"] = {"name_or_path": tiny_tasks.save_model(folder / "bart", task, "bart", init_std=0.1)}
    return case


def assert_near(result, reference, precision):
    tolerance = {"32-true": 1e-4, "bf16-mixed": 0.05, "16-mixed": 0.01}[precision]
    ours, theirs = (torch.cat([part.flatten() for part in run["gradients"].values()]) for run in (result, reference))
    assert (ours - theirs).norm() < tolerance * theirs.norm()
    assert result["metrics"]["val/loss"] == pytest.approx(reference["metrics"]["val/loss"], rel=tolerance)
