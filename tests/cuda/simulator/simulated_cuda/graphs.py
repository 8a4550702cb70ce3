"""CUDA graphs. A capture changes nothing, and a replay repeats its kernels on the same memory, without their Python.

So every Python number, and every choice made on the host, stays what it was in the capture. A wait for the device voids
a capture, after which torch's generator refuses to draw until another capture ends well.
"""

import contextlib
import types

import torch

_ops = torch.ops.cuda_simulator
_now = types.SimpleNamespace(graph=None, is_side_stream=False)


def is_capturing():
    return _now.graph is not None


def synchronize(device=None):
    if is_capturing():
        refused = _ops.refuse_waits(False)  # torch's debug mode does not see every wait.
        try:
            _ops.wait("synchronize")
        finally:
            _ops.refuse_waits(refused)


@contextlib.contextmanager
def stream(_):
    before = _now.is_side_stream
    _now.is_side_stream = True
    try:
        yield
    finally:
        _now.is_side_stream = before


def call_kernel(function, arguments, options):
    """Run a kernel that is written in Python. In a capture it is recorded whole, and its inner operators are not."""
    graph = _now.graph
    if graph is None or not _ops.set_recording(False):
        return function(*arguments, **options)
    try:
        results = function(*arguments, **options)
        kept = [_same_memory(value) for value in arguments]
        kept_options = {name: _same_memory(value) for name, value in options.items()}
        targets = [_same_memory(result) for result in _as_tuple(results)]
    finally:
        _ops.set_recording(True)

    def again():
        for target, result in zip(targets, _as_tuple(function(*kept, **kept_options)), strict=True):
            if torch.is_tensor(target):
                target.copy_(result)

    graph.add(again)
    return results


def _same_memory(value):
    return _ops.same_memory(value) if torch.is_tensor(value) and value.is_cuda else value


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


class CUDAGraph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        if not _now.is_side_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._steps = []
        self._random_state = torch.cuda.get_rng_state()
        self._recorded = _ops.tape_length()
        _now.graph = self
        _ops.begin_capture()

    def add(self, kernel=None):
        """Take the operators that have been recorded since the last call, and then a kernel in Python."""
        start, self._recorded = self._recorded, _ops.tape_length()
        self._steps.append((start, self._recorded, kernel))

    def capture_end(self):
        self.add()
        _now.graph = None
        torch.cuda.set_rng_state(self._random_state)
        if not _ops.end_capture():
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    @torch.no_grad()
    @torch.autocast("cuda", enabled=False)
    def replay(self):
        for start, stop, kernel in self._steps:
            _ops.replay(start, stop)
            if kernel:
                kernel()

    def __del__(self):
        for start, stop, _ in getattr(self, "_steps", ()):
            _ops.forget(start, stop)
