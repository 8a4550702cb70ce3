"""The runs in which CUDA graphs must give the eager result to the bit, on a simulated GPU or a real one."""

from functools import partial

import torch

from tests.cuda import cases, graph_jobs

BF16 = {"precision": "bf16-mixed"}
# Each run's model, its settings, the Trainer's, and the job's.
REPLAYED = {
    "float32": ("short", {}, {}, {}),
    "muon": ("llama", {"optimizer": "muon"}, BF16, {}),
    "accumulated": ("llama", {}, BF16 | {"accumulate_grad_batches": 3}, {}),
    "dropout": ("gpt2", {}, BF16, {}),
    "lora": ("llama", {"lora": {"rank": 2}}, BF16, {}),
    "compiled": ("llama", {"compile": True}, BF16, {}),
    "whole rows": ("full", {}, BF16, {}),
    "changed": ("gpt2", {}, BF16, {"change": "settings"}),
}
# The same, and the reason that is given.
EAGER = {
    "extra_loss": ("llama", {}, BF16, {"extra": True}, "its own extra_loss"),
    "hook": ("gpt2", {}, BF16, {"change": "hook"}, "has hooks"),
    "kept loss": ("gpt2", {}, BF16, {"change": "settings", "fault": "keeps"}, "without `detach`"),
    "fp16": ("llama", {}, {"precision": "16-mixed"}, {}, "for bf16 and float32"),
    "reads": ("gpt2", {}, BF16, {"fault": "reads"}, "reads values back"),
    "stale": ("gpt2", {}, BF16, {"fault": "stale"}, "did not give the eager result"),
    "voids": ("gpt2", {}, BF16, {"fault": "voids"}, "could not capture"),
    "memory": ("gpt2", {}, BF16, {"fault": "memory"}, "no memory"),
}


def models(folder):
    llama = cases.causal(folder / "llama", "llama")
    gpt2 = cases.causal(folder / "gpt2", "gpt2", attn_pdrop=0.1, embd_pdrop=0.1, resid_pdrop=0.1)
    # No two of these fit in a row.
    long = [{"text": " the" * (20 + number % 9), "n": number} for number in range(40)]
    # Over a dozen of these do.
    short = [{"text": " the" * (1 + number % 3), "n": number} for number in range(300)]
    return {
        "llama": llama,
        "gpt2": gpt2,
        "full": llama | {"data": llama["data"] | {"train": long}},
        "short": llama | {"data": llama["data"] | {"train": short, "seq_len": 64}},
    }


def plan(arguments, names, card=None):
    """Two jobs for each name, with graphs allowed and forbidden."""
    planned = {}
    for name in names:
        model, settings, trainer, options = (REPLAYED | EAGER)[name][:4]
        case = arguments[model] | {"model": arguments[model]["model"] | settings}
        job = partial(graph_jobs.train, **case, trainer=trainer, card=card, **options)
        planned |= {name: job, _reference(name): partial(job, on=False, fault=None)}
    return planned


def _reference(name):
    """A fault leaves the eager result as it is, so those runs share one."""
    options = (REPLAYED | EAGER)[name][3]
    if "fault" in options:
        name = "changed" if "change" in options else "dropout"
    return f"{name}, off"


def assert_as_without_graphs(ran, name):
    result, eager = ran[name], ran[_reference(name)]
    assert eager["replays"] == 0
    torch.testing.assert_close(result["outcome"], eager["outcome"], atol=0, rtol=0)
    if name in EAGER:
        assert EAGER[name][4] in result["reason"]
    else:
        batches = REPLAYED[name][2].get("accumulate_grad_batches", 1)
        assert (result["reason"], result["replays"]) == (None, graph_jobs.STEPS * (batches + 1))
