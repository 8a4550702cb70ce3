"""Two real CPU ranks over gloo, with DDP and with FSDP2, against one process."""

import contextlib
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import metalm
from tests import tiny
from tests.distributed.fits import assert_same_end, assert_same_run, fit
from tests.distributed.processes import needs_fsdp, run_jobs

pytestmark = needs_fsdp
both_strategies = pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
VALIDATION = tiny.records(7, seed=1)
# An odd width, so that the shards of some weights are uneven.
ODD_LLAMA = {"intermediate_size": 63}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def cases(folder, gpt2):
    """Each case's model, data and Trainer settings for one process. Two ranks get half of the batch each."""
    llama = tiny.save_causal_lm(folder / "llama", "llama", **ODD_LLAMA)
    data = {
        "train": tiny.write_jsonl(folder / "train.jsonl", tiny.records(9)),
        "validation": tiny.write_jsonl(folder / "validation.jsonl", VALIDATION),
        "batch_size": 4,
    }
    one_row = tiny.write_jsonl(folder / "one.jsonl", [{"text": "the ferry left Oban"}])
    lean = {"name_or_path": llama, "optimizer": "adafactor", "activation_checkpointing": True}
    mixture = {"a": {"source": data["train"], "weight": 3}, "b": {"source": one_row}}
    stages = [{"share": 0.5}, {"share": 0.5, "weights": {"a": 1}, "metadata": {"probability": 0}}]
    return {
        "staged": ({"name_or_path": gpt2}, data | {"train": None, "mixture": mixture, "stages": stages}, {}),
        # A limit this low clips every step.
        "plain": ({"name_or_path": gpt2, "max_grad_norm": 0.01}, data, {}),
        "accumulated": ({"name_or_path": llama}, data | {"batch_size": 2}, {"accumulate_grad_batches": 3}),
        "starved": ({"name_or_path": gpt2}, data | {"train": one_row, "validation": one_row}, {}),
        "lean": (lean, data, {}),
        "muon": ({"name_or_path": llama, "optimizer": "muon"}, data, {}),
        "lora": ({"name_or_path": gpt2, "lora": {"rank": 2}}, data, {}),
    }


@pytest.fixture(scope="module")
def alone(folder, cases):
    with contextlib.chdir(folder):
        return {
            name: fit(model, data | {"cache_dir": "alone"}, trainer | {"accelerator": "cpu"}, save=f"alone-{name}.ckpt")
            for name, (model, data, trainer) in cases.items()
        }


@pytest.fixture(scope="module")
def ranks(folder, cases, alone):
    def job(name, strategy, precision="32-true", **options):
        model, data, trainer = cases[name]
        trainer = trainer | {"accelerator": "cpu", "devices": 2, "strategy": strategy, "precision": precision}
        return partial(
            fit, model=model, data=data | {"batch_size": data["batch_size"] // 2}, trainer=trainer, **options
        )

    jobs = {
        f"{strategy}-{name}": job(name, strategy, save=f"{strategy}-{name}.ckpt", export=f"{strategy}-{name}")
        for strategy in ("ddp", "fsdp")
        for name in cases
    }
    jobs["resumed-plain"] = job("plain", "fsdp", resume="alone-plain.ckpt", then_validate="alone-plain.ckpt")
    jobs["resumed-lean"] = job("lean", "fsdp", resume="fsdp-lean.ckpt")
    jobs["resumed-muon"] = job("muon", "fsdp", resume="alone-muon.ckpt")
    jobs["bf16"] = job("plain", "fsdp", "bf16-mixed")
    # What the doctor advises for the largest models.
    smallest = cases["lora"][0] | {"weights_dtype": "bfloat16", "activation_checkpointing": True}
    jobs["bf16-lora"] = partial(job("lora", "fsdp"), model=smallest)
    return run_jobs(folder, jobs)


@both_strategies
@pytest.mark.parametrize("case", ["plain", "accumulated", "starved", "lean", "muon", "lora"])
def test_two_ranks_give_the_gradient_weights_and_metrics_of_one(ranks, alone, strategy, case):
    first, second = ranks[f"{strategy}-{case}"]
    assert first["backend"] == "gloo" and first["steps"] == second["steps"] == 4
    assert_same_run(first, alone[case])
    assert second["metrics"] == first["metrics"]


@both_strategies
def test_each_validation_example_is_counted_once(ranks, alone, strategy):
    first, second = ranks[f"{strategy}-plain"]
    assert first["validated"] and second["validated"]
    assert sorted(first["validated"] + second["validated"]) == list(range(len(alone["plain"]["validated"])))
    tokens = sum(len(tiny.tokenizer()(record["text"], add_special_tokens=False).input_ids) for record in VALIDATION)
    assert first["metrics"]["val/tokens"] == tokens


@both_strategies
def test_a_rank_with_no_data_keeps_step_with_the_other(ranks, strategy):
    assert sorted(rank["validated"] for rank in ranks[f"{strategy}-starved"]) == [[], [0]]


def test_each_store_is_built_by_one_rank_once(ranks, alone):
    built = [store for results in ranks.values() for rank in results for store in rank["stores_built"]]
    assert built and sorted(built) == sorted(store for result in alone.values() for store in result["stores_built"])
    assert len(built) == len(set(built))


def test_fsdp_holds_half_of_the_weights_on_each_rank_and_keeps_ties(ranks):
    for rank in ranks["fsdp-plain"]:
        assert rank["share_held"] == pytest.approx(0.5, abs=0.01)
        assert rank["tied"] and rank["tied_afterwards"]
    assert [rank["share_held"] for rank in ranks["ddp-plain"]] == [1, 1]


@pytest.mark.parametrize("case", ["plain", "accumulated", "lean", "muon", "lora"])
def test_a_sharded_run_writes_the_checkpoint_of_one_device(folder, ranks, case):
    paths = [folder / f"{name}-{case}.ckpt" for name in ("fsdp", "alone")]
    sharded, single = (torch.load(path, weights_only=True) for path in paths)
    torch.testing.assert_close(sharded["state_dict"], single["state_dict"], atol=1e-4, rtol=0)
    states = [checkpoint["optimizer_states"][0]["state"] for checkpoint in (sharded, single)]
    torch.testing.assert_close(*states, atol=1e-6, rtol=1e-2)
    # Tied weights are stored once. The second rank's generator is the only addition.
    assert paths[0].stat().st_size < paths[1].stat().st_size + 10_000


@pytest.mark.parametrize("case", ["plain", "lean", "muon"])
def test_a_sharded_run_resumes_to_the_end_of_an_unbroken_one(ranks, alone, case):
    assert_same_end(ranks[f"resumed-{case}"][0], alone[case])


def test_a_checkpoint_loads_into_a_module_that_is_already_sharded(folder, ranks, cases):
    module = metalm.CausalLM.load_from_checkpoint(folder / "alone-plain.ckpt")
    data = metalm.MetadataDataModule(**cases["plain"][1], seq_len=32)
    (expected,) = metalm.Trainer(accelerator="cpu", logger=False).validate(module, data, verbose=False)
    result = ranks["resumed-plain"][0]
    assert result["reloaded_metrics"] == pytest.approx(expected, rel=1e-5)
    assert result["reloaded_metrics"]["val/loss"] > result["metrics"]["val/loss"]


@both_strategies
def test_an_export_holds_the_whole_trained_model(folder, ranks, alone, strategy):
    exported = AutoModelForCausalLM.from_pretrained(folder / f"{strategy}-plain", use_kernels=False).state_dict()
    expected = {name.removeprefix("model."): weight for name, weight in alone["plain"]["weights"].items()}
    torch.testing.assert_close(dict(exported), expected, atol=1e-4, rtol=0)


def test_sharded_adapters_are_merged_on_export(folder, ranks, gpt2):
    sharded, whole = (load_file(folder / f"{strategy}-lora/model.safetensors") for strategy in ("fsdp", "ddp"))
    torch.testing.assert_close(sharded, whole, atol=1e-5, rtol=0)
    name = "transformer.h.0.mlp.c_fc.weight"
    assert not torch.equal(sharded[name], load_file(f"{gpt2}/model.safetensors")[name])


def test_a_sharded_run_in_bf16_gathers_bfloat16_and_keeps_float32_weights(ranks, alone):
    first = ranks["bf16"][0]
    assert first["compute_dtype"] == first["weight_dtype"] == "torch.bfloat16"
    assert {weight.dtype for weight in first["weights"].values()} == {torch.float32}
    assert first["metrics"]["val/loss"] == pytest.approx(alone["plain"]["metrics"]["val/loss"], abs=0.01)


def test_adapters_train_over_sharded_bfloat16_weights(ranks, alone):
    first = ranks["bf16-lora"][0]
    assert first["weights"]["model.transformer.wte.weight"].dtype == torch.bfloat16
    assert any(gradient.any() for gradient in first["gradients"].values())
    assert first["metrics"]["val/loss"] == pytest.approx(alone["lora"]["metrics"]["val/loss"], abs=0.02)
