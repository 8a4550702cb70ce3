"""Fits with CUDA graphs and without, for `run_jobs`. They work on a real GPU too."""

import contextlib
import copy
import os
from unittest import mock

import lightning
import torch

import metalm
from lightning_modules import graphs, loss
from metalm.accelerators.common import map_tensors
from tests.cuda.jobs import NoWaits, simulating, tracing
from tests.distributed.fits import QUIET

STEPS = 8


class Regularised(metalm.CausalLM):
    def extra_loss(self, batch):
        return self.global_step * self.hidden_states(batch).float().square().mean()


class Observer(lightning.Callback):
    """Reads what a user's callback may, and makes the named changes, each before a step of its own."""

    def __init__(self, change, save, keeps):
        self.change, self.save, self.keeps = change, save, keeps
        self.seen = {"losses": [], "before clipping": [], "after clipping": [], "logged": {}, "tf32": set()}

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        assert copy.deepcopy(module.cuda_graphs).replays == 0  # A callback may copy the module.
        layers = list(module.model.modules())
        if (self.change, trainer.global_step) == ("settings", 2):
            module.model.get_input_embeddings().requires_grad_(False)
        if (self.change, trainer.global_step) == ("settings", 4):
            next(layer for layer in layers if isinstance(layer, torch.nn.Dropout)).p = 0.5
        if (self.change, trainer.global_step) == ("hook", 3):
            layers[-2].register_forward_hook(lambda layer, inputs, output: output * (1 + trainer.global_step))
        if (self.change, trainer.global_step) == ("settings", 6):
            trainer.optimizers[0].param_groups[0]["weight_decay"] = 5.0

    def on_before_backward(self, trainer, module, loss):
        self.loss = loss if self.keeps else loss.detach()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen["before clipping"].append(_norm(module))
        self.seen["tf32"].add(("training", torch.backends.cuda.matmul.allow_tf32))

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen["losses"].append(outputs["loss"])
        self.seen["after clipping"].append(_norm(module))
        self.seen["reason"] = module.cuda_graphs.reason
        self.seen["graphs"] = len(module.cuda_graphs._graphs)
        self.seen["logged"] |= {name: value for name, value in trainer.callback_metrics.items() if "loss" in name}
        if self.save and trainer.global_step == 3:
            trainer.save_checkpoint(self.save)

    def on_validation_batch_start(self, *_):
        self.seen["tf32"].add(("validation", torch.backends.cuda.matmul.allow_tf32))


def _norm(module):
    return torch.nn.utils.get_total_norm([weight.grad for weight in module.parameters() if weight.grad is not None])


@contextlib.contextmanager
def _faulty(fault):
    """Break the loss as code that is unfit for a graph would. Its eager result stays right."""
    plain = loss.score_plain
    calls = []

    def score(logits, bias, targets, rule):
        calls.append(targets.clone())
        capturing = torch.cuda.is_current_stream_capturing()
        if fault == "reads":
            targets.sum().item()
        if fault == "voids" and capturing:
            torch.cuda.synchronize()
        if fault == "memory" and capturing:
            raise torch.OutOfMemoryError
        return plain(logits, bias, calls[0] if fault == "stale" and capturing else targets, rule)

    with mock.patch.object(loss, "score_plain", score if fault else plain):
        yield


def train(task, model, data, trainer, on=True, card=None, change=None, fault=None, extra=False, save=None, resume=None):
    """Eight steps with two validations. Gives all that a user could see of them, and how the graphs fared."""
    lightning.seed_everything(0, verbose=False)
    settings = {"learning_rate": 1e-2, "warmup_steps": 2, "max_grad_norm": 0.5}
    module = (Regularised if extra else metalm.CausalLM)(**settings | model)
    observer = Observer(change, save, keeps=fault == "keeps")
    options = QUIET | {"accelerator": "gpu", "devices": 1, "max_steps": STEPS, "deterministic": True}
    watches = [] if save or fault or change or "strategy" in trainer else [NoWaits()]
    switch = mock.patch.dict(os.environ, METALM_CUDA_GRAPHS=str(int(on)))
    compiling = tracing() if card and model.get("compile") else contextlib.nullcontext()
    with switch, simulating(card), compiling, _faulty(fault):
        every = {"val_check_interval": 4, "check_val_every_n_epoch": None}
        runner = metalm.Trainer(**options | every | trainer, callbacks=[observer, *watches])
        runner.fit(module, metalm.MetadataDataModule(**data, cache_dir="cache"), ckpt_path=resume)
    torch.use_deterministic_algorithms(False)
    seen = observer.seen
    outcome = {
        "weights": module.state_dict(),
        "optimizer": runner.optimizers[0].state_dict()["state"],
        "draws": [torch.rand(4), torch.rand(4, device="cuda")],
        "logged": seen["logged"],
        **{name: torch.stack(seen[name]) for name in ("losses", "before clipping", "after clipping")},
    }
    return {
        "outcome": map_tensors(outcome, torch.Tensor.cpu),
        "reason": seen["reason"],
        "graphs": seen["graphs"],
        "replays": module.cuda_graphs.replays,
        "attention": module.runner.path,
        "tf32": [sorted(seen["tf32"]), torch.get_float32_matmul_precision()],
    }


def compile_three_runs(task, model, data, trainer):
    """The second has wider rows. Gives, for each, the types of the token counts in what it has compiled."""
    counts = []
    with simulating("A100"), tracing(inputs := []):
        for seq_len in (32, 48, 32):
            rows = metalm.MetadataDataModule(**data | {"seq_len": seq_len}, cache_dir="cache")
            runner = metalm.Trainer(**QUIET | trainer, max_steps=2, limit_val_batches=0)
            runner.fit(metalm.CausalLM(**model, compile=True), rows)
            counts.append([type(shape[1]).__name__ for shape in inputs if len(shape) == 3])
            inputs.clear()
    return [sorted(set(names)) for names in counts]


def replay_a_python_number():
    """What a graph gives for a new input, when the function's Python has since changed its mind."""
    factor = 2
    total = torch.zeros(1, device="cuda")

    def function(numbers):
        total.add_(1)
        return [numbers * factor]

    graph = graphs.Graph(function, [torch.tensor([1.0, 2.0]).cuda()], [total], None)
    after_check = total.item()
    factor = 3
    return after_check, graph([torch.tensor([5.0, 6.0]).cuda()])[0].tolist(), total.item()
