"""Runs on a GPU, for `run_jobs`. Without `card`, they work on a real one too."""

import contextlib
import signal
import warnings
from functools import partial
from unittest import mock

import lightning
import torch
import torch._functorch.config

import metalm
from lightning_modules import loss
from lightning_modules.attention import gpu
from tests import tiny_tasks
from tests.distributed.fits import QUIET, fit


class NoWaits(lightning.Callback):
    """Fail if the host waits for the device in any step but the first, which has trials, and the last, which logs."""

    def __init__(self):
        self.batches = 0

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        first = 1 if trainer.world_size == 1 else 2  # DDP itself waits once, to regroup its buckets.
        watches = first <= trainer.global_step < trainer.max_steps - 1
        self.batches += watches
        torch.cuda.set_sync_debug_mode("error" if watches else "default")

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_last_batch:
            torch.cuda.set_sync_debug_mode("default")

    def on_exception(self, *_):
        torch.cuda.set_sync_debug_mode("default")

    on_validation_start = on_exception


@contextlib.contextmanager
def simulating(card):
    if card is None:
        yield
        return
    from simulated_cuda import runtime

    gpu.choose.cache_clear()
    # This torch's `varlen_attn` never takes cuDNN's kernel, so on Hopper its flash kernel plays that part.
    prefers_cudnn = mock.patch.object(gpu, "varlen_prefers_cudnn", lambda device: card == "H100")
    with mock.patch.object(runtime.card, "capability", getattr(runtime, card)), prefers_cudnn:
        yield
    gpu.choose.cache_clear()


def rehearse(name, card=None, **arguments):
    """`fit` with the default checkpoints, then a checkpoint and an export under `name`, as a user makes them."""
    watch = NoWaits()
    made = []

    def make_trainer(callbacks, **settings):
        usual = {"enable_checkpointing": True, "default_root_dir": f"runs-{name}"}
        made.append(metalm.Trainer(**settings | usual, callbacks=[watch, *callbacks]))
        return made[0]

    with simulating(card):
        result = fit(**arguments, make_trainer=make_trainer, export=f"{name}-export")
    made[0].save_checkpoint(f"{name}.ckpt")
    module = made[0].lightning_module
    runner = getattr(module, "runner", None) or getattr(module, "_run", None)
    path = getattr(getattr(runner, "rows", runner), "path", None)
    return result | {"watched": watch.batches, "attention": path}


@contextlib.contextmanager
def tracing(shapes=None):
    """Gives the operators of each graph that was traced, and adds its inputs' `shapes`. No kernel is generated."""
    graphs = []

    def backend(graph, inputs):
        nodes = [node for part in graph.modules() for node in part.graph.nodes]
        graphs.append([str(node.target) for node in nodes if node.op.startswith("call")])
        if shapes is not None:
            examples = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
            shapes.extend(example.shape for example in examples if torch.is_tensor(example))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    loss._compiled.cache_clear()
    # The simulated GPU has a random state, and no generator object.
    by_state = torch._functorch.config.patch(graphsafe_rng_functionalization=False)
    with by_state, mock.patch.object(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True)):
        yield graphs
    loss._compiled.cache_clear()


def rehearse_compiled(name, model, **arguments):
    with tracing() as graphs:
        return rehearse(name, model=model | {"compile": True}, **arguments) | {"graphs": graphs}


def prepare_a_model_that_is_on_the_gpu(task, model, data, trainer):
    """The precision of float32 products during its trials and after them, and the path that it then takes."""
    module, data = tiny_tasks.build(task, model, data)
    seen = []
    module.model.base_model.register_forward_hook(lambda *_: seen.append(torch.get_float32_matmul_precision()))
    torch.set_float32_matmul_precision("high")
    metalm.Trainer(**QUIET | trainer, max_steps=1, limit_val_batches=0).fit(module.cuda(), data)
    torch.set_float32_matmul_precision("highest")
    return seen[0], seen[-1], module.runner.path


def errors_of_large_loss_blocks(vocabulary=50257):
    """The relative errors of the loss and its two gradients over one and a half blocks, against full logits."""
    tokens = int(1.5 * loss.block_logits("cuda", torch.cuda.get_device_properties(0).total_memory)) // vocabulary
    head = torch.nn.Linear(64, vocabulary, bias=False).cuda()
    hidden = torch.randn(tokens, 64).cuda().requires_grad_()
    labels = torch.randint(vocabulary, (tokens,)).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        totals = [loss.head_loss(hidden, loss.Head(head), labels).total]
    totals.append(torch.nn.functional.cross_entropy(head(hidden), labels, reduction="sum"))
    ours, plain = ([total.detach(), *torch.autograd.grad(total, [hidden, head.weight])] for total in totals)
    return [float((one - other).norm() / other.norm()) for one, other in zip(ours, plain, strict=True)]


def place_after_a_fit(task, model, data, trainer):
    """Where the model is after a fit, while it generates, and after that."""
    module, data = tiny_tasks.build(task, model, data)
    metalm.Trainer(**QUIET | trainer, max_steps=1, limit_val_batches=0).fit(module, data)
    places = [str(module.model.device)]
    module.model.register_forward_hook(lambda model, *_: places.append(str(model.device)))
    metalm.generate(module, prompt="the", max_new_tokens=1)
    return [*places, str(module.model.device)]


class _Interrupt(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2:
            raise InterruptedError


def save_after_interruption(task, model, data, trainer):
    """The module is back on the host, and no rank has read whether the last steps were finite."""
    module, data = tiny_tasks.build(task, model, data)
    runner = metalm.Trainer(**QUIET | trainer, max_steps=4, callbacks=[_Interrupt()])
    with contextlib.suppress(InterruptedError):
        runner.fit(module, data)
    runner.save_checkpoint("interrupted.ckpt")
    module.export("interrupted-export")
    return str(module.device)


def export_on_the_first_rank_alone(task, model, data, trainer):
    module, data = tiny_tasks.build(task, model, data)
    runner = metalm.Trainer(**QUIET | trainer, max_steps=1, limit_val_batches=0)
    runner.fit(module, data)
    if runner.is_global_zero:
        module.export("alone-export")
    return str(module.device)


class _SignalOnTheLastRank(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1 and trainer.global_rank == 1:
            signal.raise_signal(signal.SIGTERM)


def stop_at_a_signal(task, model, data, trainer):
    """The step at which each rank leaves."""
    module, data = tiny_tasks.build(task, model, data)
    settings = QUIET | trainer | {"enable_checkpointing": True, "run_name": "stopped", "limit_val_batches": 0}
    runner = metalm.Trainer(**settings, max_steps=8, callbacks=[_SignalOnTheLastRank()])
    with contextlib.suppress(SystemExit):
        runner.fit(module, data)
    return runner.global_step


class _Overflow(lightning.Callback):
    def on_after_backward(self, trainer, module):
        next(module.parameters()).grad.fill_(torch.inf)


def overflow(task, model, data, trainer):
    """The error that ends a run whose every gradient is infinite, or else its warnings, and the steps that it took."""
    module, data = tiny_tasks.build(task, model, data)
    runner = metalm.Trainer(**QUIET | trainer, limit_val_batches=0, callbacks=[_Overflow()])
    with warnings.catch_warnings(record=True) as caught:
        try:
            runner.fit(module, data)
        except metalm.MetalmError as error:
            return str(error), runner.global_step
    return " ".join(str(warning.message) for warning in caught), runner.global_step


def save_shards_and_resume(**arguments):
    """The last weights of an unbroken run, and of one that starts from its second step's shards."""

    def make_trainer(name, callbacks, **settings):
        saving = metalm.Checkpoints(every_n_steps=2, sharded=True)
        own = {"enable_checkpointing": True, "run_name": name}
        return metalm.Trainer(**settings | own, callbacks=[*callbacks, saving])

    unbroken = fit(**arguments, make_trainer=partial(make_trainer, "unbroken"))
    second = "runs/unbroken/checkpoints/step-00000002.ckpt"
    resumed = fit(**arguments, make_trainer=partial(make_trainer, "resumed"), resume=second, deferred=True)
    return unbroken["weights"], resumed["weights"]
