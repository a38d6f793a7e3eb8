"""Spells Attention as MatMul, Softmax, MatMul, on the parser's copy of the graph.

TensorRT-RTX fuses that into the same kernel as the operator, and then needs no copy of the result
to join the heads. It is slower with a causal mask or grouped heads, so those keep the operator,
except beside a loop: there a half-precision Attention crashes TensorRT-RTX 1.5's builder.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from bridge.builder.spelling import Spelling

NAME = "open_attention"
LOOPS = frozenset({"GRU", "Loop", "LSTM", "RNN", "Scan"})
_HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def open_attention(model: ir.Model) -> None:
    nodes = [node for node in model.graph.all_nodes() if node.domain == ""]
    has_loop = any(node.op_type in LOOPS for node in nodes)
    for node in nodes:
        if node.op_type == "Attention" and _has_heads(node) and (has_loop or _gains(node)):
            _replace(node)


def _has_heads(node: ir.Node) -> bool:
    """In half precision, as [batch, heads, length, width] with fixed heads and width."""
    return all(
        value is not None
        and value.dtype in _HALF
        and value.shape is not None
        and value.shape.rank() == 4
        and all(isinstance(value.shape[axis], int) for axis in (1, 3))
        for value in node.inputs[:3]
    )


def _gains(node: ir.Node) -> bool:
    queries, keys = (value.shape for value in node.inputs[:2] if value is not None)
    return queries == keys and not node.attributes.get_int("is_causal")


def _replace(node: ir.Node) -> None:
    q, k, v, mask = [*node.inputs, None][:4]
    assert q and k and q.shape and k.shape and q.dtype
    heads, key_heads, width, dtype = q.shape[1], k.shape[1], q.shape[3], q.dtype.numpy()
    assert isinstance(heads, int) and isinstance(key_heads, int) and isinstance(width, int)
    new = Spelling(node)
    if heads != key_heads:
        shared = new.constant(np.arange(heads) // (heads // key_heads))
        k, v = (new.op("Gather", value, shared, axis=1) for value in (k, v))
    scaled = new.op("Mul", q, new.constant(node.attributes.get_float("scale", width**-0.5), dtype))
    scores = new.op("MatMul", scaled, new.op("Transpose", k, perm=[0, 1, 3, 2]))
    if node.attributes.get_int("is_causal"):  # `attention_forms` leaves no mask beside it.
        rows, columns = (_positions(value, new) for value in (q, k))
        mask = new.op("GreaterOrEqual", new.op("Unsqueeze", rows, new.constant([1])), columns)
        mask.dtype = ir.DataType.BOOL
    if mask is not None and mask.dtype == ir.DataType.BOOL:
        scores = new.op("Where", mask, scores, new.constant(-np.inf, dtype))
    elif mask is not None:
        scores = new.op("Add", scores, mask)
    new.finish(new.op("MatMul", new.op("Softmax", scores, axis=-1), v))


def _positions(heads: ir.Value, new: Spelling) -> ir.Value:
    length = new.op("Squeeze", new.op("Shape", heads, start=2, end=3))
    return new.op("Range", new.constant(0), length, new.constant(1))
