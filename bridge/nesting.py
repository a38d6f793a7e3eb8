"""How tensors are nested in a call's arguments and result, as data that JSON can hold."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bridge.errors import CallError, UsageError

_PLAIN = (type(None), bool, int, float, str)
ORDER = "order"


class Record(dict[str, Any]):
    """A dataclass or Hugging Face output: answers to `out.logits`, `out["logits"]` and `out[0]`."""

    # Fields that the model left empty. As in transformers, they are attributes but not items.
    _unset: Sequence[str] = ()

    def __getattr__(self, name: str) -> Any:
        if self._own_name(name) in self:
            return self[name]
        if name in self._unset or self._own_name(name) in self._unset:
            return None
        raise AttributeError(f"no output {name!r}; there are {', '.join(self)}")

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, str):
            return super().__getitem__(self._own_name(key))
        return self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())

    def _own_name(self, name: str) -> str:
        """Later versions of transformers say `cache`, and still answer to the older names."""
        is_older = name in ("past_key_values", "cache_params") and name not in self
        return "cache" if is_older else name


class State(types.SimpleNamespace):
    """A transformers cache, or a layer of one, with its attributes: `cache.layers[0].keys`."""


@dataclass(frozen=True)
class Tree:
    # "tensor", "number" (a Python number that the graph computes), "constant",
    # or a container: "tuple", "list", "dict", "namedtuple", "record", "state".
    kind: str
    # A tensor's or number's name in the graph, a constant's value, a namedtuple's type name,
    # or a record's unset fields with spaces between.
    value: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple[Tree, ...] = ()

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Tree:
        children = tuple(map(cls.from_json, data["children"]))
        return cls(data["kind"], data["value"], tuple(data["keys"]), children)

    def names(self) -> list[str]:
        if self.kind in ("tensor", "number"):
            return [self.value]
        return [name for child in self.children for name in child.names()]

    def collect(self, value: Any, path: str, leaves: list[Any]) -> None:
        """Append the tensors of `value`, which must be nested like this tree."""
        if self.kind in ("tensor", "number"):
            leaves.append(value)
        elif self.kind == "constant":
            if not is_constant(value) or as_constant(value) != self.value:
                given = repr(value) if is_constant(value) else f"a {type(value).__name__}"
                raise CallError(
                    f"{path} is {given}, but the engine was built with {self.value!r}.",
                    "Arguments that are not tensors are fixed when the model is exported.",
                )
        else:
            for key, child, item in zip(
                self.keys, self.children, self.items_of(value, path), strict=True
            ):
                child.collect(item, f"{path}[{key!r}]", leaves)

    def items_of(self, value: Any, path: str) -> list[Any]:
        """The items of a container that is laid out like this node, in this node's order."""
        _, items = open_container(value) or ("", {})
        if isinstance(value, tuple | list) and self.kind != "dict" and len(value) == len(self.keys):
            return list(value)
        if set(items) == set(self.keys) and open_container(value):
            return [items[key] for key in self.keys]
        is_sequence = self.kind in ("tuple", "list")
        wanted = f"{len(self.keys)} items" if is_sequence else f"the keys {list(self.keys)}"
        given = f" with {len(items) if is_sequence else list(items)}" if items else ""
        raise CallError(
            f"{path} should be a {self.kind} with {wanted}, not a {type(value).__name__}{given}."
        )

    def builder(self, positions: Mapping[str, int]) -> Callable[[list[Any]], Any]:
        """A function from the flat tensors to the nested value, so that no call walks the tree."""
        if self.kind == "constant":
            return lambda _: self.value
        if self.kind in ("tensor", "number"):
            index = positions[self.value]
            return (
                (lambda flat: flat[index])
                if self.kind == "tensor"
                else lambda flat: flat[index].item()
            )
        parts = [child.builder(positions) for child in self.children]
        make: Callable[..., Any]
        if self.kind in ("dict", "record", "state"):
            makers: dict[str, Any] = {"dict": dict, "record": self._record, "state": _state}
            make = makers[self.kind]
            return lambda flat: make(zip(self.keys, [part(flat) for part in parts], strict=True))
        if self.kind == "namedtuple":
            make = collections.namedtuple(self.value, self.keys, rename=True)._make  # type: ignore[attr-defined]
        else:
            make = tuple if self.kind == "tuple" else list
        return lambda flat: make([part(flat) for part in parts])

    def _record(self, items: Iterator[tuple[str, Any]]) -> Record:
        return _record(items, (self.value or "").split())


@dataclass(frozen=True)
class RefusedForm:
    """A form of an argument that equals the example's, and that the model treats otherwise."""

    # From the arguments down: each step's key, and its position for a caller who gives a tuple.
    path: tuple[tuple[Any, int], ...]
    # What `form_of` says of it; or ORDER, for any order of `keys` but this one.
    form: str
    keys: tuple[Any, ...] = ()

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> RefusedForm:
        return cls(tuple(map(tuple, data["path"])), data["form"], tuple(data["keys"]))

    def check(self, arguments: Mapping[str, Any]) -> None:
        """For arguments that fit their trees."""
        value: Any = arguments
        for key, position in self.path:
            if isinstance(value, Mapping | tuple | list):
                value = value[key if isinstance(value, Mapping) else position]
            else:
                value = getattr(value, key)
        if self.form != ORDER and form_of(value) == self.form:
            given = f"a {self.form}" if isinstance(value, tuple | list) else repr(value)
            raise CallError(
                f"{self._title()} is {given}, which the model treats otherwise than "
                "what the engine was built with.",
                "Pass it in the type that it had in the example, or convert again with this one.",
            )
        if self.form == ORDER and isinstance(value, Mapping):
            order = [key for key in value if key in self.keys]
            if order != list(self.keys):
                raise CallError(
                    f"{self._title()} has the order {order}, but the engine was built with "
                    f"{list(self.keys)}, and the model reads the order.",
                    "Pass them in that order, or convert again with this one.",
                )

    def _title(self) -> str:
        name, *keys = [key for key, _ in self.path] or ["The call"]
        return "".join([name, *(f"[{key!r}]" for key in keys)])


def form_of(value: Any) -> str:
    """What tells values apart that an engine takes for equal."""
    if isinstance(value, enum.Enum):
        return "enum"
    if isinstance(value, float) and repr(float(value)) == "-0.0":
        return "negative zero"
    kinds = (bool, int, float, str, tuple, list)
    return next((kind.__name__ for kind in kinds if isinstance(value, kind)), "other")


def _record(items: Iterable[tuple[str, Any]], unset: Sequence[str]) -> Record:
    if "torch" in sys.modules:
        _register_pytrees()
    record = Record(items)
    record._unset = unset
    return record


def _state(items: Iterable[tuple[str, Any]]) -> State:
    if "torch" in sys.modules:
        _register_pytrees()
    return State(**dict(items))


@functools.cache
def _register_pytrees() -> None:
    """Not on import, since a caller with NumPy arrays never loads torch."""
    from torch.utils import _pytree as pytree

    def register(kind: type, items: Callable[[Any], Any], make: Callable[..., Any]) -> None:
        def flatten(value: Any) -> tuple[list[Any], Any]:
            return list(items(value).values()), [[*items(value)], [*getattr(value, "_unset", ())]]

        def with_keys(value: Any) -> tuple[list[Any], Any]:
            keyed: list[Any] = [
                (pytree.MappingKey(key), item) for key, item in items(value).items()
            ]
            return keyed, flatten(value)[1]

        with contextlib.suppress(ValueError):  # Another thread was first.
            pytree.register_pytree_node(
                kind,
                flatten,
                lambda values, context: make(zip(context[0], values, strict=True), context[1]),
                serialized_type_name=f"{__name__}.{kind.__name__}",
                flatten_with_keys_fn=with_keys,
            )

    register(Record, dict, _record)
    register(State, vars, lambda items, _: _state(items))


def is_constant(value: Any) -> bool:
    kind = type(value)
    is_torch_setting = kind.__module__ == "torch" and kind.__name__ in ("dtype", "device")
    return isinstance(value, (*_PLAIN, enum.Enum)) or is_torch_setting


def as_constant(value: Any) -> Any:
    return value if isinstance(value, _PLAIN) else str(value)


def open_container(value: Any) -> tuple[str, dict[Any, Any]] | None:
    """The kind of container that `value` is, with its items; None for anything else."""
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if isinstance(value, Mapping):
        return "record" if is_dataclass or isinstance(value, Record) else "dict", dict(value)
    if is_dataclass:
        return "record", {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    if _is_cache(value):
        return "state", {name: item for name, item in vars(value).items() if _is_state(name, item)}
    # torch.sort and its kin return a tuple that names its fields in __match_args__ alone.
    if isinstance(value, tuple) and (fields := getattr(value, "__match_args__", None)):
        return "namedtuple", dict(zip(fields, value, strict=True))
    if isinstance(value, tuple | list):
        return "list" if isinstance(value, list) else "tuple", dict(enumerate(value))
    return None


def _is_cache(value: Any) -> bool:
    """Told by its classes' homes, so that transformers is never imported."""
    return isinstance(value, State) or any(
        kind.__module__.startswith("transformers.") and "Cache" in kind.__name__
        for kind in type(value).__mro__
    )


def _is_state(name: str, item: Any) -> bool:
    """Tensors and counters, but not a cache's settings: its device, classes and configuration."""
    is_data = isinstance(item, (*_PLAIN, tuple, list, dict)) or _is_cache(item)
    is_tensor = hasattr(item, "shape") or type(item).__name__ == "SymInt"
    return not name.startswith("_") and (is_data or is_tensor)


def _label(kind: str, value: Any, items: Mapping[Any, Any]) -> str | None:
    if kind == "record" and dataclasses.is_dataclass(value):
        return " ".join(f.name for f in dataclasses.fields(value) if f.name not in items) or None
    return type(value).__name__ if kind == "namedtuple" else None


class Flattener:
    """Turns live values into trees, and gathers their tensors under unique names."""

    def __init__(
        self, leaf_kind: Callable[[Any], str | None], taken: frozenset[str] = frozenset()
    ) -> None:
        self.leaves: dict[str, Any] = {}
        self._leaf_kind = leaf_kind
        self._taken = taken

    def tree(self, value: Any, name: str) -> Tree:
        """`name` is empty for a result, whose parts are named after their keys."""
        if kind := self._leaf_kind(value):
            name = name or "output"
            while name in self.leaves or name in self._taken:
                name = f"{name}_out" if name in self._taken else f"{name}_{len(self.leaves)}"
            self.leaves[name] = value
            return Tree(kind, name)
        if is_constant(value):
            return Tree("constant", as_constant(value))
        opened = open_container(value)
        if opened is None or not all(isinstance(key, str | int) for key in opened[1]):
            raise UsageError(
                f"{name or 'The result'} is a {type(value).__name__}, "
                "which an engine cannot take or return.",
                "Use tensors, numbers, strings and None, in tuples, lists, dicts or dataclasses.",
            )
        kind, items = opened
        children = tuple(self.tree(item, _child_name(name, key)) for key, item in items.items())
        return Tree(kind, _label(kind, value, items), tuple(items), children)


def _child_name(parent: str, key: str | int) -> str:
    if parent or isinstance(key, int):
        return f"{parent or 'output'}_{key}"
    return key


def with_tensors(tree: Tree, example: Any, tensors: Iterator[Any]) -> Any:
    """A copy of `example`, in its own classes, that holds `tensors` in place of its own."""
    if tree.kind in ("tensor", "number", "constant"):
        return example if tree.kind == "constant" else next(tensors)
    old = tree.items_of(example, "example")
    items = [
        with_tensors(child, item, tensors) for child, item in zip(tree.children, old, strict=True)
    ]
    return with_items(example, dict(zip(tree.keys, items, strict=True)))


def with_items(container: Any, items: Mapping[Any, Any]) -> Any:
    """A copy in the container's own class."""
    if isinstance(container, tuple | list):
        return getattr(type(container), "_make", type(container))(list(items.values()))
    result = copy.copy(container)
    for key, item in items.items():
        if isinstance(result, collections.abc.MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result
