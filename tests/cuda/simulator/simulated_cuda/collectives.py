"""CUDA's default process group, over gloo. Like NCCL's, it takes no CPU tensor."""

import torch
import torch.distributed as dist

NAME = "simulated_nccl"


def register():
    dist.Backend.register_backend(NAME, ProcessGroup, devices=["cuda"])
    dist.Backend.default_device_backend_map["cuda"] = NAME
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # DDP's timer for CUDA is not in a CPU build.


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return NAME

    def getGroupName(self):
        return dist.distributed_c10d._world.pg_names[self]

    group_name = property(getGroupName)

    def _get_backend(self, device):
        return self._gloo

    @property
    def _device_types(self):
        return [torch.device("cuda")]

    def allreduce(self, tensors, opts=None):
        return _finished(self._gloo.allreduce(_on_host(tensors), opts or dist.AllreduceOptions()), tensors)

    def broadcast(self, tensors, opts):
        return _finished(self._gloo.broadcast(_on_host(tensors), opts), tensors)

    def allgather(self, outputs, inputs, opts=None):
        return _finished(self._gloo.allgather([_on_host(group) for group in outputs], _on_host(inputs)), outputs[0])

    def all_gather_single(self, output, own, opts=None):
        return self.allgather([output.view(self.size(), -1).unbind()], [own.flatten().clone()])

    def all_gather_single_coalesced(self, outputs, inputs, opts=None):
        return [self.all_gather_single(*pair) for pair in zip(outputs, inputs, strict=True)][-1]

    def reduce_scatter_single(self, output, whole, opts):
        summed = whole.clone()
        options = dist.AllreduceOptions()
        options.reduceOp = opts.reduceOp
        work = self.allreduce([summed], options)
        output.copy_(summed.view(self.size(), *output.shape)[self.rank()])
        return work

    def reduce_scatter_single_coalesced(self, outputs, inputs, opts):
        return [self.reduce_scatter_single(*pair, opts) for pair in zip(outputs, inputs, strict=True)][-1]

    # Their names up to torch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def barrier(self, opts=None):
        return _finished(self._gloo.barrier(), [])


def _on_host(tensors):
    for tensor in tensors:
        if not tensor.is_cuda:
            raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
    return [torch.ops.cuda_simulator.host_view(tensor.detach()) for tensor in tensors]


def _finished(work, result):
    # DDP reads the result from the future, where gloo's own would hold the host views.
    work.wait()
    future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)
