"""Gives Expand a plain target, and removes it where broadcasting does the same.

    tiled = target.unsqueeze(1).expand(-1, history.size(1), -1)

    before: Expand(x, Where(Equal(shape, -1), 1, shape)), or Expand(x, Abs(shape))
    after:  Expand(x, Concat(1, seq, 1)); and `tiled * history` reads x itself

TensorRT cannot see through those chains that an axis is fixed, so later layers lose their static
channel count and fail to build or run generic kernels.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.sizes import sizes

_PASS_THROUGH = ("Cast", "Concat", "Identity", "Reshape")


@rule("Expand", *query.BROADCASTING)
def symbolic_expand(node: gs.Node, edit: Rewriter) -> Replacement:
    return _plain_target(node, edit) if node.op == "Expand" else _without_expand(node, edit)


def _plain_target(node: gs.Node, edit: Rewriter) -> Replacement:
    wanted = sizes(node.inputs[1])
    if wanted is None:
        return None
    chain = _chain(node.inputs[1])
    if any(size.source is not None and size.source.name in chain for size in wanted):
        return None  # A size comes from the data, and may really be -1.
    if not chain and all(size.number != -1 for size in wanted):
        return None
    target = edit.vector(*(1 if size.number == -1 else size for size in wanted))
    return edit.op("Expand", node.inputs[0], target)


def _chain(shape: gs.Tensor) -> set[str]:
    """The results of the Where and Abs nodes that `shape` is put together from."""
    node = query.producer(shape, "Where", "Abs", *_PASS_THROUGH)
    if node is None:
        return set()
    if node.op not in _PASS_THROUGH:
        return {shape.name}
    return set().union(*map(_chain, node.inputs))


def _without_expand(node: gs.Node, edit: Rewriter) -> Replacement:
    inputs = list(node.inputs)
    for index, tensor in enumerate(inputs):
        expand = query.producer(tensor, "Expand")
        others = inputs[:index] + inputs[index + 1 :]
        if expand and _is_supplied(tensor, [expand.inputs[0], *others]):
            inputs[index] = expand.inputs[0]
    if all(new is old for new, old in zip(inputs, node.inputs, strict=True)):
        return None
    return edit.copy(node, inputs)


def _is_supplied(expanded: gs.Tensor, operands: list[gs.Tensor]) -> bool:
    """Whether every axis of `expanded` is as long in one of `operands`."""
    if expanded.shape is None:
        return False
    shapes = [tensor.shape for tensor in operands if tensor.shape is not None]
    return all(
        any(
            len(shape) >= back and (dim == 1 or query.same_dim(shape[-back], dim))
            for shape in shapes
        )
        for back, dim in enumerate(reversed(expanded.shape), start=1)
    )
