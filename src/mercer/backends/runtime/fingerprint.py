"""A digest of everything that a compiled function depends on, which names it in Numba's cache.

Numba detects a change only in the function's own file. However, it also compiles in the functions
that it calls, the code that their intrinsics emit, and the value of each global, such as the width
of a SIMD panel. These dependencies are found by following names, so no list of files is maintained.
"""

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import numpy as np

_PACKAGE = __name__.partition(".")[0]


def compute_fingerprint(*roots: object) -> str:
    """Return a digest of `roots`, and of the package's sources and constants that they refer to."""
    return hashlib.sha256(b"\0".join(_serialize_dependencies(roots, {}))).hexdigest()[:16]


@functools.cache
def _hash_module_source(module: str) -> bytes:
    return hashlib.sha256(Path(inspect.getfile(sys.modules[module])).read_bytes()).digest()


def _is_in_package(module: str | None) -> bool:
    return (module or "").partition(".")[0] == _PACKAGE


def _serialize_dependencies(value: object, visited: dict[int, object]) -> Iterator[bytes]:
    """Yield bytes that identify `value` and, recursively, what it refers to.

    `visited` maps ids to objects already seen, and keeps them alive so that no id is reused.
    """
    children: list[object] = []
    if isinstance(value, str | bytes | int | float | np.generic | np.dtype):
        yield repr(value).encode()
    elif isinstance(value, np.ndarray):
        children = [value.dtype, value.tolist()]
    elif isinstance(value, tuple | list):
        children = list(value)
    elif isinstance(value, set | frozenset):
        children = sorted(value, key=repr)
    elif isinstance(value, dict):
        children = list(value.items())
    elif isinstance(value, property):
        children = [value.fget]
    elif isinstance(value, CodeType):  # a file may have been replaced since it was imported
        children = [value.co_code, value.co_names, value.co_consts]
    elif not isinstance(value, ModuleType) and id(value) not in visited:
        visited[id(value)] = value
        if hasattr(value, "__wrapped__"):
            children = [value.__wrapped__]
        elif isinstance(value, FunctionType | type) and _is_in_package(value.__module__):
            yield _hash_module_source(value.__module__)
            children = (
                _list_class_dependencies(value)
                if isinstance(value, type)
                else _list_function_dependencies(value)
            )
    for child in children:
        yield from _serialize_dependencies(child, visited)


def _list_class_dependencies(cls: type) -> list[object]:
    """Return the base classes of `cls`, and the values of its class attributes."""
    return [cls.__bases__, *vars(cls).values()]


def _list_function_dependencies(function: FunctionType) -> list[object]:
    """Return the code, defaults and closure of `function`, and the globals that it names."""
    names = sorted(set(_iterate_names(function.__code__)))
    referenced = [function.__globals__.get(name) for name in names]
    modules = [
        value
        for value in referenced
        if isinstance(value, ModuleType) and _is_in_package(value.__name__)
    ]
    referenced += [vars(module).get(name) for module in modules for name in names]
    closure_values = [closure_cell.cell_contents for closure_cell in function.__closure__ or ()]
    return [
        function.__code__,
        function.__defaults__,
        function.__kwdefaults__,
        closure_values,
        referenced,
    ]


def _iterate_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in `code` and in the functions nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)
