"""Find the packaged YAML recipes."""

from pathlib import Path

from datamodules.errors import MetalmError, suggestion

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package in a wheel, and beside it in a checkout.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def find_config(name: str) -> str:
    """A file of that name wins over a recipe."""
    if Path(name).is_file():
        return name
    if (stem := name.removesuffix(".yaml")) in recipe_names():
        return str(_FOLDER / f"{stem}.yaml")
    raise MetalmError(
        f"{name!r} is neither a file nor a recipe.{suggestion(name, recipe_names())} "
        f"The recipes are: {', '.join(recipe_names())}."
    )
