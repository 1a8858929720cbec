"""Cache keys: a step's revision, its options with defaults resolved, and the inputs it reads."""

import ast
from functools import cache
from pathlib import Path
from typing import NamedTuple

from edge_rec.core.reading import digest

SOURCE_ROOT = Path(__file__).parents[2]


def cache_key(module: str, options: object, inputs: object) -> str:
    """Of the step that `module` holds. `options` and `inputs` are anything that JSON can hold."""
    return digest([revision(module), options, inputs])


@cache
def revision(module: str) -> str:
    """A hash of the code of a module and of all of edge-rec that it can reach.

    It is computed, because a number that is raised by hand can be forgotten. Comments,
    docstrings and formatting do not count.
    """
    code, waiting = {}, {module}
    while waiting:
        name = waiting.pop()
        if name not in code and (path := _source_file(name)):
            source = _read_source(path)
            code[name] = source.code
            waiting |= source.names
    return digest(code)


class _Source(NamedTuple):
    code: str
    names: set[str]
    """The dotted names that it imports, or holds as strings to import later."""


def _source_file(name: str) -> Path | None:
    base = SOURCE_ROOT.joinpath(*name.split("."))
    return next((p for p in (base.with_suffix(".py"), base / "__init__.py") if p.is_file()), None)


@cache
def _read_source(path: Path) -> _Source:
    tree, names = ast.parse(path.read_bytes()), set()
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(module=str(module)):
                names |= {module, *(f"{module}.{alias.name}" for alias in node.names)}
            case ast.Expr(value=ast.Constant() as docstring):
                docstring.value = ""
            case ast.Constant(value=str(text)):
                names.add(text)
    return _Source(ast.unparse(tree), {name for name in names if name.startswith("edge_rec.")})
