"""What an application holds, at any depth: its modules, and its random generators."""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from bridge.export import code, holders

# Nearest first, so that an application which holds its whole data set is still quick to search.
_MOST_OBJECTS = 100_000
_CLOSED = (*holders.PLAIN, type, types.ModuleType, torch.Tensor)


def modules_of(target: Any) -> dict[str, torch.nn.Module]:
    """By path, as in "unet.mid_block". A target that is a module has the path ""."""
    return {path: value for path, value in _reached(target) if isinstance(value, torch.nn.Module)}


def generators_of(*roots: Any) -> list[Any]:
    kinds = (torch.Generator, *holders.GENERATORS)
    return [value for _, value in _reached(roots) if issubclass(type(value), kinds)]


def joined(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def _reached(root: Any) -> Iterator[tuple[str, Any]]:
    waiting = collections.deque([("", root)])
    seen: dict[int, object] = {}
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value = waiting.popleft()
        if id(value) in seen:
            continue
        is_module = issubclass(type(value), torch.nn.Module)
        parts = value.named_modules(prefix=path) if is_module else [(path, value)]
        for own_path, part in parts:
            if id(part) not in seen:
                seen[id(part)] = part
                yield own_path, part
                waiting += (
                    (own_path if name is None else joined(own_path, name), item)
                    for name, item in _members(part)
                    if not issubclass(type(item), _CLOSED) and not _is_empty(item)
                )


def _is_empty(value: Any) -> bool:
    return type(value) in (dict, collections.OrderedDict, set, list, tuple) and not value


def _members(value: Any) -> Iterable[tuple[object, Any]]:
    """By type, since isinstance would wake a lazy object."""
    kind = type(value)
    if issubclass(kind, tuple | list | collections.deque):
        return enumerate(list(value))
    if issubclass(kind, types.MethodType):
        return [(None, value.__self__), (None, value.__func__)]
    if issubclass(kind, functools.partial):
        return [(None, value.func), *enumerate(value.args), *value.keywords.items()]
    if issubclass(kind, types.FunctionType):
        return _named_by(value).items()
    is_open = issubclass(kind, torch.nn.Module) or kind.__module__ in ("argparse", "collections")
    is_open = is_open or kind is types.SimpleNamespace or code.is_model_code(code.file_of(kind))
    items = list(dict.items(value)) if issubclass(kind, dict) else []
    return [*items, *(code.attributes_of(value).items() if is_open else ())]


def _named_by(function: types.FunctionType) -> Mapping[str, Any]:
    """The closure and globals of a function of the user's."""
    if not code.is_users(function.__code__.co_filename):
        return {}
    found = {name: function.__globals__.get(name) for name in code.global_names(function.__code__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # A variable that has no value yet.
            found[name] = cell.cell_contents
    return found
