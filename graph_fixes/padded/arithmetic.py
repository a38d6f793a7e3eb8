"""Elementwise operators, reductions and products. Padding that is read is first made neutral."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import equations, query
from graph_fixes.padded.padder import (
    Padded,
    PaddedRule,
    Padder,
    Unbounded,
    fixed_integers,
    require_in_order,
)


def _elementwise(node: gs.Node, pad: Padder) -> Padded:
    given = [pad.value(tensor) for tensor in query.operands(node)]
    values, lengths = pad.join(given, [range(-value.rank, 0) for value in given])
    tensors = [value.tensor for value in values]
    if node.op in ("Div", "Mod") and tensors[1].dtype not in query.FLOAT_TYPES:
        tensors[1] = pad.filled(values[1], 1)  # A zero in the padding would stop the run.
    present = iter(tensors)
    (result,) = pad.copy(node, [t if t.is_empty() else next(present) for t in node.inputs])
    rank = max(value.rank for value in given)
    found = Padded.of(result, {rank + back: length for back, length in lengths.items()})
    return replace(found, zeroed=given[0].zeroed) if node.op == "Cast" else found


def _neutral(op: str, dtype: np.dtype) -> float:
    if op in ("ReduceMax", "ReduceLogSumExp", "ArgMax", "Softmax", "LogSoftmax", "Hardmax"):
        return query.extreme(dtype, largest=False)
    if op in ("ReduceMin", "ArgMin"):
        return query.extreme(dtype, largest=True)
    return int(op == "ReduceProd")


def _is_any(node: gs.Node) -> bool:
    """How the exporter spells any(). Of nothing that is false, and the lowest integer is true."""
    cast = query.producer(node.inputs[0], "Cast")
    return node.op == "ReduceMax" and cast is not None and cast.inputs[0].dtype == np.bool_


def mean(zeroed: Padded, axes: Sequence[int], pad: Padder, keepdims: bool = True) -> gs.Tensor:
    """Over the real entries of a tensor whose padding is zero. Half precision gives float32."""
    dtype = np.float32 if zeroed.tensor.dtype in query.HALF_TYPES else zeroed.tensor.dtype
    total = pad.reduce("ReduceSum", pad.cast(zeroed.tensor, dtype), axes, keepdims=bool(keepdims))
    count = pad.product(*(pad.length(zeroed, axis).whole.count for axis in axes))
    return pad.op("Div", total, pad.cast(pad.squeeze(count, 0), dtype))


def _reduce(node: gs.Node, pad: Padder) -> Padded:
    value, keepdims = pad.value(node.inputs[0]), node.attrs.get("keepdims", 1)
    dtype, is_index = value.tensor.dtype, node.op in ("ArgMax", "ArgMin")
    axes = [node.attrs.get("axis", 0) % value.rank] if is_index else query.reduced_axes(node)
    if axes is None or node.attrs.get("select_last_index"):
        raise Unbounded("its axes are computed at run time, or it wants the last of equals")
    if is_index:
        require_in_order(pad.length(value, axes[0]))
    tensor = pad.filled(value, 0 if _is_any(node) else _neutral(node.op, dtype), axes)
    if node.op == "ReduceMean" and tensor is not value.tensor:
        result = pad.cast(mean(replace(value, tensor=tensor), axes, pad, keepdims), dtype)
    else:
        (result,) = pad.again(node, tensor)
    kept = [axis for axis in range(value.rank) if keepdims or axis not in axes]
    return Padded(result, {kept.index(a): n for a, n in value.axes.items() if a not in axes})


def _along_one_axis(node: gs.Node, pad: Padder) -> Padded:
    value = pad.value(node.inputs[0])
    axis = fixed_integers(node.inputs[1])[0] if node.op == "CumSum" else node.attrs.get("axis", -1)
    tensor = pad.filled(value, _neutral(node.op, value.tensor.dtype), [axis % value.rank])
    zeroed = axis % value.rank if node.op == "Softmax" else None
    return Padded(pad.again(node, tensor)[0], value.axes, zeroed)


def _product(node: gs.Node, pad: Padder) -> Padded:
    given = [pad.value(tensor) for tensor in query.operands(node)]
    ranks = [value.rank for value in (given if node.op == "Einsum" else given[:2])]
    labels, result = equations.spelled_out(equations.of_node(node, ranks), ranks)
    labels += [result[len(result) - bias.rank :] for bias in given[len(ranks) :]]
    values, lengths = pad.join(given, labels)
    tensors = [
        pad.filled(value, 0, [axis for axis, label in enumerate(own) if label not in result])
        for value, own in zip(values, labels, strict=True)
    ]
    kept = {axis: lengths[label] for axis, label in enumerate(result) if label in lengths}
    return Padded.of(pad.copy(node, tensors)[0], kept)


RULES: dict[str, PaddedRule] = {
    **dict.fromkeys(query.ELEMENTWISE | {"PRelu"}, _elementwise),
    **dict.fromkeys(query.REDUCTIONS | {"ArgMax", "ArgMin"}, _reduce),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "CumSum"), _along_one_axis),
    **dict.fromkeys(("Einsum", "Gemm", "MatMul"), _product),
}
