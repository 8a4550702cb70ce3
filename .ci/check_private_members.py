"""Fail if a package uses a name with a leading underscore that only another of our packages defines."""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("metalm", "callbacks", "lightning_modules", "datamodules")


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


def is_self(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def definitions(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            yield node.attr


def uses(tree: ast.AST) -> Iterator[tuple[int, str]]:
    """Members and imported names, also through `getattr`, `hasattr` and `setattr`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.lineno, node.attr
        elif isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] in PACKAGES:
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            yield node.lineno, str(getattr(node.args[1], "value", ""))


def crossings(root: Path) -> Iterator[str]:
    """A package is a folder. A name that none of ours defines is a library's."""
    trees = {path: ast.parse(path.read_bytes()) for package in PACKAGES for path in (root / package).rglob("*.py")}
    homes = defaultdict(set)
    for path, tree in trees.items():
        for name in filter(is_private, definitions(tree)):
            homes[name].add(path.parent)
    for path, tree in trees.items():
        for line, name in uses(tree):
            if name in homes and path.parent not in homes[name]:
                owner = min(homes[name]).relative_to(root)
                yield f"{path.relative_to(root)}:{line}: {name} is private to {owner}. Give it a plain name there."


if __name__ == "__main__":
    sys.exit("\n".join(sorted(crossings(Path(sys.argv[1]) if sys.argv[1:] else ROOT))) or 0)
