"""A run on three ranks is killed while it saves its shards. Two ranks carry it on, and so does one process."""

import contextlib
import os
import pickle
import shutil
import signal
import threading
from functools import partial
from unittest import mock

import lightning
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemWriter
from transformers import AutoModelForCausalLM

import metalm
from callbacks.checkpointing.folder import CheckpointFolder
from lightning_modules.saving.checkpoint import read_checkpoint
from metalm.cli.main import main
from tests import tiny
from tests.distributed.fits import assert_same_end, fit
from tests.distributed.processes import needs_fsdp, run_jobs

pytestmark = [needs_fsdp, pytest.mark.slow]
ROWS = 6


def named_run(model, data, name, devices, sharded=True, also=(), **options):
    """It saves after each step, and validates after the second and the fourth."""

    def make_trainer(callbacks, **settings):
        saving = metalm.Checkpoints(every_n_steps=1, keep_last=1, sharded=sharded)
        own = {"enable_checkpointing": True, "run_name": name, "val_check_interval": 2}
        return metalm.Trainer(**settings | own, callbacks=[*callbacks, *also, saving])

    trainer = {"accelerator": "cpu", "devices": devices, "strategy": "fsdp" if devices > 1 else "auto"}
    data = data | {"batch_size": ROWS // devices}
    return fit(model, data, trainer, make_trainer=make_trainer, deferred=devices > 1, **options)


class _Stepped(lightning.Callback):
    """Lets the write of a step wait for the next step to have changed the weights."""

    def __init__(self):
        self.events = {step: threading.Event() for step in range(1, 5)}

    def on_train_batch_end(self, trainer, *_):
        self.events[trainer.global_step].set()


def killed_run(**arguments):
    """Each write waits for the next step. All ranks die when the third has its shards on the disk, and no index."""
    stepped, steps = _Stepped(), iter(range(1, 5))
    write, finish = FileSystemWriter.write_data, FileSystemWriter.finish

    def write_late(writer, *given):
        writer.step = next(steps)
        assert stepped.events[writer.step + 1].wait(120), "Training waited for the write."
        return write(writer, *given)

    def finish_or_die(writer, *given, **options):
        finish(writer, *given, **options)
        if writer.step == 3:
            os.killpg(0, signal.SIGKILL)  # `launch` gave these ranks a process group of their own.

    with mock.patch.multiple(FileSystemWriter, write_data=write_late, finish=finish_or_die):
        named_run(**arguments, also=[stepped])


def run_on_a_full_disk(**arguments):
    """The error. Only the second rank's disk is full."""
    write = FileSystemWriter.write_data

    def write_or_fail(writer, *given):
        if torch.distributed.get_rank() == 1:
            raise OSError(28, "No space left on device")
        return write(writer, *given)

    with mock.patch.object(FileSystemWriter, "write_data", write_or_fail), pytest.raises(metalm.MetalmError) as error:
        named_run(**arguments)
    return str(error.value)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shards")


@pytest.fixture(scope="module")
def arguments(folder):
    """The files are in bfloat16, as those of large models are. An odd width makes some shards uneven."""
    llama = tiny.save_causal_lm(folder / "llama", "llama", intermediate_size=61, tie_word_embeddings=True)
    AutoModelForCausalLM.from_pretrained(llama, dtype=torch.bfloat16, use_kernels=False).save_pretrained(llama)
    data = {
        "train": tiny.write_jsonl(folder / "train.jsonl", tiny.records(30)),
        "validation": tiny.write_jsonl(folder / "validation.jsonl", tiny.records(7, seed=1)),
    }
    return {"model": {"name_or_path": llama}, "data": data}


@pytest.fixture(scope="module")
def variants(arguments):
    lora = {"lora": {"rank": 2}, "save_frozen_weights": False}
    changes = {"plain": {}, "adafactor": {"optimizer": "adafactor"}, "lora": lora}
    return {name: arguments | {"model": arguments["model"] | change} for name, change in changes.items()}


@pytest.fixture(scope="module")
def alone(folder, variants):
    with contextlib.chdir(folder):
        return {
            name: named_run(**variant, name=f"alone-{name}", devices=1, sharded=False, save=f"{name}.ckpt")
            for name, variant in variants.items()
        }


@pytest.fixture(scope="module")
def killed(folder, arguments):
    run_jobs(folder, {"killed": partial(killed_run, **arguments, name="killed", devices=3)}, status=-signal.SIGKILL)
    return folder / "runs/killed"


@pytest.fixture(scope="module")
def ranks(folder, arguments, variants, killed, alone):
    for name in ("resumed", "full"):
        shutil.copytree(killed, folder / "runs" / name)
    two = partial(named_run, devices=2)
    jobs = {
        "resumed": partial(two, **arguments, name="resumed"),
        "adafactor": partial(two, **variants["adafactor"], name="adafactor", resume="adafactor.ckpt"),
        "lora": partial(two, **variants["lora"], name="lora", resume="lora.ckpt"),
        "full": partial(run_on_a_full_disk, **arguments, name="full", devices=2),
    }
    return run_jobs(folder, jobs)


def names(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def test_a_kill_during_a_save_leaves_the_checkpoint_before_it_as_it_was_at_its_step(folder, killed, alone):
    assert names(killed) == ["best.ckpt", "step-00000002.ckpt", "step-00000003.ckpt"]
    assert CheckpointFolder(str(killed)).newest_whole() == (2, {})
    single = read_checkpoint(folder / "plain.ckpt")
    for name in ("best.ckpt", "step-00000002.ckpt"):
        sharded = read_checkpoint(killed / "checkpoints" / name)
        torch.testing.assert_close(sharded["state_dict"], single["state_dict"], atol=1e-4, rtol=0)
        states = [checkpoint["optimizer_states"][0]["state"] for checkpoint in (sharded, single)]
        torch.testing.assert_close(*states, atol=1e-6, rtol=1e-2)
    assert len(list(killed.glob("checkpoints/step-00000002.ckpt/*/*.distcp"))) == 3


def test_another_number_of_ranks_carries_the_run_on_and_tidies_its_folder(folder, ranks, alone):
    assert_same_end(ranks["resumed"][0], alone["plain"])
    assert names(folder / "runs/resumed") == ["best.ckpt", "step-00000004.ckpt"]
    best = folder / "runs/resumed/checkpoints/best.ckpt"
    assert len(list(best.iterdir())) == 2 and read_checkpoint(best)["global_step"] == 4


def test_one_process_carries_the_run_on_with_single_files(folder, killed, arguments, alone):
    shutil.copytree(killed, "runs/one")
    assert_same_end(named_run(**arguments, name="one", devices=1, sharded=False), alone["plain"])
    assert os.path.isfile("runs/one/checkpoints/step-00000004.ckpt")
    assert read_checkpoint("runs/one/checkpoints/best.ckpt")["global_step"] == 4


@pytest.mark.parametrize("name", ["adafactor", "lora"])
def test_ranks_carry_on_from_a_single_file_and_their_shards_load_as_a_module(folder, ranks, alone, name):
    assert_same_end(ranks[name][0], alone[name])
    module = metalm.CausalLM.load_from_checkpoint(folder / f"runs/{name}/checkpoints/step-00000004.ckpt")
    torch.testing.assert_close(dict(module.state_dict()), ranks[name][0]["weights"], atol=0, rtol=0)


def test_metalm_export_reads_shards(folder, ranks):
    main(["export", str(folder / "runs/resumed/checkpoints/step-00000004.ckpt"), "export"])
    exported = load_file("export/model.safetensors")
    trained = ranks["resumed"][0]["weights"]
    assert exported and all(torch.equal(weight, trained[f"model.{name}"]) for name, weight in exported.items())


def test_a_write_that_fails_on_one_rank_stops_all_and_keeps_the_earlier_checkpoint(folder, ranks):
    assert [("No space left" in error and "intact" in error) for error in ranks["full"]] == [True, True]
    assert CheckpointFolder(str(folder / "runs/full")).newest_whole() == (2, {})


@pytest.mark.parametrize(
    ("pattern", "content", "damage"),
    [
        ("__1_0.distcp", b"short", "a shard is cut short"),
        ("__2_0.distcp", None, "__2_0.distcp is missing"),
        (".metadata", pickle.dumps(print), "it names builtins.print"),
    ],
)
def test_damaged_shards_are_named_and_never_unpickled(killed, pattern, content, damage):
    checkpoint = shutil.copytree(killed, "run") + "/checkpoints/step-00000002.ckpt"
    (shards,) = (name for name in os.listdir(checkpoint) if name.startswith("shards-"))
    os.remove(f"{checkpoint}/{shards}/{pattern}")
    if content is not None:
        with open(f"{checkpoint}/{shards}/{pattern}", "wb") as file:
            file.write(content)
    assert damage in CheckpointFolder("run").newest_whole()[1][2]
    with pytest.raises(metalm.MetalmError, match=damage):
        metalm.CausalLM.load_from_checkpoint(checkpoint)


def test_shards_are_refused_without_fsdp(arguments):
    with pytest.raises(metalm.MetalmError, match="strategy=fsdp"):
        named_run(**arguments, name="one", devices=1)
