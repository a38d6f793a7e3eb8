"""Traces one of the layers that are alike, and lets it stand for the others.

Layers are alike if their attributes and arguments are, apart from their weights, their input, and
their part of the cache. The one that is traced cannot see its number, so nothing hangs on that.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import _pytree as pytree

from bridge.export.repeats import TracedCall

# The first may differ, and the second is traced.
FEWEST_LAYERS = 4
_NUMBER = "layer_idx"
_MEMBERS = frozenset({"_modules", "_parameters"})
_PLAIN = (bool, int, float, str, torch.dtype, type(None))


class SealedNumber:
    """A layer's number, which only its cache can read."""

    def __init__(self, number: int) -> None:
        self.number = number

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("the layer depends on its number")

    __eq__ = __ne__ = __bool__ = __str__ = __repr__ = _refuse
    __hash__ = None  # type: ignore[assignment]


class ByLayer(list[Any]):
    """What a cache holds for each layer."""

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(unsealed(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(unsealed(index), value)

    def get(self, index: Any, default: Any = None) -> Any:
        return self[index] if unsealed(index) < len(self) else default


def unsealed(index: Any) -> Any:
    return index.number if isinstance(index, SealedNumber) else index


@dataclass(frozen=True)
class CacheParts:
    # Each layer takes the next of `past` for each that it adds to `new`.
    past: Sequence[Tensor] = ()
    new: list[Tensor] = field(default_factory=list)
    # Two for each layer.
    cross: Sequence[Tensor] = ()


@dataclass(frozen=True)
class _Traced:
    call: TracedCall
    # How many of its results went into the cache, which come last.
    kept: int
    # What it returned, and what it was given. Those keep their ids from being used again.
    returned: Any
    arguments: Any


@contextlib.contextmanager
def traced_once(root: Module, cache: CacheParts) -> Iterator[None]:
    """Around the trace of a call of `root`."""
    traced: dict[Hashable, _Traced] = {}
    with contextlib.ExitStack() as undo:
        for path, number, layer in _layers(root, ""):
            if (kind := _kind(layer, number)) is not None:
                own = _Layer(path, number, layer, kind, cache, traced)
                vars(layer)["forward"] = own.forward
                undo.callback(vars(layer).pop, "forward")
        yield


def has_layers(root: Module) -> bool:
    return any(_layers(root, ""))


def _layers(module: Module, prefix: str) -> Iterator[tuple[str, int, Module]]:
    """Not the first of a list, whose input others may read, nor those of a list inside a layer."""
    for name, child in module.named_children():
        if not isinstance(child, torch.nn.ModuleList):
            yield from _layers(child, f"{prefix}{name}.")
        elif len(set(child)) == len(child) >= FEWEST_LAYERS:
            yield from ((f"{prefix}{name}.{n}", n, child[n]) for n in range(1, len(child)))


def _kind(layer: Module, number: int) -> Any:
    """None for one with buffers, whose values a trace may read."""
    if "forward" in vars(layer) or any(True for _ in layer.buffers()):
        return None
    return tuple(
        (
            name,
            type(part),
            tuple(
                (key, _fact(value, part))
                for key, value in vars(part).items()
                if key not in _MEMBERS and not (key == _NUMBER and value == number)
            ),
            tuple((key, own.shape, own.dtype) for key, own in part.named_parameters(recurse=False)),
        )
        for name, part in layer.named_modules()
    )


def _fact(value: Any, owner: Module | None = None) -> Any:
    """Equal for values that are the same, or that are the same to their owners."""
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, list | tuple | set):
        return type(value), tuple(_fact(item, owner) for item in value)
    if isinstance(value, dict):
        return type(value), _fact(list(value.items()), owner)
    if isinstance(value, functools.partial):
        return _fact([value.func, value.args, value.keywords], owner)
    return "owner" if value is owner else id(value)


@dataclass(frozen=True)
class _Layer:
    path: str
    number: int
    module: Module
    kind: Hashable
    cache: CacheParts
    traced: dict[Hashable, _Traced]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(type(self.module).forward, self.module, *args, **kwargs)
        if not args or not isinstance(hidden := args[0], Tensor):
            return run()
        key = self.kind, hidden.dtype, _fact([args[1:], kwargs])
        place = len(self.cache.new)
        if (first := self.traced.get(key)) is None:
            return self._trace(run, key, place, (args, kwargs))
        operands = self._operands(hidden, place, first.kept)
        if list(map(_shape, operands)) != list(map(_shape, first.call.operands)):
            return run()
        results = first.call.again(self.path, operands)
        self.cache.new.extend(results[len(results) - first.kept :])
        twins = {id(old): new for old, new in zip(first.call.results, results, strict=True)}
        return pytree.tree_map(lambda leaf: twins.get(id(leaf), leaf), first.returned)

    def _trace(self, run: Callable[[], Any], key: Hashable, place: int, arguments: Any) -> Any:
        hidden, given = arguments[0][0], pytree.tree_leaves(arguments)
        tensors = [leaf for leaf in given if isinstance(leaf, Tensor)]
        versions = [tensor._version for tensor in tensors]
        with self._sealed():
            returned = run()
        kept, shared = self.cache.new[place:], set(map(id, given[1:]))
        results = [leaf for leaf in pytree.tree_leaves(returned) if id(leaf) not in shared]
        results = [leaf for leaf in results if not isinstance(leaf, _PLAIN)]
        is_pure = versions == [tensor._version for tensor in tensors]
        if is_pure and results and all(isinstance(leaf, Tensor) for leaf in results):
            operands = self._operands(hidden, place, len(kept))
            call = TracedCall(self.path, operands, [*results, *kept])
            self.traced[key] = _Traced(call, len(kept), returned, arguments)
        return returned

    def _operands(self, hidden: Tensor, place: int, kept: int) -> list[Tensor]:
        cross = self.cache.cross[2 * self.number : 2 * self.number + 2]
        return [hidden, *self.cache.past[place : place + kept], *cross, *self.module.parameters()]

    @contextlib.contextmanager
    def _sealed(self) -> Iterator[None]:
        parts = [vars(p) for p in self.module.modules() if vars(p).get(_NUMBER) == self.number]
        try:
            for part in parts:
                part[_NUMBER] = SealedNumber(self.number)
            yield
        finally:
            for part in parts:
                part[_NUMBER] = self.number


def _shape(tensor: Tensor) -> str:
    """As text, since comparing sizes would add a guard."""
    return str(tensor.shape)
