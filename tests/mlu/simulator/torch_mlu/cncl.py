"""The `cncl` process group, over gloo. Like older releases of the real one, it has no AVG and takes no CPU tensor."""

import os

import torch
import torch.distributed as dist


def register():
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # torch's flight recorder needs a backend that is written in C++.
    dist.Backend.register_backend("cncl", ProcessGroupCNCL, devices=["mlu"])


class ProcessGroupCNCL(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "cncl"

    def _get_backend(self, device):
        return self._gloo

    @property
    def _device_types(self):
        return [torch.device("mlu")]

    def allreduce(self, tensors, opts=None):
        opts = opts or dist.AllreduceOptions()
        if opts.reduceOp == dist.ReduceOp.AVG:
            raise RuntimeError("cncl does not support ReduceOp.AVG")
        return _finished(self._gloo.allreduce(_on_host(tensors), opts), tensors)

    def broadcast(self, tensors, opts):
        return _finished(self._gloo.broadcast(_on_host(tensors), opts), tensors)

    def allgather(self, outputs, inputs, opts=None):
        return _finished(self._gloo.allgather([_on_host(group) for group in outputs], _on_host(inputs)), outputs[0])

    def barrier(self, opts=None):
        return _finished(self._gloo.barrier(), [])


def _on_host(tensors):
    for tensor in tensors:
        if tensor.device.type != "mlu":
            raise RuntimeError(f"cncl takes MLU tensors, and got one on {tensor.device}")
    return [torch.ops.mlu_simulator.host_view(tensor.detach()) for tensor in tensors]


def _finished(work, result):
    # DDP reads the result from the future, where gloo's own would hold the host views.
    work.wait()
    future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)
