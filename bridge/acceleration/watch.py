"""Runs the application, and records the outermost calls of its modules."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from bridge import nesting
from bridge.acceleration import numbers, patches
from bridge.acceleration.application import now
from bridge.acceleration.site import Site
from bridge.errors import BridgeError
from bridge.export.call import ExampleCall

Sites = dict[tuple[str, str], Site]
Shapes = tuple[tuple[int, ...], ...]

MOST_FORMS = 8
# For each form. Past it, a new shape takes the place of none.
_MOST_SHAPES = 4096
_TOO_MANY = f"It is called in more than {MOST_FORMS} ways."
_AUTOCAST = "It runs under torch.autocast. Leave that out, and pass precision= instead."


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(eq=False)
class Form:
    """The calls of one site that differ only in their tensors, and in their numbers."""

    site: Site
    key: str
    # Why no engine can take these calls, where the calls alone show that.
    obstacle: str = ""
    count: int = 0
    seconds: float = 0.0
    had_gradients_on: bool = False
    # Keywords that held random generators. The calls are kept without them.
    generators: set[str] = field(default_factory=set)
    # The names of the tensors that have axes, and how often each set of their shapes came.
    names: tuple[str, ...] = ()
    shapes: collections.Counter[Shapes] = field(default_factory=collections.Counter)
    # By what they stand for: the first, the largest, each value of the numbers.
    kept: dict[object, Call] = field(default_factory=dict)
    values: set[str] = field(default_factory=set)

    @property
    def examples(self) -> list[Call]:
        """The largest comes first: it is the likeliest to hold padding and rare values."""
        calls = sorted(self.kept.items(), key=lambda item: item[0] != "largest")
        return list({id(call): call for _, call in calls}.values())

    def roles(self, shapes: Shapes, values: str) -> list[object]:
        """Notes a call, and says what it should be kept for."""
        roles: list[object] = []
        if shapes not in self.shapes and len(self.shapes) < _MOST_SHAPES:
            volumes, own = list(map(_volume, self.shapes)), _volume(shapes)
            roles += ["largest"] if own > max(volumes, default=-1) else []
            roles += ["smallest"] if own < min(volumes, default=math.inf) else []
            self.shapes[shapes] = 0
        if shapes in self.shapes:
            self.shapes[shapes] += 1
        if values not in self.values and len(self.values) <= MOST_FORMS:
            self.values.add(values)
            roles.append(values)
        # At the second call, the fourth, the eighth: a loop's late steps differ from its first.
        if not self.count & (self.count - 1):
            roles.append(("late", self.count.bit_length() % 2))
        return roles


class Watch:
    """The forms in `opened` were refused, so the calls inside them count as outermost."""

    def __init__(self, sites: Sites, opened: Collection[object]) -> None:
        self.forms: dict[tuple[Site, str], Form] = {}
        # The time that recording took, which is not the application's.
        self.overhead = 0.0
        self._sites, self._opened = sites, opened
        self._thread = threading.local()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        spies = [_Spy(site, self) for site in self._sites.values()]
        try:
            patches.install(spies)
            yield
        finally:
            patches.remove(spies)

    def call(self, spy: _Spy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getattr(self._thread, "is_inside", False) or not _holds_tensor([args, kwargs]):
            return spy.original(*args, **kwargs)
        arrival = now()
        with self._lock:
            form = self._record(spy.site, args, kwargs)
        self._thread.is_inside = not form.obstacle and (form.site, form.key) not in self._opened
        start, earlier = now(), self.overhead
        try:
            return spy.original(*args, **kwargs)
        finally:
            self._thread.is_inside = False
            form.seconds += now() - start - (self.overhead - earlier)
            self.overhead += start - arrival

    def _record(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Form:
        if site.generates:
            form = self._form(site, "generate", "")
            shapes: Any = _tensor_shapes([*args, *kwargs.values()])
            if roles := form.roles(shapes, repr([v for v in kwargs.values() if _is_plain(v)])):
                copied = tree_map_only(torch.Tensor, _copy, (args, kwargs))
                form.kept |= dict.fromkeys(roles, Call(*copied))
            return form
        generators = {name for name, value in kwargs.items() if is_generator(value)}
        kwargs = {name: value for name, value in kwargs.items() if name not in generators}
        try:
            call = ExampleCall(site.model, args, kwargs)
        except BridgeError as error:
            return self._form(site, error.cause, error.cause)
        given = named(call, args, kwargs)
        obstacle = _AUTOCAST if is_autocast_on() else _obstacle(call, given)
        form = self._form(site, obstacle or _key(call, given), obstacle)
        if not form.obstacle:
            form.generators |= generators
            form.had_gradients_on |= torch.is_grad_enabled()
            form.names = tuple(sorted(name for name, t in call.tensors.items() if t.dim()))
            shapes = tuple(tuple(call.tensors[name].shape) for name in form.names)
            values = repr(sorted(numbers.summary(given).items()))
            if roles := form.roles(shapes, values):
                own_args, own_kwargs = call.with_tensors(list(map(_copy, call.tensors.values())))
                form.kept |= dict.fromkeys(roles, Call(tuple(own_args), own_kwargs))
        return form

    def _form(self, site: Site, key: str, obstacle: str) -> Form:
        if (site, key) not in self.forms:
            if sum(own is site for own, _ in self.forms) >= MOST_FORMS:
                key = obstacle = _TOO_MANY
            self.forms.setdefault((site, key), Form(site, key, obstacle))
        self.forms[site, key].count += 1
        return self.forms[site, key]


class _Spy(patches.Patch):
    def __init__(self, site: Site, watch: Watch) -> None:
        super().__init__(site.module, site.method)
        self.site, self._watch = site, watch

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._watch.call(self, args, kwargs)


def sites_of(modules: Mapping[str, torch.nn.Module]) -> Sites:
    """Every forward, and every public method that nn.Module itself lacks."""
    kinds: dict[str, type] = {path: type(module) for path, module in modules.items()}
    return {
        (path, method): Site(path, module, method)
        for path, module in modules.items()
        if not isinstance(module, torch.jit.ScriptModule)
        for method in _methods(kinds[path])
    }


def named(call: ExampleCall, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip(call.positional, args, strict=False)), **kwargs}


def is_generator(value: Any) -> bool:
    first = value[0] if type(value) is list and value else value
    return isinstance(first, torch.Generator)


def is_autocast_on() -> bool:
    return torch._C._is_any_autocast_enabled()


@functools.cache
def _methods(kind: type) -> list[str]:
    own = (name for name in dir(kind) if name[0] != "_" and not hasattr(torch.nn.Module, name))
    return ["forward", *(n for n in own if inspect.isfunction(inspect.getattr_static(kind, n)))]


def _key(call: ExampleCall, given: Mapping[str, Any]) -> str:
    """Equal for calls that one engine may serve, also in another process."""
    parts: list[object] = []
    for name, tree in sorted(call.arguments.items()):
        if spelling := numbers.spelling(given[name]):
            parts.append((name, numbers.kind(spelling)))
        elif name not in call.defaults or tree != nesting.Tree("constant", call.defaults[name]):
            tensors = [call.tensors[leaf] for leaf in tree.names()]
            parts.append((name, tree, [(t.dtype, t.dim(), t.device.type) for t in tensors]))
    return repr(parts)


def _obstacle(call: ExampleCall, given: Mapping[str, Any]) -> str:
    for name, tree in call.arguments.items():
        leaves: list[Any] = []
        tree.collect(given[name], name, leaves)
        if _has_state(tree):
            return f"Its argument {name} is a cache, which it writes into."
        if not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
            return f"Its argument {name} holds a NumPy array."
    return ""


def _has_state(tree: nesting.Tree) -> bool:
    return tree.kind == "state" or any(map(_has_state, tree.children))


def _holds_tensor(value: Any, depth: int = 6) -> bool:
    if isinstance(value, torch.Tensor):
        return True
    opened = None if _is_plain(value) or not depth else nesting.open_container(value)
    return opened is not None and any(_holds_tensor(v, depth - 1) for v in opened[1].values())


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float)


def _tensor_shapes(values: list[Any]) -> Shapes:
    return tuple(tuple(value.shape) for value in values if isinstance(value, torch.Tensor))


def _volume(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):
        return tensor.detach().clone(memory_format=torch.contiguous_format)
