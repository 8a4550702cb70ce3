"""The least module that trains a transformers model, to test the strategy apart from our own modules."""

from typing import NamedTuple

import lightning
import torch
from torch.nn import functional
from torch.utils.data import DataLoader

from lightning_modules import devices
from lightning_modules.optimizers import AdamW


class Info(NamedTuple):
    rows: int


class Batch(NamedTuple):
    tokens: torch.Tensor
    scale: torch.Tensor
    info: Info


def batches(lengths=(8,) * 4, rows=2, scales=(2.0,)):
    generator = torch.Generator().manual_seed(0)
    made = [
        Batch(torch.randint(300, (rows, n), generator=generator), torch.tensor(scales[i % len(scales)]), Info(rows))
        for i, n in enumerate(lengths)
    ]
    return DataLoader(made, batch_size=None, collate_fn=lambda batch: batch)


class PlainLM(lightning.LightningModule):
    def __init__(self, folder, recompute=False, **overrides):
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(folder, **overrides).train()
        self.recompute = recompute

    def setup(self, stage):
        if self.recompute:
            devices.checkpoint_activations(self.model, self.trainer.strategy.root_device)

    def forward(self, batch):
        tokens = batch.tokens
        length = tokens.shape[1]
        mask = torch.full((1, 1, length, length), -1e9, device=tokens.device).triu(1)
        logits = self.model(tokens, attention_mask=mask, use_cache=False).logits
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten()) * batch.scale

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        kind = AdamW if self.device.type == "xla" else torch.optim.AdamW
        # With a smaller epsilon, Adam turns the rounding noise in a gradient of zero into a full step.
        return kind(self.parameters(), lr=1e-2, eps=1e-4)


def plain(folder, data=None, **settings):
    return lambda: (PlainLM(folder, **settings), data or batches())


def is_tied(module):
    return module.model.get_output_embeddings().weight is module.model.get_input_embeddings().weight
