"""Names a value in a way that holds in another process, so that a stored engine is found again."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import types
from typing import Any

import numpy as np

from bridge import nesting
from bridge.export import code, holders
from bridge.pipeline.reuse.digest import Digest, is_setting


def digest(*values: object) -> str:
    found = Digest()
    found.add(values)
    return str(found)


def described(value: Any) -> str:
    """Code counts by its text alone: what it names outside itself is described by itself."""
    kind = type(value)
    if issubclass(kind, frozenset):
        return repr(sorted(map(described, value)))
    if kind is str and os.path.isabs(value):
        # Where a model was loaded from, which differs from host to host.
        return "a path"
    if issubclass(kind, holders.PLAIN) or nesting.is_constant(value):
        return repr(value)
    if issubclass(kind, type):
        return _described_class(value)
    if issubclass(kind, types.MethodType | staticmethod | classmethod):
        return described(value.__func__)
    if issubclass(kind, property):
        return described(value.fget)
    if issubclass(kind, functools.partial):
        parts = (value.func, *value.args, *value.keywords.values())
        return repr([*map(described, parts), *value.keywords])
    if issubclass(kind, types.FunctionType):
        body = inspect.unwrap(value)
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return digest(getattr(body, "__code__", None), [*map(described, defaults)])
    if issubclass(kind, np.ndarray) or is_setting(value):
        return digest(value)
    return value.__name__ if kind is types.BuiltinFunctionType else kind.__qualname__


def _described_class(kind: type) -> str:
    """A library's by its release. The members of the user's are among a module's contents."""
    homes = {base.__module__.partition(".")[0] for base in kind.__mro__ if code.is_library(base)}
    releases = sorted(str(vars(sys.modules[h]).get("__version__")) for h in homes & {*sys.modules})
    return f"{kind.__qualname__} {releases}"
