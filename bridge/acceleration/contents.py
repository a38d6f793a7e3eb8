"""All that a module holds and an engine has built in: weights, settings, parts and hooks."""

from __future__ import annotations

import argparse
import copy
import enum
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bridge import nesting
from bridge.acceleration.patches import Patch
from bridge.acceleration.reach import joined
from bridge.acceleration.site import Site
from bridge.export import code, holders

# The attribute that holds a value, as in "layer.0.scale", and the way down from there.
Key = tuple[str, tuple[Any, ...]]

HOOK = "a hook"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BY_VALUE = (*holders.PLAIN, frozenset, types.MethodType)
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_OWN = frozenset(vars(torch.nn.Module())) | {"generation_config"}
_GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]
# A longer container is data, such as a vocabulary, and counts by its identity.
_LONGEST, _DEEPEST = 256, 5
# A NumPy array has no mark of a write, so one up to this size is read at every call.
_ARRAY_BYTES = 1 << 16


class Contents:
    def __init__(self, site: Site) -> None:
        self.values: dict[Key, Any] = {}
        self.modules: dict[str, torch.nn.Module] = {}
        # The names of the plain attributes, as opposed to weights, parts and globals.
        self.attributes: set[str] = set()
        self._site = site
        self._holders: list[holders.Holder] = []
        # The containers that were read, and a copy of each. Comparing the two lists runs in C.
        self._live: list[Any] = []
        self._seen: set[int] = set()
        self._module(site.module, "")
        if len(self.modules) > 1:
            for hooks in _GLOBAL_HOOKS:
                self._hooks(hooks, "every module")
        for title, holder in site.mentions.outside:
            self._outside(title, copy.copy(holder))
        # What keeps any engine from standing for the module as it is now.
        self.obstacle = self._obstacle()
        self._copies = [dict(c) if isinstance(c, dict) else c.copy() for c in self._live]
        # One number in another tensor would compare as equal.
        self._single = [
            (live, key, value)
            for live in self._live
            if isinstance(live, dict)
            for key, value in live.items()
            if isinstance(value, torch.Tensor) and _has_one_element(value)
        ]

    def are_unchanged(self) -> bool:
        if any(holder.changed() for holder in self._holders):
            return False
        try:
            return self._live == self._copies and all(d[k] is v for d, k, v in self._single)
        except (RuntimeError, ValueError):  # Another tensor or array, which has no one truth.
            return False

    @property
    def tensors(self) -> dict[Key, torch.Tensor]:
        return {key: v for key, v in self.values.items() if isinstance(v, torch.Tensor)}

    def _obstacle(self) -> str:
        if any(module.training for module in self.modules.values()):
            return "It is in training mode. Call eval() on it."
        if hooked := [name for (name, _), value in self.values.items() if value is HOOK]:
            return f"There is a hook on {hooked[0] or 'it'}, which an engine would not call."
        return ""

    def _module(self, module: torch.nn.Module, path: str) -> None:
        self.values[path, ()] = type(module)
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        self.modules[path] = module
        own = vars(module)
        self._live.append(own)
        # The hooks around a forward that is swapped are still called.
        if path or self._site.method != "forward":
            for name in _HOOKS:
                self._hooks(own[name], path)
        self._live += [own[name] for name in _REGISTRIES if isinstance(own[name], dict)]
        for name, value in (item for registry in _REGISTRIES for item in own[registry].items()):
            self._value(value, joined(path, name), ())
        for name, value in [item for item in own.items() if item[0] not in _OWN]:
            self.attributes.add(joined(path, name))
            if not isinstance(value, Patch):
                self._value(value, joined(path, name), ())
            elif value.hidden is not None:
                self._value(value.hidden, joined(path, name), ())

    def _outside(self, title: str, holder: holders.Names) -> None:
        holder.saved = holder.read()
        self._holders.append(holder)
        for key, value in holder.items():
            name = title if isinstance(holder.owner, types.CellType) else joined(title, key)
            if isinstance(holder.owner, type):
                self.attributes.add(name)
            self._value(value, name, ())

    def _hooks(self, hooks: dict[int, Callable[..., Any]], path: str) -> None:
        self._live.append(hooks)
        for number, hook in hooks.items():
            if not _is_part_of_model(hook):
                self.values[path, (HOOK, number)] = HOOK

    def _value(self, value: Any, name: str, way: tuple[Any, ...]) -> None:
        if issubclass(type(value), torch.nn.Module):
            if len(way) < 2:
                self._module(value, ".".join([name, *map(str, way)]))
            return
        if type(value) is np.ndarray and value.nbytes <= _ARRAY_BYTES:
            self._holders.append(array := holders.Array(value, name))
            self.values[name, (*way, "values")] = array.saved
        container = vars(value) if _is_settings(type(value)) else value
        is_open = issubclass(type(container), dict | list | tuple | set)
        if not is_open or len(container) > _LONGEST or len(way) >= _DEEPEST:
            self.values[name, way] = value
            return
        if not isinstance(container, tuple):
            self._live.append(container)
        if isinstance(container, set):
            self.values[name, way] = frozenset(container)
            return
        for key, item in container.items() if isinstance(container, dict) else enumerate(container):
            self._value(item, name, (*way, key))


def is_same(first: Any, second: Any) -> bool:
    is_plain = nesting.is_constant(first) or isinstance(first, _BY_VALUE)
    return first is second or (is_plain and type(first) is type(second) and first == second)


def spelled(key: Key) -> str:
    return key[0] + "".join(f"[{step!r}]" for step in key[1])


def _has_one_element(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and tensor.numel() == 1


def _is_settings(kind: type) -> bool:
    """A configuration, or an object of the user's. A library's other objects count by identity."""
    if not kind.__dictoffset__ or issubclass(kind, type | torch.Tensor | dict | enum.Enum):
        return False
    is_plain = issubclass(kind, types.SimpleNamespace | argparse.Namespace)
    is_config = "config" in kind.__name__.lower()
    return is_plain or is_config or not code.is_library(kind)


def _is_part_of_model(hook: Any) -> bool:
    """torch computes a weight in a hook, and transformers gathers hidden states in one."""
    home = getattr(hook, "__module__", None) or ""
    return home.startswith(("torch.nn.utils.", "transformers."))
