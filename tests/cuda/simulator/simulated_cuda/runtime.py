"""The part of `torch.cuda` that torch, Lightning and metalm call."""

import contextlib
import os
import types
from functools import partial

import torch

from simulated_cuda import graphs

_ops = torch.ops.cuda_simulator
H100, A100, T4 = (9, 0), (8, 0), (7, 5)
card = types.SimpleNamespace(capability=A100)


def _count():
    return 2 if os.environ.get("CUDA_VISIBLE_DEVICES") else 0


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return _ops.current_device() if index is None else index


@contextlib.contextmanager
def _on(device):
    before = _ops.current_device()
    _ops.set_device(_index(device))
    try:
        yield
    finally:
        _ops.set_device(before)


class Stream(torch.Stream):
    """Work is synchronous, so a stream has nothing to order."""

    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device("cuda", _index(device)))


class Event(torch.Event):
    def __new__(cls, **_):
        return super().__new__(cls, "cuda")


def _properties(device=None):
    major, minor = card.capability
    return types.SimpleNamespace(name="Simulated GPU", major=major, minor=minor, total_memory=16 << 30)


def _rng_state(device=None):
    """The compiler asks for it among fake tensors, and CUDA's own answer does not pass through the dispatcher."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    with unset_fake_temporarily():
        return _ops.rng_state(_index(device))


def _seed(index, seed):
    _ops.set_rng_state(index, torch.Generator().manual_seed(seed).get_state())


def _seed_all(seed):
    for index in range(2):
        _seed(index, seed)


def _resize(storage, size):
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, size)
    _ops.resize_storage(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), size)
    return storage


def _sync_debug_mode():
    refuses = _ops.refuse_waits(False)
    _ops.refuse_waits(refuses)
    return "error" if refuses else "default"


def install():
    replacements = {
        "_lazy_init": lambda: None,
        "is_available": lambda: _count() > 0,
        "is_initialized": lambda: True,
        "device_count": _count,
        "current_device": _ops.current_device,
        "set_device": lambda device: _ops.set_device(_index(device)),
        "device": _on,
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: _properties().name,
        "get_device_capability": lambda device=None: card.capability,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": graphs.is_capturing,
        "CUDAGraph": graphs.CUDAGraph,
        "graph_pool_handle": lambda: (0, 1),
        "Stream": Stream,
        "Event": Event,
        "stream": graphs.stream,
        "current_stream": Stream,
        "default_stream": Stream,
        "set_stream": lambda stream: None,
        "synchronize": graphs.synchronize,
        "empty_cache": lambda: None,
        "max_memory_allocated": lambda device=None: _ops.memory(_index(device))[1],
        "reset_peak_memory_stats": lambda device=None: _ops.reset_peak(_index(device)),
        "get_rng_state": _rng_state,
        "get_rng_state_all": lambda: [_ops.rng_state(index) for index in range(2)],
        "set_rng_state": lambda state, device=None: _ops.set_rng_state(_index(device), state),
        "set_rng_state_all": lambda states: [_ops.set_rng_state(*pair) for pair in enumerate(states)],
        "default_generators": tuple(types.SimpleNamespace(manual_seed=partial(_seed, index)) for index in range(2)),
        "manual_seed_all": _seed_all,
        "get_sync_debug_mode": _sync_debug_mode,
        "set_sync_debug_mode": lambda mode: _ops.refuse_waits(mode == "error"),
    }
    vars(torch.cuda).update(replacements)
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch._C._cuda_endAllocateToPool = lambda device, pool: None
    torch.UntypedStorage.resize_ = _resize
    _seed_all(0)
