"""Names the axes that a Squeeze or Slice leaves implied.

    features = x.mean((2, 3), keepdim=True).squeeze()

    before: Squeeze(x);  Slice(x, starts, ends)
    after:  Squeeze(x, [2, 3]);  Slice(x, starts, ends, [0, ...])

TensorRT refuses such a Squeeze once any size is dynamic, and such a Slice unless it cuts all axes.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("Slice", "Squeeze")
def implied_axes(node: gs.Node, edit: Rewriter) -> Replacement:
    if node.op == "Squeeze":
        return _squeeze(node, edit) if query.operand(node, 1) is None else None
    starts = node.inputs[1].shape
    if query.operand(node, 3) is not None or not starts or not query.is_static(starts):
        return None
    axes = edit.const(range(starts[0]), node.inputs[1].dtype)
    return edit.op("Slice", *node.inputs[:3], axes, *node.inputs[4:])


def _squeeze(node: gs.Node, edit: Rewriter) -> Replacement:
    source, result = node.inputs[0], node.outputs[0]
    if source.shape is None:
        return None
    spans = [edit.target.bounds(dim) for dim in source.shape]
    axes = [axis for axis, span in enumerate(spans) if span == (1, 1)]
    # A Reshape gives the same whether or not the axis was dropped.
    is_reshaped = not edit.is_output(result) and all(
        reader.op == "Reshape" and reader.attrs.get("allowzero") for reader in result.outputs
    )
    is_declared = query.rank(result) == len(spans) - len(axes)
    for dim, span in zip(source.shape, spans, strict=True):
        may_be_one = span != (1, 1) and span[0] <= 1 <= span[1] if span else not is_declared
        if may_be_one and not is_reshaped:
            return edit.decline(f"the size {dim} is dropped only when it is 1")
    return edit.squeeze(source, *axes)
