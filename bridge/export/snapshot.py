"""All that a model holds at one moment, to see what a call changes and to undo that."""

from __future__ import annotations

import collections
import functools
import random
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.modules.lazy import LazyModuleMixin

from bridge.export import code, holders
from bridge.export.holders import Holder

# Nearest first, so that a model which holds its whole data set is still quick to save.
_MOST_CONTAINERS = 20_000
# The homes of Python's own classes that do nothing but hold attributes.
_NAMESPACES = ("argparse", "collections", "types", "_thread")
_REGISTRIES = ("_modules", "_buffers", "_parameters")
_WRAPPERS = (types.FunctionType, types.MethodType, functools.partial)
_MEMO = type(functools.cache(len))


@dataclass(frozen=True)
class Slot:
    holder: Holder
    key: Any

    @property
    def name(self) -> str:
        return self.holder.name(self.key)


class Snapshot:
    """Attributes at any depth; with `follows_code`, also the closures, globals and class attributes
    that the model's code names. `is_tracing` says that no operator may run.
    """

    def __init__(
        self,
        model: object,
        *,
        follows_code: bool = False,
        is_tracing: bool = False,
        examines: Callable[[str], bool] = code.is_examined,
    ) -> None:
        self.holders: list[Holder] = []
        # The names that the code mentions. A method is followed once its name is among them.
        self.words = {"forward"}
        self._follows_code = follows_code
        # Whether the code of a file is followed.
        self._examines = examines
        self._room = _MOST_CONTAINERS
        self._is_tracing = is_tracing
        self._methods: dict[str, list[Any]] = collections.defaultdict(list)
        self._globals: set[tuple[int, str]] = set()
        self._waiting: collections.deque[tuple[Any, str]] = collections.deque([(model, "self")])
        seen: dict[int, object] = {}
        while self._waiting:
            value, path = self._waiting.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                self._visit(value, path, seen)

    def changes(self) -> list[Slot]:
        return [Slot(holder, key) for holder in self.holders for key in holder.changed()]

    def restore(self) -> None:
        for holder in self.holders:
            holder.restore()

    def slots(self) -> Iterator[tuple[Slot, Any]]:
        for holder in self.holders:
            for key, value in holder.items():
                yield Slot(holder, key), value

    def substitute(self, stand_in: Callable[[Slot, Any], Any]) -> None:
        """Puts in each slot what `stand_in` gives for it, unless that is None."""
        for slot, value in self.slots():
            if (other := stand_in(slot, value)) is not None:
                slot.holder.put(slot.key, other)

    def _hold(self, holder: Holder) -> None:
        self.holders.append(holder)
        self._waiting += (
            (value, holder.name(key))
            for key, value in holder.items()
            if not issubclass(type(value), holders.PLAIN)
        )

    def _visit(self, value: Any, path: str, seen: dict[int, object]) -> None:
        # By type, since isinstance would wake a lazy object.
        kind: type = type(value)
        if issubclass(kind, torch.Tensor):
            if self._is_tracing:
                self._hold(holders.TensorVersion(value, path))
            elif kind in (torch.Tensor, torch.nn.Parameter) and is_dense(value):
                self._hold(holders.TensorValues(value, path))
        elif issubclass(kind, np.ndarray):
            self._hold(holders.Array(value, path))
        elif issubclass(kind, holders.GENERATORS):
            if not issubclass(kind, random.SystemRandom):
                self._hold(holders.Generator(value, path))
        elif issubclass(kind, _WRAPPERS) or kind is _MEMO:
            self._visit_function(value, path)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif issubclass(kind, torch.nn.Module):
            self._visit_module(value, path, seen)
        elif not issubclass(kind, types.ModuleType):
            self._visit_object(value, path, seen)

    def _visit_module(self, module: Any, path: str, seen: dict[int, object]) -> None:
        own = vars(module)
        if isinstance(module, LazyModuleMixin):  # Its first call changes its class, for good.
            self.holders.append(holders.Attributes(own, path))
            self._waiting += ((child, f"{path}.{name}") for name, child in own["_modules"].items())
            return
        for registry in (own[name] for name in _REGISTRIES if isinstance(own.get(name), dict)):
            seen[id(registry)] = registry
            self._hold(holders.Attributes(registry, path))
        self._hold(holders.Attributes(own, path))
        self._waiting.append((type(module), ""))

    def _visit_object(self, value: Any, path: str, seen: dict[int, object]) -> None:
        kind: type = type(value)
        # A module's many empty lists of hooks do not count.
        if kind not in (dict, collections.OrderedDict, set) or value:
            self._room -= 1
            if self._room < 0:
                return
        if issubclass(kind, dict):
            self._hold(holders.Items(value, path))
        elif issubclass(kind, holders.SEQUENCES):
            self._hold(holders.Elements(value, path))
        elif issubclass(kind, tuple):
            self._waiting += ((item, f"{path}[{index}]") for index, item in enumerate(value))
        if _is_open(kind):
            own = getattr(value, "__dict__", None)
            if isinstance(own, dict) and id(own) not in seen:
                seen[id(own)] = own
                self._hold(holders.Attributes(own, path))
            if names := code.slots_of(kind):
                self._hold(holders.Members(value, path, names))
            self._waiting.append((kind, ""))

    def _visit_class(self, kind: type) -> None:
        if not self._follows_code:
            return
        self._waiting += ((base, "") for base in kind.__bases__)
        if not self._examines(code.file_of(kind)):
            return
        self.holders.append(holders.Members(kind, kind.__name__, ()))
        for name, member in vars(kind).items():
            inner = member
            if isinstance(member, staticmethod | classmethod):
                inner = member.__func__
            elif isinstance(member, property | functools.cached_property):
                inner = member.fget if isinstance(member, property) else member.func
            is_implied = name.startswith("__") and callable(inner) and name != "__init__"
            found = inner, f"{kind.__name__}.{name}"
            (self._waiting if is_implied or name in self.words else self._methods[name]).append(
                found
            )

    def _visit_function(self, function: Any, path: str) -> None:
        if not self._follows_code:
            return
        if isinstance(function, functools.partial):
            self._waiting += (
                (part, path) for part in (function.func, function.args, function.keywords)
            )
        elif isinstance(function, types.MethodType):
            self._waiting += ((function.__func__, path), (function.__self__, f"{path}.__self__"))
        elif not isinstance(function, types.FunctionType):
            self._hold(holders.Memo(function, path))
            self._waiting.append((function.__wrapped__, path))
        else:
            self._visit_code(function)

    def _visit_code(self, function: types.FunctionType) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        closure = [holders.Members(cell, name, ("cell_contents",)) for name, cell in cells]
        if not self._examines(function.__code__.co_filename):
            # It may be a flag, imported under another name.
            self.words.add(function.__name__)
            # Of a library's decorator, only what it wraps is the model's.
            held = (value for cell in closure for _, value in cell.items())
            self._waiting += ((value, "") for value in held if issubclass(type(value), _WRAPPERS))
            return
        title = function.__name__
        for holder in (*closure, holders.Attributes(vars(function), title)):
            self._hold(holder)
        self._hold(holders.Members(function, title, ("__defaults__", "__kwdefaults__")))
        words = list(dict.fromkeys(code.mentioned(function.__code__)))
        for word in {*words, *code.texts(function.__code__)} - self.words:
            self.words.add(word)
            self._waiting += self._methods.pop(word, ())
        self._visit_globals(function, words)

    def _visit_globals(self, function: types.FunctionType, words: list[str]) -> None:
        """Also those of the modules that the code imports or names."""
        own = function.__globals__
        spaces, opened = [(own, "", code.global_names(function.__code__))], {id(own)}
        imported = [sys.modules.get(word) for word in words]
        for names, path, wanted in spaces:
            new = [word for word in wanted if (id(names), word) not in self._globals]
            self._globals.update((id(names), word) for word in new)
            self._hold(holders.Names(names, path, new))
            for value in (*imported, *map(names.get, wanted)):
                if type(value) is not types.ModuleType or id(vars(value)) in opened:
                    continue
                if self._examines(code.file_of(value)):
                    opened.add(id(vars(value)))
                    spaces.append((vars(value), value.__name__, words))


def is_dense(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return tensor.layout == torch.strided and not is_special


@functools.lru_cache(maxsize=1024)
def _is_open(kind: type) -> bool:
    """Not a lock, a queue, a logger or the like, which other threads use too."""
    return kind.__module__ in _NAMESPACES or code.is_model_code(code.file_of(kind))
