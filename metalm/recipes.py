"""Find the packaged YAML recipes."""

import atexit
import shutil
import tempfile
from pathlib import Path

from datamodules.errors import MetalmError, suggestion
from datamodules.files import reaching, resolve_url

_PACKAGE = Path(__file__).resolve().parent
# Inside the package in a wheel, and beside it in a checkout.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def find_config(name: str) -> str:
    """The local path of a config that is given as a file, a bucket's URL or a recipe. A file wins over a recipe."""
    if "://" in name and not name.startswith(("http://", "https://")):
        return _local_copy(name)
    if Path(name).is_file():
        return name
    stem = name.removesuffix(".yaml")
    if stem in recipe_names():
        return str(_FOLDER / f"{stem}.yaml")
    raise MetalmError(
        f"{name!r} is neither a file nor a recipe.{suggestion(name, recipe_names())} "
        f"The recipes are: {', '.join(recipe_names())}."
    )


def _local_copy(url: str) -> str:
    """Download a config from a bucket. The copy is removed when this process ends."""
    filesystem, path = resolve_url(url)
    with reaching(url):
        content = filesystem.cat_file(path)
    folder = tempfile.mkdtemp(prefix="metalm-config-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    copy = Path(folder, Path(path).name)
    copy.write_bytes(content)
    return str(copy)
