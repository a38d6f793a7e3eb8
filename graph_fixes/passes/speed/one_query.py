"""Has one token attend to a long key-value cache where that lies, with no copy of it.

    keys = torch.where(is_old, cache, new_key.index_select(2, places))      # and so the values
    heads = F.scaled_dot_product_attention(one_query, keys, values, mask)

    before: Where, Where, Attention
    after:  a product with each cache, and the new token's part added to their results

TensorRT writes out both results of Where before its attention kernel reads them, which is three
times the traffic. A cache's unused places are now weighted by zero, so they must be finite.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule

# Elements. A smaller cache is copied as quickly as the kernels added here are launched.
_LARGE = 2**23
# The attention kernel gives each head to one of the GPU's cores, which reads all its places.
_LONG, _FEW_HEADS = 1024, 64
# TensorRT copies the other operand of a product with one row, or whose width is not aligned.
_ALIGNMENT = 8
# A sum over all places would occupy few of the GPU's cores.
_MOST_PARTS = 16


class Joined(NamedTuple):
    is_old: gs.Tensor
    cache: gs.Tensor
    new: gs.Tensor


@rule("Attention")
def one_query(node: gs.Node, edit: Rewriter) -> Replacement:
    q, mask = node.inputs[0], query.operand(node, 3)
    if not is_plain(node):
        return None
    keys, values = joined(node.inputs[1]), joined(node.inputs[2])
    if keys is None or values is None:
        return None
    (batch, heads, _, size), (groups, length) = q.shape, keys.cache.shape[1:3]
    if math.prod(keys.cache.shape) < _LARGE and (length < _LONG or batch * heads > _FEW_HEADS):
        return None
    # The heads that share their keys become the rows of one product.
    rows = heads // groups
    scaled = edit.op("Mul", q, node.attrs.get("scale", size**-0.5))
    scores = _scores(edit.reshape(scaled, batch, groups, rows, size), rows, keys, edit)
    if mask is not None and mask.shape[1] > 1:
        mask = edit.reshape(mask, mask.shape[0], groups, rows, -1)
    if mask is not None and mask.dtype == np.bool_:
        scores = edit.op("Where", mask, scores, -np.inf)
    elif mask is not None:
        scores = edit.op("Add", scores, edit.cast(mask, np.float32))
    result = _weighted(edit.op("Softmax", scores, axis=-1), rows, values, edit)
    return edit.reshape(edit.cast(result, q.dtype), batch, heads, 1, -1)


def is_plain(node: gs.Node) -> bool:
    """Whether it attends with one query in half precision, at fixed shapes, with a mask at most."""
    q, tensors = node.inputs[0], query.operands(node)
    if not all(query.rank(t) == 4 and query.is_static(t.shape) for t in tensors):
        return False
    has_options = node.attrs.keys() - {"scale", "is_causal"} or node.attrs.get("is_causal")
    is_one = q.shape[2] == 1 and q.dtype in query.HALF_TYPES
    return is_one and not has_options and len(node.inputs) <= 4


def joined(tensor: gs.Tensor) -> Joined | None:
    where = query.producer(tensor, "Where")
    spread = query.producer(where.inputs[2], "Gather") if where else None
    if where is None or spread is None or spread.attrs.get("axis") != 2:
        return None
    is_old, cache, new = where.inputs[0], where.inputs[1], spread.inputs[0]
    batch, groups, length, size = tensor.shape
    shapes = [is_old.shape and is_old.shape[-2:], cache.shape, new.shape]
    wanted = [(length, 1), tensor.shape, (batch, groups, 1, size)]
    if cache.inputs or not all(map(query.same_shape, shapes, wanted)):
        return None
    return Joined(is_old, cache, new) if set(is_old.shape[:-2]) <= {1} else None


def _scores(q: gs.Tensor, rows: int, keys: Joined, edit: Rewriter) -> gs.Tensor:
    """With the cache on the left, since TensorRT would write out its transpose."""
    columns = edit.transpose(_aligned(q, rows, edit), [0, 1, 3, 2])
    old = edit.transpose(_product(keys.cache, columns, edit), [0, 1, 3, 2])
    pairs = edit.op("Mul", edit.cast(q, np.float32), edit.cast(keys.new, np.float32))
    new = edit.op("ReduceSum", pairs, [-1], keepdims=1)
    return edit.op("Where", edit.reshape(keys.is_old, -1), edit.slice(old, 2, 0, rows), new)


def _weighted(shares: gs.Tensor, rows: int, values: Joined, edit: Rewriter) -> gs.Tensor:
    (batch, groups, length, size), is_old = values.cache.shape, edit.reshape(values.is_old, -1)
    parts = math.gcd(length // math.gcd(length, _ALIGNMENT), _MOST_PARTS)
    old = edit.cast(edit.op("Where", is_old, shares, 0), values.cache.dtype)
    old = edit.reshape(_aligned(old, rows, edit), batch, groups, -1, parts, length // parts)
    cache = edit.reshape(values.cache, batch, groups, parts, -1, size)
    sums = _product(edit.transpose(old, [0, 1, 3, 2, 4]), cache, edit)
    total = edit.op("ReduceSum", edit.slice(sums, 3, 0, rows), [2], keepdims=0)
    share = edit.op("ReduceSum", edit.op("Where", is_old, 0, shares), [-1], keepdims=1)
    return edit.op("Add", total, edit.op("Mul", share, edit.cast(values.new, np.float32)))


def _aligned(tensor: gs.Tensor, rows: int, edit: Rewriter) -> gs.Tensor:
    """With some rows repeated."""
    return edit.op("Gather", tensor, np.arange(rows + -rows % _ALIGNMENT) % rows, axis=2)


def _product(left: gs.Tensor, right: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    """The builder reads these casts as a half-precision product with a wide sum."""
    wide = edit.op("MatMul", edit.cast(left, np.float32), edit.cast(right, np.float32))
    return edit.cast(edit.cast(wide, left.dtype), np.float32)
