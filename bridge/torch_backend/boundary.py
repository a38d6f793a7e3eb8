"""A segment as a model that can be exported: what is baked in, passed in, and handed back."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from bridge import shapes
from bridge.shapes import Dim, Sizes
from bridge.torch_backend.segment import Segment, origin_of
from bridge.torch_backend.sizes import SizeSpace, evaluate, names_of, spelled
from bridge.torch_backend.values import Info, TensorInfo


class Boundary:
    def __init__(
        self,
        segment: Segment,
        infos: Mapping[Node, Info],
        space: SizeSpace,
        baked: Collection[int],
        written: Sequence[int],
    ) -> None:
        """`baked` and `written` are positions among the segment's inputs."""
        self.segment, self.baked, self.written = segment, sorted(baked), list(written)
        self.space = space
        self.inputs: list[Any] = [infos[node] for node in segment.inputs]
        self.outputs: list[Any] = [infos[node] for node in segment.outputs]
        is_tensor = [isinstance(info, TensorInfo) for info in self.inputs]
        self.passed = [i for i, tensor in enumerate(is_tensor) if tensor and i not in baked]
        # A size that does not follow from the graph's arguments -> the input and axis that tell it.
        self._read_off: dict[str, tuple[int, int | None]] = {}
        self._own_names: dict[sympy.Expr, str] = {}
        self.dims = [
            [self._dim(self.inputs[i].shape[axis], i, axis) for axis in self.inputs[i].permutation]
            for i in self.passed
        ]
        self.integers = {
            i: self._dim(self.inputs[i], i, None)
            for i, tensor in enumerate(is_tensor)
            if not tensor
        }
        on_axes = [dim for dims in self.dims for dim in dims]
        self.names = shapes.names_in([*on_axes, *self.integers.values()])
        # Sizes that no axis shows alone travel as the lengths of extra tensors.
        self.carried = [name for name in self.names if name not in on_axes]
        # Output position -> the position, among inputs and then outputs, of the tensor it views.
        self._views = {
            i: base for i in range(len(self.outputs)) if (base := self._base(i)) is not None
        }
        self.computed = [
            i
            for i, info in enumerate(self.outputs)
            if i not in self._views and not (isinstance(info, sympy.Expr) and space.knows([info]))
        ]

    def sizes(self, values: Sequence[Any], known: Sizes) -> Sizes:
        if not self._read_off:
            return known
        return known | {
            name: values[index] if axis is None else values[index].shape[axis]
            for name, (index, axis) in self._read_off.items()
        }

    def arguments(self, values: Sequence[Any], sizes: Sizes, carried: Sequence[str]) -> list[Any]:
        tensors = [self.inputs[i].to_memory_order(values[i]) for i in self.passed]
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), "cpu")
        return tensors + [torch.zeros(sizes[name], device=device) for name in carried]

    def finish(self, flat: Sequence[Any], values: Sequence[Any], sizes: Sizes) -> list[Any]:
        """The segment's outputs, from the engine's; and what the segment writes into its inputs."""
        results: list[Any] = [None] * len(self.outputs)
        for index, value in zip(self.computed, flat, strict=False):
            info = self.outputs[index]
            is_tensor = isinstance(info, TensorInfo)
            results[index] = info.from_memory_order(value).to(info.device) if is_tensor else value
        for index, value in zip(self.written, flat[len(self.computed) :], strict=True):
            values[index].copy_(value)
        for index, info in enumerate(self.outputs):
            if index in self._views:
                at = self._views[index]
                base, own = [*values, *results][at], [*self.inputs, *self.outputs][at]
                results[index] = _view(base, own, info, sizes)
            elif results[index] is None and info is not None:
                results[index] = evaluate(info, sizes)
        return results

    def definition(self) -> str:
        """Equal for boundaries that compute the same from the same weights."""
        parts = self.segment.module.modules()
        code = [part.code for part in parts if isinstance(part, torch.fx.GraphModule)]
        orders = [getattr(info, "order", None) for info in [*self.inputs, *self.outputs]]
        lines = [origin_of(node) for node in self.segment.nodes]
        return repr((code, lines, orders, self.integers, self.passed, self.computed, self.written))

    def _dim(self, size: sympy.Expr, index: int, axis: int | None) -> Dim:
        size = size.xreplace(self.space.ties)
        if size.is_Integer:
            return int(size)
        if self.space.knows([size]) and (text := spelled(size)):
            return shapes.canonical(text)
        name = self._own_names.setdefault(size, f"size{len(self._own_names)}")
        self._read_off.setdefault(name, (index, axis))
        return name

    def _base(self, index: int) -> int | None:
        """Writing into a view must reach its base, so an engine's copy will not do."""
        view = self.outputs[index]
        for at, base in enumerate([*self.inputs, *self.outputs]):
            if not isinstance(view, TensorInfo) or not isinstance(base, TensorInfo):
                continue
            is_whole = view.is_view and not base.is_view and base.order is not None
            layout = (*view.shape, *view.strides, view.offset, base.offset)
            if (
                (base.storage, base.dtype) == (view.storage, view.dtype)
                and (at < len(self.inputs) or is_whole)
                and (_is_same(base, view) or names_of(layout) <= self.space.positions.keys())
            ):
                return at
        return None


def _is_same(a: TensorInfo, b: TensorInfo) -> bool:
    return (a.shape, a.strides, a.offset) == (b.shape, b.strides, b.offset)


def _view(base: torch.Tensor, own: TensorInfo, view: TensorInfo, sizes: Sizes) -> torch.Tensor:
    if _is_same(own, view):
        return base
    shape, strides = ([evaluate(n, sizes) for n in part] for part in (view.shape, view.strides))
    shift = evaluate(view.offset - own.offset, sizes)
    return base.as_strided(shape, strides, base.storage_offset() + shift)


class SegmentModel(torch.nn.Module):
    """Takes `Boundary.arguments`, and returns what `Boundary.finish` takes."""

    def __init__(
        self, boundary: Boundary, values: Sequence[Any], fixed: Sizes, carried: Sequence[str]
    ) -> None:
        super().__init__()
        self.training = False
        # The node that was running when an exception passed through.
        self.unfinished: list[Node] = []
        # The cache reads a model's attributes, and must find its definition and not dynamo's graph.
        self._boundary, self._definition = weakref.ref(boundary), boundary.definition()
        self._fixed = fixed
        self._dims = [*(dim for dims in boundary.dims for dim in dims), *carried]
        self._floats: dict[int, _Float] = {}
        for index in boundary.baked:
            node = boundary.segment.inputs[index]
            if is_float_argument(node):
                self._floats[index] = _Float(values[index].item())
            else:
                self.register_buffer(node.name, values[index].detach())

    def forward(self, *inputs: torch.Tensor) -> tuple[Any, ...]:
        boundary = self._boundary()
        assert boundary is not None
        lengths = [length for tensor in inputs for length in tensor.shape]
        pairs = reversed(list(zip(self._dims, lengths, strict=True)))
        sizes = self._fixed | {dim: length for dim, length in pairs if isinstance(dim, str)}
        values: dict[int, Any] = {
            index: self._floats.get(index) or getattr(self, boundary.segment.inputs[index].name)
            for index in boundary.baked
        }
        values |= {index: shapes.evaluate(dim, sizes) for index, dim in boundary.integers.items()}
        for index, tensor in zip(boundary.passed, inputs, strict=False):
            values[index] = boundary.inputs[index].from_memory_order(tensor)
        with torch.fx.traceback.preserve_node_meta():
            results = boundary.segment.interpret([values[i] for i in sorted(values)], self._run)
        computed = [(boundary.outputs[index], results[index]) for index in boundary.computed]
        return (
            *(i.to_memory_order(r) if isinstance(i, TensorInfo) else r for i, r in computed),
            *(values[index] for index in boundary.written),
        )

    def _run(self, node: Node, compute: Callable[[], Any]) -> Any:
        self.unfinished[:] = [node]
        result = compute()
        self.unfinished.clear()
        return result


def is_float_argument(node: Node) -> bool:
    """Dynamo passes a Python float that it has not fixed as a tensor, and calls item() on it."""
    return node.meta.get("is_float_argument", False)


class _Float:
    def __init__(self, value: float) -> None:
        self._value = value

    def item(self) -> float:
        return self._value
