"""A checksum of Python values that is the same in another process where they are the same."""

from __future__ import annotations

import functools
import hashlib
import itertools
import logging
import sys
import types
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bridge.runtime import arrays

# Deep enough for a module's configuration, without wandering through the whole program.
_DEEPEST = 6
_PLAIN = (type(None), bool, int, float, complex, str, bytes, slice, range, type(...))
_STANDARD_LIBRARY = (str(Path(functools.__file__).parent), "<frozen")
_BY_NAME_ALONE = (types.ModuleType, logging.Logger, types.BuiltinFunctionType)


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file or file.startswith(_STANDARD_LIBRARY)


class Digest:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        # By id: the order in which it was met, and what keeps its id from meaning another object.
        self._seen: dict[int, tuple[int, object]] = {}
        self._order = itertools.count()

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

    def add(self, value: Any, depth: int = 0) -> None:
        self._text(type(value).__qualname__)
        if isinstance(value, _PLAIN):
            self._text(repr(value))
        elif isinstance(value, tuple | list):
            self._text(str(len(value)))
            for item in value if depth < _DEEPEST else ():
                self.add(item, depth + 1)
        elif isinstance(value, set | frozenset):
            self.add(sorted(repr(item) for item in value if isinstance(item, _PLAIN)), depth)
        elif depth < _DEEPEST or _is_array(value):
            if self.know(value):
                self._text(str(self._seen[id(value)][0]))
            else:
                self._object(value, depth)

    def add_code(self, code: types.CodeType, names: Mapping[str, Any]) -> None:
        """The code, and for the user's own, the values of the global `names` that it mentions."""
        self.add(code)
        for name in () if is_installed(code.co_filename) else _mentioned(code):
            value = names.get(name)
            if isinstance(value, types.ModuleType) and not _is_library(value):
                value = [vars(value).get(attribute) for attribute in _mentioned(code)]
            self.add(value)

    def _object(self, value: Any, depth: int) -> None:
        if _is_array(value):
            array = arrays.to_numpy(value)
            self._text(f"{array.dtype}{array.shape}")
            self._hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        elif isinstance(value, Mapping):
            self.add([part for pair in value.items() for part in pair], depth)
        elif isinstance(value, types.CodeType):
            # The lines too, since the report cites them.
            lines = value.co_firstlineno, value.co_linetable
            self.add((value.co_code, value.co_consts, value.co_names, *lines))
        elif isinstance(value, types.FunctionType):
            self.add_code(value.__code__, value.__globals__)
            if not is_installed(value.__code__.co_filename):
                cells = [cell.cell_contents for cell in value.__closure__ or ()]
                self.add([value.__defaults__, value.__kwdefaults__, *cells], depth)
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            self.add(value.__func__, depth)
        elif isinstance(value, property):
            self.add(value.fget, depth)
        elif isinstance(value, functools.partial):
            self.add((value.func, value.args, value.keywords), depth)
        elif isinstance(value, type):
            self._text(value.__qualname__)
            for base in (base for base in value.__mro__ if not _is_library(base)):
                self.add({k: v for k, v in vars(base).items() if k[:2] != "__" or callable(v)})
        elif isinstance(value, _BY_NAME_ALONE):
            self._text(getattr(value, "__name__", ""))
        elif getattr(value, "__dict__", None):
            self.add((type(value), _without_hashes(vars(value))), depth)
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


def _is_library(value: type | types.ModuleType) -> bool:
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
    if module is None or module.__name__ == "__main__":
        return False
    return is_installed(getattr(module, "__file__", None) or "<frozen")


def _mentioned(code: types.CodeType) -> list[str]:
    inner = (part for part in code.co_consts if isinstance(part, types.CodeType))
    return [*code.co_names, *(name for part in inner for name in _mentioned(part))]
