"""Replay a training step from CUDA graphs, so that a small model does not wait for Python to launch its kernels.

One graph gives a batch's loss and gradients, and another makes the optimizer's update. Lightning's loop runs as usual
around them, with its accumulation, hooks and clipping. A graph is used only after it has given the eager result.
"""

import contextlib
import gc
import itertools
import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import lightning as L
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torchmetrics import Metric

Function = Callable[..., Sequence[Tensor]]
_MOST_GRAPHS = 8
# A model whose trained weights take more of the card than this keeps the GPU busy without graphs.
_LARGEST_SHARE = 1 / 128
# Without `deterministic`, kernels sum in any order, so two equal runs in bf16 differ by rounding.
_TOLERANCE = 0.02
_TRUSTED_PACKAGES = ("torch", "transformers", "peft", "lightning", "lightning_modules")
_STEP_METHODS = ("training_step", "forward", "extra_loss", "backward", "_summed_loss")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class _Unsuitable(Exception):
    """Why a run goes on without graphs, in words for its user."""


class StepGraphs:
    """One fit's graphs. A method that gives None or False has changed nothing, and its caller does the work eagerly.

    Attributes:
        reason: Why graphs are off, or None while they are on.
        replays: How many times a graph has run in place of Python.
    """

    def __init__(self) -> None:
        self.reason: str | None = "no GPU is training"
        self.replays = 0
        self._graphs: dict[Hashable, Graph] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return StepGraphs, ()  # A copy of the module has other weights, and no use for these graphs.

    def start(self, module: L.LightningModule) -> None:
        if module.device.type == "cuda":
            self.reason = None
            self.replays = 0
            self._graphs.clear()

    def stop(self, reason: str = "the fit has ended") -> None:
        """Free the graphs and their memory."""
        self.reason = self.reason or reason
        self._graphs.clear()

    def loss(
        self, module: Any, batch: Any, shape: Hashable, compute: Callable[..., Tensor], metric: Metric
    ) -> Tensor | None:
        """What `compute(batch, metric)` gives, with its gradients already made.

        `shape` stands for all that the computation takes from the host, and is None where that keeps changing.
        """
        if self.reason:
            return None
        if shape is None:
            self._give_up("only a causal model's packed batches have one shape")
            return None
        weights, frozen_values = _survey(module.model)
        tensors = {name: value for name, value in batch._asdict().items() if isinstance(value, Tensor)}
        accumulated = module.trainer.accumulate_grad_batches

        def loss_and_gradients(*inputs: Tensor) -> list[Tensor]:
            update = _MetricUpdate()
            # Autocast's copies of the weights must be made inside the graph, or it would never see them change.
            torch.clear_autocast_cache()
            try:
                loss = compute(batch._replace(**dict(zip(tensors, inputs, strict=True))), update)
            finally:
                torch.clear_autocast_cache()
            with torch.autocast("cuda", enabled=False):
                gradients = torch.autograd.grad(loss / accumulated, weights)  # Lightning divides so too.
            return [loss.detach(), *gradients, *update.arguments]

        key = (shape, accumulated, *(tensor.shape for tensor in tensors.values()), frozen_values)
        inputs = list(tensors.values())
        if key not in self._graphs:
            self._capture(key, loss_and_gradients, inputs, list(module.model.buffers()), module)
        if self.reason:
            return None
        loss, *outputs = self._replay(key, inputs)
        metric.update(*outputs[len(weights) :])
        return _Replayed.apply(loss, outputs[: len(weights)], accumulated, *weights)

    def update(self, optimizer: Any, weights: list[Tensor], scalars: list[Tensor]) -> bool:
        """Do what `optimizer.update(*scalars)` does, where `weights` are those that have gradients."""
        if self.reason or not self._graphs:
            return False
        gradients: list[Any] = [weight.grad for weight in weights]
        state = [*weights, *(tensor for weight in weights for tensor in optimizer.state[weight].values())]

        def update(*inputs: Tensor) -> Sequence[Tensor]:
            _set_gradients(weights, inputs)
            try:
                optimizer.update(*inputs[len(weights) :])
            finally:
                _set_gradients(weights, gradients)
            return inputs[: len(weights)]

        options = [value for group in optimizer.param_groups for value in (group | {"params": 0, "lr": 0}).values()]
        key = (repr(options), len(scalars), *(tensor.data_ptr() for tensor in state))
        inputs = [*gradients, *scalars]
        if key not in self._graphs:
            self._capture(key, update, inputs, state)
        if self.reason:
            return False
        _copy(gradients, self._replay(key, inputs))  # They have been clipped, and a callback may still read them.
        return True

    def _replay(self, key: Hashable, inputs: list[Tensor]) -> Sequence[Tensor]:
        self.replays += 1
        return self._graphs[key](inputs)

    def _capture(
        self, key: Hashable, function: Function, inputs: list[Tensor], state: list[Tensor], module: Any = None
    ) -> None:
        try:
            if module is not None:
                _require_suitable(module)
            if len(self._graphs) == _MOST_GRAPHS:
                raise _Unsuitable("the batches' shapes, or the settings of the model or the optimizer, keep changing")
            # Each graph's outputs are used up before the next one runs, so all can share their working memory.
            earlier = next(iter(self._graphs.values()), None)
            self._graphs[key] = Graph(function, inputs, state, earlier)
            if earlier is None:
                rank_zero_info("Steps are replayed from CUDA graphs.")
        except _Unsuitable as reason:
            self._give_up(str(reason))
        except torch.OutOfMemoryError:
            self._give_up("the GPU has no memory to spare for them")
        except Exception as error:  # If the fault is not the graph's, the eager step raises it again.
            cause = str(error).strip().partition("\n")[0][:100].rstrip(".")
            if "synchronizing" in cause:
                self._give_up("the model reads values back from the GPU")
            else:
                self._give_up(f"torch could not capture the step ({cause})")
        if module is not None:
            gc.collect()  # The compiler or a failed trial may leave a loss in a cycle, with a whole step's memory.
        torch.cuda.empty_cache()  # No other stream could use what the trials' stream has freed.

    def _give_up(self, reason: str) -> None:
        self.stop(reason)
        rank_zero_info(f"Steps run without CUDA graphs: {reason}.")


def _require_suitable(module: Any) -> None:
    """A graph repeats kernels and no Python, so it is only for steps whose Python we know."""
    layers = list(module.model.modules())
    weights = list(module.parameters())
    trained_bytes = sum(weight.nbytes for weight in weights if weight.requires_grad)
    replaced = [name for name in _STEP_METHODS if not _is_trusted(getattr(module, name))]
    hooks = [getattr(layer, name) for layer in (module, *layers) for name in _HOOKS]
    hooks += [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
    hooks += [weight._backward_hooks for weight in weights]
    obstacles = {
        "METALM_CUDA_GRAPHS is 0": os.environ.get("METALM_CUDA_GRAPHS") == "0",
        "they are for a single process": module.trainer.strategy.model is not module or module.trainer.world_size > 1,
        "they are for bf16 and float32": module.trainer.precision not in ("32-true", "bf16-mixed", "bf16-true"),
        "the weights are quantised": module.settings.is_quantized,
        "activations are recomputed": any(getattr(layer, "gradient_checkpointing", False) for layer in layers),
        f"the module has its own {' and '.join(replaced)}": replaced,
        "the model has hooks, which a graph would not call": any(hooks),
        "the model has layers from outside torch, transformers and peft": not all(
            _is_trusted(type(layer)) and _is_trusted(layer.forward) for layer in layers
        ),
        "a mixture of experts routes each batch differently": any(
            word in type(layer).__name__.lower() for layer in layers for word in ("expert", "moe")
        ),
        "a model of this size gains little from them": trained_bytes > _LARGEST_SHARE * _capacity(module.device),
    }
    for reason, applies in obstacles.items():
        if applies:
            raise _Unsuitable(reason)
    if any(_is_in_a_kept_loss(weight) for weight in weights if weight.requires_grad):
        raise _Unsuitable("an earlier loss is kept without `detach`")


def _is_in_a_kept_loss(weight: Tensor) -> bool:
    """Such a loss keeps the node that takes the weight's gradient, on the stream of its own step. A backward pass would
    then join that stream to the capture, which CUDA voids. A node that nothing keeps is made anew, without our mark.
    """
    get_gradient_edge(weight).node.metadata["metalm"] = True  # type: ignore[index]
    return "metalm" in get_gradient_edge(weight).node.metadata  # type: ignore[operator]


def _is_trusted(code: Any) -> bool:
    home = getattr(getattr(code, "func", code), "__module__", None) or ""
    return home.partition(".")[0] in _TRUSTED_PACKAGES


def _capacity(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def _survey(model: nn.Module) -> tuple[list[Tensor], tuple[Any, ...]]:
    """The weights that train, and what a graph holds fixed though a callback might change it: modes, rates of dropout,
    hooks, and where weights lie. It runs at each step, so it walks the model once.
    """
    trained: dict[int, Tensor] = {}
    values: list[Any] = []
    for layer in model.modules():
        members = vars(layer)
        values += [value for value in members.values() if type(value) in (bool, int, float)]
        values += [len(members), *[len(members[name]) for name in _HOOKS]]
        for tensor in (*members["_parameters"].values(), *members["_buffers"].values()):
            if tensor is not None:
                values += [tensor.data_ptr(), tensor.requires_grad, bool(tensor._backward_hooks)]
                if tensor.requires_grad:
                    trained[id(tensor)] = tensor
    return list(trained.values()), tuple(values)


class _MetricUpdate:
    """Stands in for a metric and keeps its arguments, since a metric's sums move to a new tensor at each update."""

    def update(self, *arguments: Tensor) -> None:
        self.arguments = arguments


class _Replayed(torch.autograd.Function):
    """A loss whose backward pass hands over copies of a graph's gradients, which autograd then accumulates."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], accumulated: int, *weights: Tensor) -> Tensor:
        ctx.gradients = gradients
        ctx.accumulated = accumulated
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        factor = upstream / (torch.ones_like(upstream) / ctx.accumulated)  # Exactly 1, unless a plugin scales the loss.
        return None, None, None, *torch._foreach_mul(ctx.gradients, factor)


def _set_gradients(weights: list[Tensor], gradients: Sequence[Tensor]) -> None:
    for weight, gradient in zip(weights, gradients, strict=False):
        weight.grad = gradient


@torch.no_grad()
def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if len({target.dtype for target in targets}) == 1:
        torch._foreach_copy_(list(targets), list(sources))
    else:  # The fused copy takes one dtype at a time.
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


class Graph:
    """A function of tensors, captured and checked. Making one leaves `state` and the random generators as they were.

    Args:
        function: Gives tensors, which the next call of any graph that shares its memory writes over.
        inputs: Like those of later calls.
        state: The tensors that the function may change in place, besides its inputs.
        earlier: A graph to share memory with.
    """

    def __init__(self, function: Function, inputs: list[Tensor], state: list[Tensor], earlier: "Graph | None") -> None:
        device = inputs[0].device
        self._inputs = [tensor.clone() for tensor in inputs]
        self._graph = torch.cuda.CUDAGraph()
        self._pool: Any = earlier._pool if earlier else torch.cuda.graph_pool_handle()
        self._stream: Any = earlier._stream if earlier else torch.cuda.Stream(device)
        with _waiting("default"), _on_stream(self._stream):
            with _undone(state, device):
                function(*self._inputs)  # The first call compiles, probes kernels and fills caches.
            # A graph keeps its working memory while validation takes its own.
            if torch.cuda.max_memory_allocated(device) > _capacity(device) / 2:
                raise _Unsuitable("the GPU has no memory to spare for them")
            # Other inputs than before, so that a value which was cached on the way shows as a difference.
            others = [tensor.flip(0) if tensor.ndim else tensor for tensor in inputs]
            # A wait would break a capture halfway. Here it is an ordinary error.
            with _undone(state, device) as changes, _waiting("error"):
                host_draws = torch.get_rng_state()
                _copy(self._inputs, others)
                expected = [*(output.clone() for output in function(*self._inputs)), *changes()]
                if not torch.equal(host_draws, torch.get_rng_state()):
                    raise _Unsuitable("the model draws random numbers on the host")
            with _undone(state, device) as changes:
                _copy(self._inputs, inputs)
                self._outputs = self._record(function, device)
                if not _agree(itertools.chain(self(others), changes()), expected):
                    raise _Unsuitable("a replay did not give the eager result")

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        _copy(self._inputs, inputs)
        self._graph.replay()
        return self._outputs

    def _record(self, function: Function, device: torch.device) -> Sequence[Tensor]:
        torch.cuda.synchronize(device)
        # cuBLAS then makes its workspace in the graph's own memory. Any Trainer's teardown frees the usual one.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        # In this mode a data loader's thread may go on pinning memory.
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            with _waiting("error"):
                return function(*self._inputs)
        finally:
            try:
                self._graph.capture_end()
            except RuntimeError:
                _leave_broken_capture(self._pool, device)
                raise
            finally:
                torch._C._cuda_clearCublasWorkspaces()


def _leave_broken_capture(pool: Any, device: torch.device) -> None:
    """When CUDA voids a capture, torch leaves its allocator and its generator capturing, and eager dropout fails."""
    end_allocation = getattr(torch._C, "_cuda_endAllocateToPool", None)
    with contextlib.suppress(RuntimeError):  # Later releases have ended it already.
        (end_allocation or torch._C._cuda_endAllocateCurrentStreamToPool)(device.index, pool)  # type: ignore[attr-defined]
    graph = torch.cuda.CUDAGraph()  # A capture that ends well releases the generator.
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device=device)
    graph.capture_end()


def _agree(replayed: Iterable[Tensor], expected: Sequence[Tensor]) -> bool:
    pairs = zip(replayed, expected, strict=True)
    if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
        return all(torch.equal(one, other) for one, other in pairs)
    errors = torch.stack([(one.float() - other.float()).norm() for one, other in pairs])
    sizes = torch.stack([tensor.float().norm() for tensor in expected])
    # Some gradients, such as that of the keys' bias, are nothing but rounding. They are held to a typical one's size.
    return bool((errors <= _TOLERANCE * sizes.clamp(min=sizes.median())).all())


@contextlib.contextmanager
def _undone(state: list[Tensor], device: torch.device) -> Iterator[Callable[[], Iterator[Tensor]]]:
    """Put the state and the generators back afterwards. Meanwhile the function gives how far the state has moved."""
    saved = [tensor.detach().clone() for tensor in state]
    try:
        with torch.random.fork_rng([device]):
            yield lambda: (now.detach().float() - before.float() for now, before in zip(state, saved, strict=True))
    finally:
        _copy(state, saved)


@contextlib.contextmanager
def _on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """CUDA cannot capture the default stream. All work on either ends before the other's begins."""
    torch.cuda.synchronize(stream.device)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.synchronize(stream.device)


@contextlib.contextmanager
def _waiting(mode: str) -> Iterator[None]:
    """Set what happens when the host waits for the GPU: nothing by `default`, or an `error`."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls this mode a prototype.
        torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
