"""Reads `dynamic_shapes`: which axes vary, and under what names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bridge import shapes
from bridge.errors import CallError, ProfileError
from bridge.nesting import Tree
from bridge.shapes import Dim
from graph_fixes.files import default_size_name

Bounds = tuple[int | None, int | None]

_FORM = 'Give one entry for each argument, nested like it: None, or {axis: "name"} for a tensor.'


@dataclass
class Axes:
    # Input name -> its shape, with an expression on each dynamic axis.
    dims: dict[str, list[Dim]]
    # Size name -> the bounds that came with it, on a Dim or a mark.
    bounds: dict[str, Bounds] = field(default_factory=dict)

    def all_dims(self) -> list[Dim]:
        return [dim for shape in self.dims.values() for dim in shape]

    def solve(self, actual: Sequence[Sequence[Any]]) -> dict[str, Any]:
        found = [size for shape in actual for size in shape]
        return shapes.solve(list(zip(self.all_dims(), found, strict=True)))

    def bound(self, name: str, low: Any, high: Any) -> None:
        """torch stands for "no bound" with None, 0, or an infinity of its own."""
        low = low if isinstance(low, int) and low > 0 else None
        high = high if isinstance(high, int) and high <= shapes.LARGEST_SIZE else None
        known = self.bounds.get(name, (None, None))
        lows, highs = (
            [v for v in pair if v is not None] for pair in zip(known, (low, high), strict=True)
        )
        self.bounds[name] = max(lows, default=None), min(highs, default=None)

    def declare(self, tensor: str, axis: Any, size: Any) -> None:
        shape = self.dims[tensor]
        # Keys that have been through JSON are strings.
        if isinstance(axis, str) and axis.lstrip("-").isdigit():
            axis = int(axis)
        if not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
            raise ProfileError(
                f"dynamic_shapes names axis {axis!r} of {tensor}, which has {len(shape)} axes."
            )
        axis %= len(shape)
        hint = getattr(getattr(size, "type", None), "name", None)  # Dim.AUTO, DYNAMIC or STATIC
        if size is None or isinstance(size, int) or hint == "STATIC":
            return
        if isinstance(size, str):
            shape[axis] = shapes.canonical(size)
        elif hint is not None:
            shape[axis] = name = default_size_name(tensor, axis)
            self.bound(name, size.min, size.max)
        elif hasattr(size, "min") and hasattr(size, "__name__"):
            shape[axis] = shapes.canonical(size.__name__)
            root = getattr(size, "root", size)
            self.bound(root.__name__, root.min, root.max)
        else:
            raise ProfileError(
                f"dynamic_shapes gives {size!r} for axis {axis} of {tensor}.",
                'A size is a name such as "batch", an expression of names, or a torch.export.Dim.',
            )


def read_dynamic_shapes(
    axes: Axes,
    dynamic_shapes: Any,
    arguments: Mapping[str, Tree],
    groups: Mapping[str, Sequence[str]],
) -> None:
    """`groups` gives, for `*args` and `**kwargs`, the arguments that each gathers."""
    if dynamic_shapes is None:
        return
    for name, spec in _by_argument(dynamic_shapes, arguments, groups).items():
        if name not in arguments and spec is not None:
            raise ProfileError(
                f"dynamic_shapes names {name!r}, "
                f"but the example's arguments are {', '.join(arguments)}."
            )
        if name in arguments:
            _read(axes, spec, arguments[name], name)


def _by_argument(
    spec: Any, arguments: Mapping[str, Tree], groups: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    names = list(arguments)
    if (
        isinstance(spec, Mapping)
        and len(names) == 1
        and spec
        and all(isinstance(k, int) for k in spec)
    ):
        spec = [spec]  # ({0: "batch"}) lacks its comma.
    if isinstance(spec, tuple | list):
        gathered = {member: group for group, members in groups.items() for member in members}
        grouped = list(dict.fromkeys(gathered.get(name, name) for name in names))
        # torch.export nests the entries for *args in a tuple of their own.
        is_nested = len(spec) == len(grouped) != len(names) and isinstance(spec[-1], tuple | list)
        tensorless = all(not tree.names() for tree in list(arguments.values())[len(spec) :])
        if not is_nested and (len(spec) > len(names) or not tensorless):
            raise ProfileError(
                f"dynamic_shapes has {len(spec)} entries, "
                f"but the example has {len(names)} arguments: {', '.join(names)}.",
                _FORM,
            )
        spec = dict(zip(grouped if is_nested else names, spec, strict=False))
    if not isinstance(spec, Mapping):
        raise ProfileError(f"dynamic_shapes is a {type(spec).__name__}.", _FORM)
    result = dict(spec)
    for group in (groups.keys() & result.keys()) - arguments.keys():
        inner = result.pop(group) or {}
        result.update(
            inner if isinstance(inner, Mapping) else zip(groups[group], inner, strict=False)
        )
    return result


def _read(axes: Axes, spec: Any, tree: Tree, path: str) -> None:
    if spec is None or not tree.names():
        return
    if tree.kind == "tensor":
        if not isinstance(spec, Mapping | tuple | list):
            raise ProfileError(f"dynamic_shapes gives {spec!r} for {path}.", _FORM)
        for axis, size in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            axes.declare(tree.value, axis, size)
        return
    if isinstance(spec, Mapping) and tree.kind not in ("tuple", "list"):
        spec = {**dict.fromkeys(tree.keys), **spec}
    try:
        items = tree.items_of(spec, f"In dynamic_shapes, {path}")
    except CallError as error:
        raise ProfileError(error.cause, _FORM) from None
    for key, child, item in zip(tree.keys, tree.children, items, strict=True):
        _read(axes, item, child, f"{path}[{key!r}]")
