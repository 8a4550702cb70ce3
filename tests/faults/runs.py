"""A small run with everything that makes resuming hard: shuffling, packing, dropout, accumulation and a cooldown."""

import os
import signal
from pathlib import Path

import lightning as L
import torch

import metalm
from tests import tiny

STEPS = 14  # Into the third epoch.
DROPOUT = {"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1}


def causal_lm(**settings):
    config = {"model_type": "gpt2"} | tiny.CONFIGS["gpt2"] | DROPOUT | {"n_layer": 1}
    return metalm.CausalLM(**{"config": config, "learning_rate": 1e-2} | settings)


def documents(**settings):
    metadata = metalm.MetadataConfig(keys=["title", "source"], probability=0.7, cooldown=0.3)
    defaults = {"train": tiny.records(14), "validation": tiny.records(4, seed=1), "metadata": metadata}
    return metalm.MetadataDataModule(
        **defaults | {"tokenizer": tiny.tokenizer(), "seq_len": 64, "batch_size": 2} | settings
    )


def trainer(*callbacks, **settings):
    defaults = {"run_name": "run", "max_steps": STEPS, "accumulate_grad_batches": 2, "log_every_n_steps": 1}
    if "val_check_interval" not in settings:
        defaults["check_val_every_n_epoch"] = 1  # These tests stop runs around the validation that ends an epoch.
    quiet = {"accelerator": "cpu", "enable_progress_bar": False}
    return metalm.Trainer(callbacks=list(callbacks), **quiet | defaults | settings)


def fit(*callbacks, model=causal_lm, data=documents, seed=0, ckpt_path=None, **settings):
    """Returns the module. A resumed run is given another `seed`, so that only the checkpoint can make it agree."""
    torch.manual_seed(seed)
    module = model()
    trainer(*callbacks, **settings).fit(module, data(), ckpt_path=ckpt_path)
    return module


def assert_same_weights(module, expected):
    weights = [item if isinstance(item, dict) else item.state_dict() for item in (module, expected)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def saved(folder="runs/run"):
    return sorted(path.name for path in Path(folder, "checkpoints").iterdir())


def load(name, folder="runs/run"):
    name = f"step-{name:08d}.ckpt" if isinstance(name, int) else name
    return torch.load(Path(folder, "checkpoints", name), weights_only=True)


class At(L.Callback):
    """Calls `action(trainer)` once, after the backward pass of a step's first batch. Steps count from 1."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_after_backward(self, trainer, module):
        if trainer.global_step + 1 == self.step:
            self.step = None
            self.action(trainer)


class Crash(Exception):
    pass


def crash(trainer):
    raise Crash


def interrupt(trainer):
    os.kill(os.getpid(), signal.SIGINT)


def terminate(trainer):
    os.kill(os.getpid(), signal.SIGTERM)


class Diary(L.Callback):
    """What a run did, kept across resumes."""

    def __init__(self):
        self.rates, self.validations, self.batches = [], [], []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch.input_ids.tolist())

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def on_validation_end(self, trainer, module):
        self.validations.append((trainer.global_step, trainer.callback_metrics["val/loss"].item()))

    def state_dict(self):
        return {name: getattr(self, name) for name in ("rates", "validations", "batches")}

    def load_state_dict(self, state):
        vars(self).update(state)
