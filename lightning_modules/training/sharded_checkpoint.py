"""A checkpoint as a folder, to which each rank has written its own shards through `torch.distributed.checkpoint`.

    step-00000100.ckpt/
        index.ckpt          an ordinary checkpoint, with a reference in place of each sharded tensor
        shards-1f3a9c07/    torch's files

The index is written last and in one rename, so the checkpoint exists, or replaces an earlier one, all at once.
"""

import copy
import os
import pickle
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from datamodules.errors import MetalmError

FORMAT_VERSION = 1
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
    if index[SHARDS_KEY]["format_version"] > FORMAT_VERSION:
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
