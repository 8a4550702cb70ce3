"""A small causal run, and ways to watch it."""

import lightning as L
import torch

from metalm import MetadataDataModule
from tests import tiny


def small_data(**settings):
    usual = {"train": tiny.records(), "validation": tiny.records(4, seed=1), "seq_len": 64, "batch_size": 2}
    return MetadataDataModule(**usual | settings)


def weights_of(module):
    return {name: weight.detach().clone() for name, weight in module.named_parameters()}


def changed(before, module):
    return {name for name, weight in module.named_parameters() if not torch.equal(weight, before[name])}


class Seen(L.Callback):
    """Each batch's tokens, each step's rate, and the weights after each batch."""

    def __init__(self):
        self.batches = []
        self.rates = []
        self.weights = []
        self.validations = []
        self.validation_batches = 0

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.batches.append(batch.input_ids.tolist())
        self.weights.append(weights_of(module))

    def on_validation_batch_end(self, *_):
        self.validation_batches += 1

    def on_validation_end(self, trainer, module):
        self.validations.append(trainer.global_step)
