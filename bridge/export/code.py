"""Questions about Python code and objects: whose they are, and what they name or hold."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import types
from pathlib import Path
from typing import Any

from graph_fixes.origin import is_user_file

_STANDARD_LIBRARY = (str(Path(functools.__file__).parent), "<frozen")


def _is_package(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def is_installed(file: str) -> bool:
    return _is_package(file) or file.startswith(_STANDARD_LIBRARY)


@functools.cache
def is_model_code(file: str) -> bool:
    """The user's or a library's, but not Python's, NumPy's, torch's or ours."""
    is_python = is_installed(file) and not _is_package(file)
    return is_user_file(file) and not is_python and "-packages/numpy/" not in file


@functools.cache
def is_examined(file: str) -> bool:
    """Model code, but for transformers', whose flags only skip checks and short cuts."""
    return is_model_code(file) and "-packages/transformers/" not in file


@functools.cache
def is_users(file: str) -> bool:
    return is_user_file(file) and not is_installed(file)


def file_of(value: type | types.ModuleType) -> str:
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
    if module is None:
        return "<string>"
    names = vars(module)
    # A module made by hand has no spec, and a package with no __init__.py has only folders.
    is_built_in = names.get("__spec__") is not None and module.__name__ != "__main__"
    folder = next(iter(names.get("__path__") or ()), None) if not names.get("__file__") else None
    return str(names.get("__file__") or folder or ("<frozen" if is_built_in else "<string>"))


def is_library(value: type | types.ModuleType) -> bool:
    return not is_users(file_of(value))


def mentioned(code: types.CodeType) -> list[str]:
    """The globals, attributes and imports that it names, with those of the functions inside it."""
    inner = (part for part in code.co_consts if isinstance(part, types.CodeType))
    return [*code.co_names, *(name for part in inner for name in mentioned(part))]


# A model of sentence-transformers leads to thousands of functions, at every snapshot.
@functools.lru_cache(maxsize=1 << 16)
def global_names(code: types.CodeType) -> list[str]:
    inner = (part for part in code.co_consts if isinstance(part, types.CodeType))
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    return list(dict.fromkeys([*own, *(name for part in inner for name in global_names(part))]))


def texts(code: types.CodeType) -> list[str]:
    inner = (part for part in code.co_consts if isinstance(part, types.CodeType))
    own = (part for part in code.co_consts if isinstance(part, str))
    return [*own, *(text for part in inner for text in texts(part))]


@functools.lru_cache(maxsize=1024)
def slots_of(kind: type) -> tuple[str, ...]:
    """Not one that a subclass hides, as behind a property."""
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (pair for base in bases for pair in vars(base).items())
    slots = ((name, m) for name, m in members if isinstance(m, types.MemberDescriptorType))
    return tuple(name for name, slot in slots if inspect.getattr_static(kind, name) is slot)


def attributes_of(value: object) -> dict[str, Any]:
    own = getattr(value, "__dict__", None) or {}
    kind: type = type(value)
    slots = {name: getattr(value, name) for name in slots_of(kind) if hasattr(value, name)}
    return {**own, **slots} if slots else own
