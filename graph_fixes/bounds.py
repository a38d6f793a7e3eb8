"""How long an axis can be within the target's ranges, also where its size has no name."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.sizes import Size, sizes
from graph_fixes.target import Target

_NO_LONGER = query.UNARY | {"CumSum", "LogSoftmax", "Slice", "Softmax", "Split"}
_WINDOWED = ("AveragePool", "Conv", "MaxPool")
_DEEPEST = 100


def longest(tensor: gs.Tensor, axis: int, target: Target) -> int | None:
    return _finite(_Bounds(target).axis(tensor, axis))


def most_elements(tensor: gs.Tensor, target: Target) -> int | None:
    return _finite(_Bounds(target).volume(tensor))


def largest(size: Size, target: Target) -> int | None:
    return _finite(_Bounds(target).value(size))


def _finite(bound: float) -> int | None:
    return int(bound) if math.isfinite(bound) else None


def _product(factors: Iterable[float]) -> float:
    return math.prod(max(factor, 1) for factor in factors)


class _Bounds:
    """Infinity stands for no known bound."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._known: dict[tuple[str, str, int], float] = {}
        self._depth = 0

    def volume(self, tensor: gs.Tensor) -> float:
        if tensor.shape is None:
            return math.inf
        return _product(self.axis(tensor, axis) for axis in range(len(tensor.shape)))

    def axis(self, tensor: gs.Tensor, axis: int) -> float:
        if tensor.shape is None:
            return math.inf
        axis %= len(tensor.shape)
        dim = tensor.shape[axis]
        if (bound := self._target.upper_bound(dim)) is not None:
            return bound
        # Back to the node that first has a size of this name.
        while dim is not None and (node := query.producer(tensor)):
            earlier = next((t for t in node.inputs if dim in (t.shape or ())), None)
            if earlier is None:
                break
            tensor, axis = earlier, list(earlier.shape).index(dim)
        return self._once(("axis", tensor.name, axis), lambda: self._made_axis(tensor, axis))

    def value(self, size: Size) -> float:
        if (bound := self._target.upper_bound(size.dim)) is not None:
            return bound
        assert size.source is not None
        return self._once(("value", size.source.name, size.index), lambda: self._made_value(size))

    def _once(self, key: tuple[str, str, int], compute: Callable[[], float]) -> float:
        if key not in self._known:
            self._depth += 1
            self._known[key] = compute() if self._depth < _DEEPEST else math.inf
            self._depth -= 1
        return self._known[key]

    def _element(self, tensor: gs.Tensor, index: int) -> float:
        known = sizes(tensor)
        return self.value(known[index % len(known)]) if known else math.inf

    def _broadcast(self, tensors: list[gs.Tensor], back: int) -> float:
        reaching = [t for t in tensors if t.shape is None or len(t.shape) >= -back]
        return max((self.axis(tensor, back) for tensor in reaching), default=1)

    def _made_axis(self, tensor: gs.Tensor, axis: int) -> float:
        node = query.producer(tensor)
        if node is None or not node.inputs:
            return math.inf
        source, back = node.inputs[0], axis - len(tensor.shape)
        if node.op in _NO_LONGER or node.op in ("ScatterElements", "ScatterND"):
            return self.axis(source, axis)
        if node.op in query.ELEMENTWISE:
            return self._broadcast(query.operands(node), back)
        if node.op == "Concat":
            is_joined = node.attrs["axis"] in (axis, back)
            return (sum if is_joined else min)(self.axis(part, axis) for part in node.inputs)
        if node.op == "Transpose" and "perm" in node.attrs:
            return self.axis(source, node.attrs["perm"][axis])
        if node.op == "Expand":
            wanted = len(sizes(node.inputs[1]) or range(-back))
            asked = self._element(node.inputs[1], back) if wanted >= -back else 1
            return max(asked, self._broadcast([source], back))
        if node.op == "ConstantOfShape":
            return self._element(source, axis)
        if node.op == "Tile":
            return _product([self.axis(source, axis), self._element(node.inputs[1], axis)])
        if node.op == "Range" and query.scalar(source) == 0 and query.scalar(node.inputs[2]) == 1:
            return self._element(node.inputs[1], 0)
        if node.op == "TopK" and node.attrs.get("axis", -1) in (axis, back):
            return min(self.axis(source, axis), self._element(node.inputs[1], 0))
        if node.op == "Pad" and query.operand(node, 3) is None:
            return self.axis(source, axis) + sum(
                self._element(node.inputs[1], i) for i in (axis, back)
            )
        if node.op in _WINDOWED and axis > 1:
            strides = node.attrs.get("strides") or [1] * (len(tensor.shape) - 2)
            return (self.axis(source, axis) + sum(node.attrs.get("pads", []))) / strides[back] + 1
        if node.op == "Resize" and (scales := query.constant(query.operand(node, 2))) is not None:
            return self.axis(source, axis) * float(scales.max(initial=0) or math.inf)
        if node.op in ("Flatten", "NonZero", "Reshape", "Squeeze", "Unsqueeze"):
            return self._reshaped(node, tensor, axis)
        return math.inf

    def _reshaped(self, node: gs.Node, tensor: gs.Tensor, axis: int) -> float:
        others = [dim for index, dim in enumerate(tensor.shape) if index != axis]
        source, fixed = node.inputs[0], [dim for dim in others if isinstance(dim, int)]
        if source.shape is None or node.op == "NonZero":
            return self.volume(source)
        factors = []
        for index, dim in enumerate(source.shape):
            if isinstance(dim, str) and dim in others:
                others.remove(dim)
            else:
                factors.append(self.axis(source, index))
        whole = _product(factors) / _product(fixed)
        wanted = sizes(node.inputs[1]) if node.op == "Reshape" else None
        if wanted and wanted[axis].number is None:
            return min(whole, self.value(wanted[axis]))
        return whole

    def _made_value(self, size: Size) -> float:
        node = query.producer(size.source)
        if node is None:
            return math.inf
        if node.op == "Shape" and (rank := query.rank(node.inputs[0])) is not None:
            axes = range(rank)[node.attrs.get("start", 0) : node.attrs.get("end")]
            return self.axis(node.inputs[0], axes[size.index])
        if node.op == "Size":
            return self.volume(node.inputs[0])
        traced = [sizes(tensor) or [] for tensor in node.inputs]
        if node.op == "ReduceProd" and traced[0]:
            return _product(map(self.value, traced[0]))
        if node.op not in query.ELEMENTWISE or not all(traced):
            return math.inf
        parts = [known[size.index % len(known)] for known in traced]
        most = [self.value(part) for part in parts]
        if node.op == "Add":
            return sum(most)
        if node.op in ("Max", "Min"):
            return max(most) if node.op == "Max" else min(most)
        if node.op == "Where":
            return max(most[1:])
        if node.op == "Mul" and any(part.nonnegative for part in parts):
            return _product(most)
        if node.op == "Sub" and parts[1].nonnegative:
            return most[0] - (parts[1].number or 0)
        if node.op == "Div" and parts[1].nonnegative and math.isfinite(most[0]):
            return max(most[0], 0) // (parts[1].number or 1)
        return math.inf
