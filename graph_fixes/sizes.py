"""What is known of the values in small integer tensors: the arithmetic that computes shapes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes.query import integers, is_static, operand, producer
from graph_fixes.target import Dim

_LONGEST = 16
_DEEPEST = 24
_SIZE_TYPES = (np.int64, np.int32, np.bool_)


@dataclass(frozen=True, eq=False)
class Size:
    """One element of such a tensor."""

    # Its value, the name of the dimension that it equals, or None.
    dim: Dim
    # Where it can be read at run time, unless it is a number.
    source: gs.Tensor | None = None
    index: int = 0
    nonnegative: bool = False

    @classmethod
    def of(cls, number: int) -> Size:
        return cls(int(number), nonnegative=number >= 0)

    @property
    def number(self) -> int | None:
        return self.dim if isinstance(self.dim, int) else None


def sizes(tensor: gs.Tensor | None) -> list[Size] | None:
    """The elements of a scalar or short vector of integers; None for any other tensor."""
    return None if tensor is None else _Tracer().trace(tensor, 0)


class _Tracer:
    def __init__(self) -> None:
        self._seen: dict[str, list[Size] | None] = {}

    def trace(self, tensor: gs.Tensor, depth: int) -> list[Size] | None:
        if tensor.name not in self._seen:
            self._seen[tensor.name] = self._trace(tensor, depth)
        return self._seen[tensor.name]

    def _trace(self, tensor: gs.Tensor, depth: int) -> list[Size] | None:
        if tensor.dtype not in _SIZE_TYPES or not is_static(tensor.shape) or len(tensor.shape) > 1:
            return None
        length = math.prod(tensor.shape)
        if length > _LONGEST:
            return None
        if (numbers := integers(tensor)) is not None:
            return [Size.of(number) for number in numbers]
        node = producer(tensor)
        found = self._follow(node, depth + 1) if node and depth < _DEEPEST else None
        if found is None or len(found) != length:
            found = [Size(None)] * length
        # Whatever has no earlier place to be read from is read from this tensor.
        return [
            size
            if size.source is not None or size.number is not None
            else Size(size.dim, tensor, index, size.nonnegative)
            for index, size in enumerate(found)
        ]

    def _follow(self, node: gs.Node, depth: int) -> list[Size] | None:
        if node.op == "Shape":
            shape = node.inputs[0].shape
            span = slice(node.attrs.get("start", 0), node.attrs.get("end"))
            return None if shape is None else [Size(dim, nonnegative=True) for dim in shape[span]]
        if node.op in ("Identity", "Squeeze", "Unsqueeze", "Reshape"):
            return self.trace(node.inputs[0], depth)
        if node.op == "Cast":
            return self.trace(node.inputs[0], depth) if node.outputs[0].dtype != np.bool_ else None
        if node.op in ("Gather", "Slice"):
            return _picked(node, self.trace(node.inputs[0], depth))
        if node.op == "ScatterElements" and node.attrs.get("reduction", "none") == "none":
            data, updates = (self.trace(tensor, depth) for tensor in node.inputs[::2])
            return _overwritten(data, integers(node.inputs[1]), updates)
        if node.op != "Concat" and node.op not in _ELEMENTWISE:
            return None
        traced = [self.trace(tensor, depth) for tensor in node.inputs]
        parts = [part for part in traced if part is not None]
        if len(parts) != len(traced):
            return None
        if node.op == "Concat":
            return [size for part in parts for size in part]
        if node.op in ("Max", "Min") and len(parts) != 2:
            return None
        length = max(map(len, parts))
        parts = [part * length if len(part) == 1 else part for part in parts]
        return list(map(_ELEMENTWISE[node.op], *parts))


def _picked(node: gs.Node, data: list[Size] | None) -> list[Size] | None:
    first = integers(node.inputs[1])
    if data is None or first is None:
        return None
    if node.op == "Gather":
        return [data[i] for i in first] if all(-len(data) <= i < len(data) for i in first) else None
    ends = integers(node.inputs[2])
    steps = [1] if operand(node, 4) is None else integers(node.inputs[4])
    return data[first[0] : ends[0]] if ends and steps == [1] else None


def _overwritten(
    data: list[Size] | None, indices: list[int] | None, updates: list[Size] | None
) -> list[Size] | None:
    if not data or indices is None or updates is None:
        return None
    written = {index % len(data): size for index, size in zip(indices, updates, strict=False)}
    return [written.get(index, size) for index, size in enumerate(data)]


def _arithmetic(apply: Callable[[int, int], int], *, keeps_sign: bool) -> Callable[..., Size]:
    def combine(left: Size, right: Size) -> Size:
        if left.number is not None and right.number is not None:
            result = apply(left.number, right.number)
            return Size.of(result) if abs(result) < 2**31 else Size(None)
        return Size(None, nonnegative=keeps_sign and left.nonnegative and right.nonnegative)

    return combine


def _quotient(left: Size, right: Size) -> Size:
    if left.number is not None and left.nonnegative and right.number and right.nonnegative:
        return Size.of(left.number // right.number)
    return Size(None, nonnegative=left.nonnegative and right.nonnegative)


def _equal(left: Size, right: Size) -> Size:
    if left.number is not None and right.number is not None:
        return Size.of(left.number == right.number)
    for one, other in ((left, right), (right, left)):
        if one.nonnegative and other.number is not None and other.number < 0:
            return Size.of(False)
    return Size(None)


def _where(condition: Size, chosen: Size, other: Size) -> Size:
    if condition.number is None:
        return Size(None, nonnegative=chosen.nonnegative and other.nonnegative)
    return chosen if condition.number else other


def _absolute(size: Size) -> Size:
    if size.number is not None:
        return Size.of(abs(size.number))
    return size if size.nonnegative else Size(None, nonnegative=True)


_ELEMENTWISE: dict[str, Callable[..., Size]] = {
    "Add": _arithmetic(operator.add, keeps_sign=True),
    "Mul": _arithmetic(operator.mul, keeps_sign=True),
    "Sub": _arithmetic(operator.sub, keeps_sign=False),
    "Max": _arithmetic(max, keeps_sign=True),
    "Min": _arithmetic(min, keeps_sign=True),
    "Div": _quotient,
    "Equal": _equal,
    "Where": _where,
    "Abs": _absolute,
}
