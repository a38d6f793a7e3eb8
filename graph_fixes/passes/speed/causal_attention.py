"""Replaces a mask that is computed from sizes alone by what it comes to: causal, or nothing.

    mask = torch.arange(seq)[:, None] >= torch.arange(seq)       # or transformers' long form

    before: Range, CumSum, Gather, Expand and so on; Attention(q, k, v, mask)
    after:  Attention(q, k, v) with is_causal=1

A causal kernel skips half of the work and reads no mask. Masks are written in too many ways to
match, so this computes the mask at the ends of the size ranges and at points between.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.evaluate import evaluate_node
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.target import Target

_MOST_ELEMENTS = 2**27
# An additive mask at or below this leaves a key no weight at all.
_HIDING = -1e9


@rule("Attention", "Where")
def causal_attention(node: gs.Node, edit: Rewriter) -> Replacement:
    if node.op == "Where":
        # The export zeroes the rows that may attend to nothing; a causal mask has none.
        guards_rows = query.producer(node.inputs[1], "Attention") is not None
        keeps_shape = query.same_shape(node.inputs[1].shape, node.outputs[0].shape)
        is_idle = guards_rows and keeps_shape and _kind(node.inputs[0], edit) == "open"
        return node.inputs[1] if is_idle else None
    mask = query.operand(node, 3)
    if mask is None or len(query.operands(node)) > 4 or len(node.outputs) > 1:
        return None
    q, k = node.inputs[:2]
    if q.shape is None or k.shape is None or mask.shape is None:
        return None
    if not query.same_shape(mask.shape[-2:], [q.shape[-2], k.shape[-2]]):
        return None
    kind = _kind(mask, edit)
    if kind == "causal" and query.same_dim(q.shape[-2], k.shape[-2]):
        return edit.op("Attention", *node.inputs[:3], **{**node.attrs, "is_causal": 1})
    return edit.op("Attention", *node.inputs[:3], **node.attrs) if kind == "open" else None


def _kind(mask: gs.Tensor, edit: Rewriter) -> str | None:
    """Whether at every size the mask is "open" (hides nothing) or "causal" (a lower triangle)."""
    if mask.name not in edit.memory:
        edit.memory[mask.name] = _classify(mask, edit)
    return edit.memory[mask.name]


def _classify(mask: gs.Tensor, edit: Rewriter) -> str | None:
    nodes = _recipe(mask)
    if nodes is None or mask.shape is None or len(mask.shape) < 2:
        return None
    largest = [edit.target.upper_bound(dim) or _MOST_ELEMENTS for dim in mask.shape]
    if np.prod(largest, dtype=float) >= _MOST_ELEMENTS:
        return None
    kinds = {"open", "causal"}
    for point in _points(edit.target):
        values = _compute(mask, nodes, point, edit.model.opset)
        if values is None:
            return None
        allowed = values if values.dtype == np.bool_ else values == 0
        if values.dtype != np.bool_ and not np.all(allowed | (values.astype(float) <= _HIDING)):
            return None
        triangle = np.tri(*allowed.shape[-2:], dtype=np.bool_)
        holds = {"open": allowed.all(), "causal": np.all(allowed == triangle)}
        kinds = {kind for kind in kinds if holds[kind]}
        if not kinds:
            return None
    return max(kinds)


def _recipe(mask: gs.Tensor) -> list[gs.Node] | None:
    """The nodes that compute `mask` from shapes and constants, in order; None if it reads data."""
    nodes: list[gs.Node] = []
    done: set[str] = set()
    pending = [mask]
    while pending:
        tensor = pending[-1]
        node = query.producer(tensor)
        if isinstance(tensor, gs.Constant) or tensor.name in done:
            pending.pop()
        elif node is None:
            return None
        else:
            sources = [] if node.op == "Shape" else query.operands(node)
            missing = [t for t in sources if isinstance(t, gs.Variable) and t.name not in done]
            pending += missing
            if not missing:
                nodes.append(node)
                done.update(result.name for result in node.outputs)
    return nodes


def _points(target: Target) -> Iterator[Target]:
    """Small sizes first, where a mask of another kind is found out cheaply."""
    lows = {name: max(low, min(high, 1)) for name, (low, high) in target.ranges.items()}
    highs = {name: high for name, (_, high) in target.ranges.items()}
    middle = {name: (lows[name] + highs[name]) // 2 for name in lows}
    beside = {name: min(size + 1, highs[name]) for name, size in middle.items()}
    alone = [{**lows, name: high} for name, high in highs.items()]
    for sizes in dict.fromkeys(tuple(p.items()) for p in (lows, *alone, middle, beside, highs)):
        yield Target({name: (size, size) for name, size in sizes})


def _compute(mask: gs.Tensor, nodes: list[gs.Node], point: Target, opset: int) -> np.ndarray | None:
    known: dict[str, np.ndarray] = {}

    def value(tensor: gs.Tensor) -> np.ndarray:
        return tensor.values if isinstance(tensor, gs.Constant) else known[tensor.name]

    for node in nodes:
        results = None
        if node.op != "Shape":
            results = evaluate_node(node, {t.name: value(t) for t in query.operands(node)}, opset)
        elif (shape := node.inputs[0].shape) is not None:
            span = slice(node.attrs.get("start", 0), node.attrs.get("end"))
            dims = [point.upper_bound(dim) for dim in shape[span]]
            results = None if None in dims else [np.array(dims, np.int64)]
        if results is None:
            return None
        known.update(zip((tensor.name for tensor in node.outputs), results, strict=True))
    return value(mask)
