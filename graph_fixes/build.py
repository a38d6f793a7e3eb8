"""Writing new nodes: ONNX operators as calls, spelled for the graph's own opset."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import DTypeLike

from graph_fixes import query
from graph_fixes.infer import infer
from graph_fixes.model import Model
from graph_fixes.sizes import Size

END = np.iinfo(np.int64).max

# A tensor; or a number, list or array, which becomes a constant; or None for an input left out.
Operand = Any


class Builder:
    """Each node made here has the origin of `anchor`, and inferred output types and shapes."""

    def __init__(self, model: Model, anchor: gs.Node | None) -> None:
        self.model = model
        self.anchor = anchor
        self.nodes: list[gs.Node] = []

    def op(self, op: str, *inputs: Operand, **attrs: Any) -> gs.Tensor:
        return self.ops(op, 1, *inputs, **attrs)[0]

    def ops(self, op: str, count: int, /, *inputs: Operand, **attrs: Any) -> list[gs.Tensor]:
        """A node with `count` outputs.

        In elementwise operators a plain number takes the type of the last tensor beside it.
        Anywhere else, plain integers are int64.
        """
        typed = [value.dtype for value in inputs if isinstance(value, gs.Tensor)]
        dtype = typed[-1] if typed and op in query.ELEMENTWISE else np.int64
        tensors = [self._tensor(value, dtype) for value in inputs]
        outputs = [gs.Variable(self.model.fresh_name(op.lower())) for _ in range(count)]
        node = self.model.new_node(op, tensors, outputs, attrs, like=self.anchor)
        self.nodes.append(node)
        infer(node, self.model)
        return outputs

    def copy(self, node: gs.Node, inputs: Sequence[Operand]) -> list[gs.Tensor]:
        """`node` again, on other inputs."""
        return self.ops(node.op, len(node.outputs), *inputs, **node.attrs)

    def tagged(self, tensor: gs.Tensor, tag: str) -> gs.Tensor:
        """Names the tensor's node so that `query.has_tag` knows it in a later round."""
        self.model.rename(tensor.inputs[0], tag)
        return tensor

    def const(self, value: Any, dtype: DTypeLike | None = None) -> gs.Constant:
        return gs.Constant(self.model.fresh_name("const"), np.asarray(value, dtype))

    def cast(self, tensor: gs.Tensor, dtype: DTypeLike) -> gs.Tensor:
        if tensor.dtype is not None and tensor.dtype == dtype:
            return tensor
        return self.op("Cast", tensor, to=query.onnx_type(dtype))

    def shape(self, tensor: gs.Tensor, start: int = 0, end: int | None = None) -> gs.Tensor:
        """The sizes of axes `start:end`, as a vector."""
        if tensor.shape is not None and query.is_static(tensor.shape[start:end]):
            return self.const(tensor.shape[start:end], np.int64)
        whole = self.op("Shape", tensor)
        return whole if (start, end) == (0, None) else self.slice(whole, 0, start, end)

    def size(self, tensor: gs.Tensor, axis: int) -> gs.Tensor:
        """The size of one axis, as a vector of one element."""
        return self.shape(tensor, axis, axis + 1 or None)

    def vector(self, *parts: int | Size | gs.Tensor) -> gs.Tensor:
        """Numbers, traced sizes and int64 vectors, joined."""
        plain = [p.number if isinstance(p, Size) and p.number is not None else p for p in parts]
        plain = [p for p in plain if not isinstance(p, gs.Constant) or p.values.size]
        pieces: list[gs.Tensor] = []
        for are_numbers, run in itertools.groupby(plain, lambda part: isinstance(part, int)):
            if are_numbers:
                pieces.append(self.const(list(run), np.int64))
            else:
                pieces += [self._read(part) if isinstance(part, Size) else part for part in run]
        if len(pieces) <= 1:
            return pieces[0] if pieces else self.const([], np.int64)
        return self.op("Concat", *pieces, axis=0)

    def reshape(self, tensor: gs.Tensor, *parts: int | Size | gs.Tensor) -> gs.Tensor:
        """To the shape `vector(*parts)`, where 0 is a size (from opset 14) and -1 the rest."""
        is_literal = self.model.opset >= 14 and not any(isinstance(p, int) and p < 0 for p in parts)
        attrs = {"allowzero": 1} if is_literal else {}
        return self.op("Reshape", tensor, self.vector(*parts), **attrs)

    def unsqueeze(self, tensor: gs.Tensor, *axes: int) -> gs.Tensor:
        return self.op("Unsqueeze", tensor, list(axes)) if axes else tensor

    def squeeze(self, tensor: gs.Tensor, *axes: int) -> gs.Tensor:
        return self.op("Squeeze", tensor, list(axes)) if axes else tensor

    def transpose(self, tensor: gs.Tensor, order: Sequence[int]) -> gs.Tensor:
        is_identity = list(order) == list(range(len(order)))
        return tensor if is_identity else self.op("Transpose", tensor, perm=list(order))

    def slice(
        self, tensor: gs.Tensor, axis: int, start: int | gs.Tensor, end: int | gs.Tensor | None
    ) -> gs.Tensor:
        bounds = self.vector(start), self.vector(END if end is None else end)
        return self.op("Slice", tensor, *bounds, [axis])

    def reduce(
        self, op: str, tensor: gs.Tensor, axes: Sequence[int], *, keepdims: bool = False
    ) -> gs.Tensor:
        if rank := query.rank(tensor):
            # onnxruntime 1.30 ignores a negative axis of an empty tensor.
            axes = [axis % rank for axis in axes]
        if op == "ReduceSum" or self.model.opset >= 18:
            return self.op(op, tensor, list(axes), keepdims=int(keepdims))
        return self.op(op, tensor, axes=list(axes), keepdims=int(keepdims))

    def product(self, *parts: int | gs.Tensor) -> gs.Tensor:
        """Of numbers and of int64 vectors of one element."""
        number = math.prod(part for part in parts if isinstance(part, int))
        factors = [part for part in parts if not isinstance(part, int)]
        if number != 1 or not factors:
            factors.append(self.vector(number))
        return functools.reduce(lambda left, right: self.op("Mul", left, right), factors)

    def volume(self, tensor: gs.Tensor, start: int = 0, end: int | None = None) -> gs.Tensor:
        """The number of elements in axes `start:end`."""
        dims = list(enumerate(tensor.shape))[start:end]
        return self.product(*(d if isinstance(d, int) else self.size(tensor, a) for a, d in dims))

    def clamp(self, tensor: gs.Tensor, low: Operand, high: Operand) -> gs.Tensor:
        """`low` wins where the two cross."""
        return self.op("Max", self.op("Min", tensor, high), low)

    def wrapped(self, indices: gs.Tensor, size: gs.Tensor) -> gs.Tensor:
        """As int64, with negative indices counted from the end."""
        indices = self.cast(indices, np.int64)
        size = self.squeeze(size, 0) if query.rank(indices) == 0 else size
        return self.op("Where", self.op("Less", indices, 0), self.op("Add", indices, size), indices)

    def positions(self, size: gs.Tensor, axis: int, rank: int) -> gs.Tensor:
        """`arange(size)`, shaped to broadcast along `axis` of a tensor of `rank`."""
        return self.unsqueeze(self.arange(size), *range(1, rank - axis % rank))

    def with_spare(self, tensor: gs.Tensor, axis: int, value: float = 0) -> gs.Tensor:
        """One entry longer on `axis`."""
        axis %= len(tensor.shape)
        shape = self.vector(self.shape(tensor, 0, axis), 1, self.shape(tensor, axis + 1))
        return self.op("Concat", tensor, self.full(shape, value, tensor.dtype), axis=axis)

    def arange(self, size: gs.Tensor) -> gs.Tensor:
        """0 to `size`, which is a vector of one element."""
        return self.op("Range", 0, self.squeeze(size, 0), 1)

    def full(self, shape: gs.Tensor, value: float, dtype: DTypeLike) -> gs.Tensor:
        return self.op("Expand", self.const(value, dtype), shape)

    def _read(self, size: Size) -> gs.Tensor:
        assert size.source is not None
        source = self.cast(size.source, np.int64)
        if not source.shape:
            return self.unsqueeze(source, 0)
        return source if source.shape[0] == 1 else self.op("Gather", source, [size.index])

    def _tensor(self, value: Operand, dtype: DTypeLike) -> gs.Tensor:
        if value is None:
            return gs.Variable.empty()
        if isinstance(value, gs.Tensor):
            return value
        return self.const(value, None if isinstance(value, np.ndarray | np.generic) else dtype)
