"""See what an experiment's runs train on."""

import lightning as L
import torch

from datamodules.batches import Kind


class Watch(L.Callback):
    runs, stop_at = [], None

    def on_train_start(self, trainer, module):
        self.runs.append({"weights": torch.nn.utils.parameters_to_vector(module.parameters()).tolist(), "text": []})

    def on_train_batch_start(self, trainer, module, batch, index):
        if (len(self.runs), trainer.global_step) == self.stop_at:
            raise RuntimeError("stopped")
        self.runs[-1]["text"].append(batch.input_ids[batch.kinds == Kind.TEXT].tolist())

    @classmethod
    def steps(cls):
        return [len(run["text"]) for run in cls.runs]


def final_checkpoint(folder):
    return max((folder / "checkpoints").glob("step-*.ckpt"))


def final_weights(folder):
    return torch.load(final_checkpoint(folder), weights_only=True)["state_dict"]
