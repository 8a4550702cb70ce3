"""Write what `torch.load` reads, a piece of a tensor at a time, and check it.

`torch.save` copies every XLA tensor to the host before it writes the first, names each tensor's device in the file,
and cannot tell that two XLA tensors are tied.
"""

import copy
import io
import math
import os
import pickle
import struct
import sys
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from datamodules.errors import MetalmError

_PIECE_BYTES = 8 << 20
_ALIGNMENT = 64  # As torch's, so that a mapped tensor suits vector instructions.
SHARDS_VERSION = 1
INDEX = "index.ckpt"
SHARDS = "shards-"
SHARDS_KEY = "metalm_shards"  # In the index: the format's version, and the name of the folder of shards.
_REFERENCE = "metalm_shard"
# torch keeps its table of contents as a pickle, and would run whatever that names.
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "bfloat16", "float16", "float32", "float64"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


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
    local = tensor.to_local().reshape(-1)
    step = _PIECE_BYTES // tensor.element_size()
    for rank, shard in enumerate(torch.empty(tensor.shape, device="meta").chunk(group.size())):
        for start in range(0, shard.numel(), step):
            count = min(step, shard.numel() - start)
            piece = local[start : start + count] if rank == group.rank() else local.new_empty(count)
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


# A checkpoint as a folder, to which each rank has written its own shards through `torch.distributed.checkpoint`.
#
#     step-00000100.ckpt/
#         index.ckpt          an ordinary checkpoint, with a reference in place of each sharded tensor
#         shards-1f3a9c07/    torch's files
#
# The index is written last and in one rename, so the checkpoint exists, or replaces an earlier one, all at once.


def is_sharded(path: str | Path) -> bool:
    return os.path.isfile(os.path.join(path, INDEX))


def split_off_shards(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The index, and the sharded tensors by key. Tied weights have one key. Every rank must call it."""
    keys: dict[int, str] = {}
    shards: dict[str, Tensor] = {}

    def refer(tensor: Any) -> Any:
        if not tensor.placements[0].is_shard(0):
            return tensor.full_tensor()  # Such as Adafactor's column statistics, which every rank has.
        key = keys.setdefault(id(tensor), str(len(keys)))
        shards[key] = tensor
        return {_REFERENCE: key}

    return _replaced(checkpoint, lambda value: hasattr(value, "full_tensor"), refer), shards


def _replaced(value: Any, matches: Callable[[Any], bool], replace: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts and lists, in which `replace` has been applied to each value that `matches`."""
    if matches(value):
        return replace(value)
    if isinstance(value, dict):
        result = copy.copy(value)  # It keeps the dict's class, and a state dict's `_metadata`.
        result.update({name: _replaced(item, matches, replace) for name, item in value.items()})
        return result
    return [_replaced(item, matches, replace) for item in value] if type(value) is list else value


def with_shards(part: Any, index: Mapping[str, Any], path: str, allocate: Callable[..., Tensor] = torch.empty) -> Any:
    """A part of the index, with its tensors. If `allocate` gives sharded ones, a rank reads its own rows."""
    import torch.distributed.checkpoint as dcp

    if SHARDS_KEY not in index:
        return part
    if index[SHARDS_KEY]["format_version"] > SHARDS_VERSION:
        raise MetalmError(f"{path} has shards of format version {index[SHARDS_KEY]['format_version']}. Upgrade metalm.")
    damage = shards_damage(index, path)
    if damage is not None:
        raise MetalmError(f"{path} is damaged: {damage}. Use an earlier checkpoint.")
    folder = Path(path, index[SHARDS_KEY]["folder"])
    contents = _read_contents(folder)
    tensors: dict[str, Tensor] = {}

    def resolve(reference: dict[str, str]) -> Tensor:
        key = reference[_REFERENCE]
        if key not in tensors:
            stored = contents.state_dict_metadata[key]
            tensors[key] = allocate(stored.size, dtype=stored.properties.dtype)
        return tensors[key]

    resolved = _replaced(part, lambda value: isinstance(value, dict) and _REFERENCE in value, resolve)
    reader: Any = dcp.FileSystemReader(folder)
    reader.read_metadata = lambda *_, **__: contents
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns that no other rank takes part.
            dcp.load(tensors, storage_reader=reader, no_dist=True)
    except dcp.CheckpointException as error:
        raise MetalmError(f"{path} is damaged: a shard cannot be read. Use an earlier checkpoint.") from error
    return resolved


def shards_damage(index: Mapping[str, Any], path: str) -> str | None:
    """What is wrong with the files that an index names, if anything. Their contents are not read."""
    if SHARDS_KEY not in index:
        return None
    folder = Path(path, index[SHARDS_KEY]["folder"])
    try:
        pieces = _read_contents(folder).storage_data.values()
        sizes = {name: (folder / name).stat().st_size for name in {piece.relative_path for piece in pieces}}
    except FileNotFoundError as error:
        return f"{os.path.relpath(error.filename, path)} is missing"
    except (pickle.UnpicklingError, EOFError) as error:
        return f"its table of contents cannot be read ({error})"
    is_whole = all(piece.offset + piece.length <= sizes[piece.relative_path] for piece in pieces)
    return None if is_whole else "a shard is cut short"


def _read_contents(folder: Path) -> Any:
    with open(folder / ".metadata", "rb") as file:
        return _ContentsUnpickler(file).load()


class _ContentsUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)
