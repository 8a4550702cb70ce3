"""A tokenizer's files as text by name, which is how checkpoints hold them."""

import base64
import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datamodules.errors import MetalmError

_BINARY = ".spm"  # Marian's SentencePiece models, which are kept in Base64.


def files_of(tokenizer: Any) -> dict[str, str]:
    files = {}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        for path in sorted(Path(folder).iterdir()):
            if path.suffix == _BINARY:
                files[path.name] = base64.b64encode(path.read_bytes()).decode()
            elif path.suffix in (".json", ".jinja"):
                files[path.name] = path.read_text(encoding="utf-8")
    return files


def write_files(files: Mapping[str, str], folder: Path) -> None:
    for name, content in files.items():
        if Path(name).name != name:
            raise MetalmError(f"The stored tokenizer names the file {name!r}, outside its folder. It is damaged.")
        (folder / name).write_bytes(base64.b64decode(content) if name.endswith(_BINARY) else content.encode())


def tokenizer_from(files: Mapping[str, str]) -> Any:
    from transformers import AutoTokenizer

    if any(name.endswith(_BINARY) for name in files):
        # Such a tokenizer reads its files again whenever it is copied.
        return AutoTokenizer.from_pretrained(_kept_folder(tuple(files.items())).name, trust_remote_code=False)
    with tempfile.TemporaryDirectory() as folder:
        write_files(files, Path(folder))
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


@functools.cache
def _kept_folder(files: tuple[tuple[str, str], ...]) -> tempfile.TemporaryDirectory[str]:
    """A folder with these files, which the cache keeps alive until the process ends."""
    folder = tempfile.TemporaryDirectory()
    write_files(dict(files), Path(folder.name))
    return folder
