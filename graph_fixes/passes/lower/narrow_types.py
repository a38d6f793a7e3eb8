"""Computes in a type that TensorRT has what the graph computes in one that it lacks.

    image.flip(-1).permute(0, 3, 1, 2)      # uint8
    pcm // 2                                # int16
    layer.double()(x)

    before: operators on uint8, int8, int16, uint16, uint32, uint64 or float64
    after:  the same on int32, int64 or float32, with a Mod wherever the narrow type would wrap

TensorRT takes uint8 at the boundary alone, treats int8 as quantized, and lacks the others. Inputs
and outputs keep their types. uint64 is right below 2**63.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from graph_fixes import floats, query
from graph_fixes.rewrite import Replacement, Rewriter, rule

WIDER = {
    np.dtype(narrow): np.dtype(wide)
    for wide, types in (
        (np.int32, (np.uint8, np.int8, np.int16, np.uint16)),
        (np.int64, (np.uint32, np.uint64)),
        (np.float32, (np.float64,)),
    )
    for narrow in types
}
# Their types are part of their meaning.
_QUANTIZED = frozenset(
    "ConvInteger DequantizeLinear DynamicQuantizeLinear MatMulInteger QLinearConv QLinearMatMul "
    "QuantizeLinear".split()
)
_MAY_OVERFLOW = frozenset(
    "Abs Add CumSum Div Einsum Gemm MatMul Mul Neg Pow ReduceL1 ReduceProd ReduceSum "
    "ReduceSumSquare Sub Sum".split()
)


@rule()
def narrow_types(node: gs.Node, edit: Rewriter) -> Replacement:
    narrow = [tensor for tensor in (*node.inputs, *node.outputs) if tensor.dtype in WIDER]
    if not narrow or query.has_subgraphs(node) or node.op in ("BitCast", "BitShift"):
        return None
    if any(other.op in _QUANTIZED for t in narrow for other in (*t.inputs, *t.outputs)):
        return None
    if node.op == "Cast":
        return _cast(node, edit)
    if node.op == "Identity" and not query.producer(node.inputs[0]):
        return None
    if any(tensor.dtype is None and not tensor.is_empty() for tensor in node.outputs):
        return None
    inputs = [_widened(tensor, edit) for tensor in node.inputs]
    attrs = {key: _attribute(key, value) for key, value in node.attrs.items()}
    results = edit.ops(node.op, len(node.outputs), *inputs, **attrs)
    for index, old in enumerate(node.outputs):
        if old.dtype in WIDER:
            results[index].dtype = WIDER[old.dtype]
            if node.op in _MAY_OVERFLOW:
                results[index] = _wrapped(results[index], old.dtype, edit)
            results[index] = edit.cast(results[index], old.dtype)
    return results


def _cast(node: gs.Node, edit: Rewriter) -> Replacement:
    """Afterwards, every cast to a narrow type reads a wide value that lies in its range."""
    source, dtype = node.inputs[0], node.outputs[0].dtype
    if dtype not in WIDER:
        is_inner = query.producer(source, "Cast") or isinstance(source, gs.Constant)
        return edit.cast(_widened(source, edit), dtype) if is_inner else None
    if source.dtype is None or (source.dtype == WIDER[dtype] and _is_wrapped(source, dtype)):
        return None
    wide = edit.cast(_widened(source, edit), WIDER[dtype])
    return edit.cast(_wrapped(wide, dtype, edit), dtype)


def _widened(tensor: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    if tensor.dtype not in WIDER:
        return tensor
    wide = WIDER[tensor.dtype]
    if isinstance(tensor, gs.Constant):
        if tensor.name not in edit.memory:
            edit.memory[tensor.name] = edit.const(_values(tensor.values))
        return edit.memory[tensor.name]
    cast = query.producer(tensor, "Cast")
    return cast.inputs[0] if cast and cast.inputs[0].dtype == wide else edit.cast(tensor, wide)


def _values(values: np.ndarray) -> np.ndarray:
    wide = WIDER[values.dtype]
    return floats.converted(values, wide) if wide.kind == "f" else values.astype(wide)


def _attribute(key: str, value: Any) -> Any:
    if isinstance(value, gs.Constant) and value.dtype in WIDER:
        return gs.Constant("", _values(value.values))
    if key in ("dtype", "output_datatype"):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value)
        return query.onnx_type(WIDER.get(dtype, dtype))
    return value


def _span(dtype: np.dtype) -> int | None:
    return 256**dtype.itemsize if dtype.itemsize < 8 else None


def _wrapped(wide: gs.Tensor, dtype: np.dtype, edit: Rewriter) -> gs.Tensor:
    if (span := _span(dtype)) is None:
        return wide
    if dtype.kind == "u":
        return edit.op("Mod", wide, span)
    return edit.op("Sub", edit.op("Mod", edit.op("Add", wide, span // 2), span), span // 2)


def _is_wrapped(wide: gs.Tensor, dtype: np.dtype) -> bool:
    if (span := _span(dtype)) is None:
        return True
    if dtype.kind == "i":
        shift = query.producer(wide, "Sub")
        if shift is None or query.scalar(shift.inputs[1]) != span // 2:
            return False
        wide = shift.inputs[0]
    wrap = query.producer(wide, "Mod")
    return wrap is not None and not wrap.attrs.get("fmod") and query.scalar(wrap.inputs[1]) == span
