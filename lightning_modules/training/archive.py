"""Write what `torch.load` reads, a piece of a tensor at a time, and check it.

`torch.save` copies every XLA tensor to the host before it writes the first, names each tensor's device in the file,
and cannot tell that two XLA tensors are tied.
"""

import io
import math
import pickle
import struct
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

_PIECE_BYTES = 8 << 20
_ALIGNMENT = 64  # As torch's, so that a mapped tensor suits vector instructions.


class _Record(NamedTuple):
    key: str
    tensor: Tensor


class _Pickler(pickle.Pickler):
    """Describes each tensor as a contiguous CPU tensor, and collects the tensors instead of reading them."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)  # The only one that torch loads with weights_only and without a warning.
        self.records: dict[Hashable, _Record] = {}

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        if value.layout != torch.strided:
            raise pickle.PicklingError("a sparse tensor cannot be saved")
        record = self.records.setdefault(tensor_identity(value), _Record(str(len(self.records)), value))
        shape = tuple(value.shape)
        stride = torch.empty(shape, device="meta").stride()
        return torch._utils._rebuild_tensor_v3, (record, 0, shape, stride, False, OrderedDict(), value.dtype)

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, _Record):
            return "storage", torch.UntypedStorage, value.key, "cpu", _size(value.tensor)
        return None


def write_archive(state: Any, file: IO[bytes]) -> None:
    """`file` need not be able to seek."""
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open("archive/data.pkl", "w", force_zip64=True) as index:
            pickler = _Pickler(index)
            pickler.dump(state)
        archive.writestr("archive/byteorder", sys.byteorder)
        archive.writestr("archive/version", "3\n")
        total = sum(_size(record.tensor) for record in pickler.records.values())
        # Each new shape of slice is a graph for XLA to compile, so a tensor is sliced only if it is much of the total.
        largest_unsliced = max(2 * _PIECE_BYTES, total // 20)
        for key, tensor in pickler.records.values():
            parts: Iterable[Tensor]
            if hasattr(tensor, "full_tensor"):
                parts = _shards(tensor)
            elif _size(tensor) <= largest_unsliced or tensor.device.type == "cpu":
                parts = [tensor]
            else:
                parts = _slices(tensor)
            _write_aligned(archive, f"archive/data/{key}", parts)


def lend_shards(state: Any) -> None:
    """Send this rank's shards to the rank that is in `write_archive`. Every other rank must call it meanwhile."""
    pickler = _Pickler(io.BytesIO())
    pickler.dump(state)
    for _, tensor in pickler.records.values():
        if hasattr(tensor, "full_tensor"):
            for _ in _shards(tensor):
                pass


def archive_damage(file: IO[bytes], read_all: bool) -> str | None:
    """What is wrong with the file, if anything. Without `read_all` the checksums are not compared."""
    try:
        with zipfile.ZipFile(file) as archive:
            return "its checksums do not match" if read_all and archive.testzip() else None
    except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
        return "it is cut short"


def _write_aligned(archive: zipfile.ZipFile, name: str, parts: Iterable[Tensor]) -> None:
    entry = zipfile.ZipInfo(name)
    # The fixed header, the name, the padding's own header and the zip64 field come before the data.
    padding = -(archive.start_dir + 30 + len(name) + 4 + 20) % _ALIGNMENT
    entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    with archive.open(entry, "w", force_zip64=True) as record:
        for part in parts:
            # Not `view(-1)`: one element counts as contiguous whatever its stride, and then cannot be seen as bytes.
            flat = part.cpu().detach().contiguous().as_strided((part.numel(),), (1,))
            data = flat.view(torch.uint8).numpy().data
            for start in range(0, len(data), _PIECE_BYTES):
                record.write(data[start : start + _PIECE_BYTES])


def _slices(tensor: Tensor) -> Iterator[Tensor]:
    """Runs of rows, on the host. The indices are data and always as many, so that XLA needs one graph for all."""
    rows = len(tensor)
    pieces = math.ceil(_size(tensor) / _PIECE_BYTES)
    count = math.ceil(rows / pieces)
    for start in range(0, rows, count):
        indices = torch.arange(start, start + count).clamp(max=rows - 1).to(tensor.device)
        with torch.no_grad():
            part = tensor.index_select(0, indices).cpu()
        yield part[: rows - start]


def _shards(tensor: Any) -> Iterator[Tensor]:
    """A DTensor in pieces, each sent by the rank that holds it. Every rank must go through them all."""
    if len(tensor.placements) > 1 or not tensor.placements[0].is_shard(0):
        yield tensor.full_tensor()
        return
    group = tensor.device_mesh.get_group()
    own = tensor.to_local().reshape(-1)
    step = _PIECE_BYTES // tensor.element_size()
    for rank, shard in enumerate(torch.empty(tensor.shape, device="meta").chunk(group.size())):
        for start in range(0, shard.numel(), step):
            count = min(step, shard.numel() - start)
            piece = own[start : start + count] if rank == group.rank() else own.new_empty(count)
            torch.distributed.broadcast(piece, group=group, group_src=rank)
            yield piece


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def tensor_identity(tensor: Tensor) -> Hashable:
    # `state_dict()` gives tied weights as two objects over the same memory. XLA tensors and sharded ones have no
    # address to compare, so our strategies give one object.
    if tensor.device.type == "xla" or hasattr(tensor, "full_tensor") or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
