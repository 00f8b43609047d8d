"""What a function was built with, such as the length of a schedule, found without calling it."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from types import CodeType
from typing import Any

import numpy as np
import torch

from confser.checkpoint import digest, mark, nodes, pack

_MAX_DEPTH = 6


def is_function(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, partial)


def constants_of(function: Any, prefix: str) -> dict[str, Any]:
    """The marks of its code and of the values that it names. Text is a digest, since it may be a secret."""
    return {
        name: digest([pack(marked)]) if isinstance(marked := mark(value), str | list) else marked
        for name, value in _constants(function, prefix, (), _MAX_DEPTH)
    }


def _constants(value: Any, path: str, names: Collection[str], depth: int) -> Iterator[tuple[str, Any]]:
    """Of an object, only the attributes and items with these names count."""
    is_list = isinstance(value, list | tuple) and nodes.PRIMITIVES.issuperset(map(type, value))
    if is_list or type(value) in nodes.PRIMITIVES or isinstance(value, np.number | np.ndarray):
        yield path, value
        return
    if not depth or isinstance(value, torch.Tensor):
        return
    parts: Mapping[str, Any]
    if isinstance(value, partial):
        parts = {"function": value.func, **_numbered(value.args), **value.keywords}
    elif inspect.ismethod(value):
        parts, names = {"function": value.__func__, "self": value.__self__}, _names_in(value.__func__)
    elif inspect.isfunction(value):
        parts, names = _parts_of(value), _names_in(value)
    else:
        own = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        parts = {name: own[name] for name in names if name in own}
    for name, part in parts.items():
        yield from _constants(part, f"{path}/{name}", names, depth - 1)


def _parts_of(function: Any) -> Mapping[str, Any]:
    code = function.__code__
    parts = {name: function.__globals__[name] for name in _names_in(function) if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != type(cell)():  # It is empty until the script has set the variable.
            parts[name] = cell.cell_contents
    text = [each for inner in _codes_in(code) for each in (inner.co_code, *inner.co_names, *inner.co_consts)]
    parts["code"] = [each for each in text if type(each) in nodes.PRIMITIVES]
    return parts | _numbered(function.__defaults__ or ()) | (function.__kwdefaults__ or {})


def _numbered(arguments: tuple[Any, ...]) -> dict[str, Any]:
    return {f"argument {number}": each for number, each in enumerate(arguments)}


def _names_in(function: Any) -> list[str]:
    codes = _codes_in(function.__code__) if inspect.isfunction(function) else ()
    return sorted({each for code in codes for each in (*code.co_names, *code.co_consts) if type(each) is str})


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _codes_in(each)
