"""A checksum of Python values that is the same in another process where they are the same."""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import hashlib
import itertools
import logging
import os
import sys
import types
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bridge.export.code import attributes_of, is_installed, is_library, mentioned, texts
from bridge.runtime import arrays

# A model that holds more than this is not cached, since a part left out could hide a setting.
_MOST_VALUES = 2_000_000
_PLAIN = (type(None), bool, int, float, complex, str, bytes, slice, range, type(...))
_SET_MEMBERS = (*_PLAIN, tuple, enum.Enum)
_BY_NAME_ALONE = (types.ModuleType, logging.Logger, types.BuiltinFunctionType)


class Digest:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        # By id: the order in which it was met, and what keeps its id from meaning another object.
        self._seen: dict[int, tuple[int, object]] = {}
        self._order = itertools.count()
        self._room = _MOST_VALUES
        self._environment = dict(os.environ)

    def __str__(self) -> str:
        return self._hash.hexdigest()[:24]

    def know(self, value: object) -> bool:
        """From now on `value` counts by identity alone. Returns whether it did already."""
        key, seen = id(value), self._seen
        if key in seen:
            return True
        # Holding every tensor of a run would take as much memory as training does.
        held = weakref.ref(value, lambda _: seen.pop(key)) if arrays.is_torch(value) else value
        seen[key] = next(self._order), held
        return False

    def add_file(self, path: Path) -> None:
        with path.open("rb") as file:
            self._hash.update(hashlib.file_digest(file, "sha256").digest())

    def add(self, value: Any) -> None:
        self._room -= 1
        if self._room < 0:
            raise OverflowError("too many values")
        self._text(type(value).__qualname__)
        if isinstance(value, _PLAIN):
            self._text(repr(value))
            # The model may read the variable of that name, on a branch that the example skips.
            if isinstance(value, str) and len(value) > 1 and value in self._environment:
                self._text(self._environment[value])
        elif isinstance(value, tuple | list | collections.deque):
            self._text(str(len(value)))
            for item in value:
                self.add(item)
        elif isinstance(value, set | frozenset):
            self.add(sorted(repr(item) for item in value if isinstance(item, _SET_MEMBERS)))
        elif self.know(value):
            self._text(str(self._seen[id(value)][0]))
        else:
            self._object(value)

    def add_code(self, code: types.CodeType, names: Mapping[str, Any]) -> None:
        """The code, and for the user's own, the values of the global `names` that it mentions."""
        self.add(code)
        words = [] if is_installed(code.co_filename) else mentioned(code)
        found = [names.get(word) for word in words]
        # What the code imports for itself, or reaches as `package.module`.
        package = names.get("__package__")
        modules = [sys.modules.get(name) for word in words for name in (word, f"{package}.{word}")]
        found += [module for module in modules if module is not None and not is_library(module)]
        opened = set()
        for value in found:
            if not isinstance(value, types.ModuleType):
                self.add(value)
            elif value not in opened:
                opened.add(value)
                inner = [vars(value).get(word) for word in (*words, *texts(code))]
                found += filter(is_setting, inner) if is_library(value) else inner

    def _object(self, value: Any) -> None:
        if _is_array(value):
            array = arrays.to_numpy(value)
            self._text(f"{array.dtype}{array.shape}")
            self._hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        elif isinstance(value, Mapping):
            self.add([part for pair in value.items() for part in pair])
            self.add(getattr(value, "__dict__", None) if value is not os.environ else None)
        elif isinstance(value, types.CodeType):
            # The lines too, since the report cites them.
            lines = value.co_firstlineno, value.co_linetable
            self.add((value.co_code, value.co_consts, value.co_names, *lines))
        elif isinstance(value, types.FunctionType):
            self.add_code(value.__code__, value.__globals__)
            if not is_installed(value.__code__.co_filename):
                cells = [cell.cell_contents for cell in value.__closure__ or ()]
                self.add([value.__defaults__, value.__kwdefaults__, *cells])
        elif isinstance(value, types.MethodType):
            is_users = not is_installed(
                getattr(value.__func__, "__globals__", {}).get("__file__", "")
            )
            self.add((value.__func__, value.__self__ if is_users else None))
        elif isinstance(value, staticmethod | classmethod):
            self.add(value.__func__)
        elif isinstance(value, property):
            self.add(value.fget)
        elif isinstance(value, functools.partial):
            self.add((value.func, value.args, value.keywords))
        elif isinstance(value, type):
            self._text(value.__qualname__)
            for base in (base for base in value.__mro__ if not is_library(base)):
                self.add({k: v for k, v in vars(base).items() if k[:2] != "__" or callable(v)})
        elif isinstance(value, types.ModuleType) and not is_library(value):
            self.add(settings_of(value))
        elif isinstance(value, contextvars.ContextVar):
            self.add(value.get(None))
        elif isinstance(value, _BY_NAME_ALONE):
            self._text(getattr(value, "__name__", ""))
        elif (held := attributes_of(value)) or not is_library(type(value)):
            self.add((type(value), _without_hashes(held)))
        elif "0x" not in (text := repr(value)):
            self._text(text)

    def _text(self, text: str) -> None:
        self._hash.update(f"{len(text)}:{text}".encode(errors="backslashreplace"))


def _without_hashes(attributes: dict[str, Any]) -> dict[str, Any]:
    """A kept `hash()`, as in transformers' generation settings, differs from process to process."""
    kept = {
        name: value
        for name, value in attributes.items()
        if not (isinstance(value, int) and name.startswith("_") and name.endswith("_hash"))
    }
    return attributes if len(kept) == len(attributes) else kept


def _is_array(value: object) -> bool:
    return arrays.is_torch(value) or isinstance(value, np.ndarray | np.generic)


def is_setting(value: object) -> bool:
    """A number, a string, or a container of such: what a library keeps its own settings in."""
    if type(value) in (tuple, list, dict):
        items: Any = value
        return all(map(is_setting, items.values() if isinstance(items, dict) else items))
    return isinstance(value, bool | int | float | str)


def settings_of(module: types.ModuleType) -> dict[str, Any]:
    """A module's globals, but for its code and imports."""
    return {
        name: value
        for name, value in vars(module).items()
        if not (name.startswith("__") or callable(value) or isinstance(value, types.ModuleType))
        and (is_setting(value) or not is_library(module))
    }
