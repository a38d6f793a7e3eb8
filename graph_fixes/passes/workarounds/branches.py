"""Computes both branches of an If, and picks between their results.

    y = torch.cond(x.sum() > 0, left, right, (x,))

    before: If(condition) { left } else { right }
    after:  left, right, Where(condition, ...); a constant condition leaves its branch alone

In TensorRT-RTX an If builds and then fails to run once a shape is dynamic. One whose shapes are
all fixed works, and stays, since it skips the other branch.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.build import Builder
from graph_fixes.infer import infer
from graph_fixes.model import Model
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.target import Target

INDEXED = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")


@rule("If")
def branches(node: gs.Node, edit: Rewriter) -> Replacement:
    then, otherwise = node.attrs["then_branch"], node.attrs["else_branch"]
    if (known := query.scalar(node.inputs[0])) is not None:
        return _inlined(then if known else otherwise, None, edit)
    if can_branch(node, edit.model, edit.target):
        return None
    pairs = list(zip(then.outputs, otherwise.outputs, strict=True))
    if any(a.shape is None or a.dtype is None or query.rank(a) != query.rank(b) for a, b in pairs):
        return edit.decline("its branches give results with different or unknown numbers of axes")
    condition = edit.reshape(node.inputs[0])
    results = _inlined(then, condition, edit), _inlined(otherwise, edit.op("Not", condition), edit)
    return [chosen(condition, first, second, edit) for first, second in zip(*results, strict=True)]


def can_branch(node: gs.Node, model: Model, target: Target) -> bool:
    if not target.quirks.has(Fault.DYNAMIC_BRANCH):
        return True
    then, otherwise = node.attrs["then_branch"], node.attrs["else_branch"]
    inner = [t for graph in (then, otherwise) for n in graph.nodes for t in n.outputs]
    tensors = [t for t in (*model.graph.inputs, *query.captured(node), *inner) if not t.is_empty()]
    pairs = zip(then.outputs, otherwise.outputs, strict=True)
    is_alike = all(query.same_shape(first.shape, second.shape) for first, second in pairs)
    return is_alike and all(query.is_static(tensor.shape) for tensor in tensors)


def _inlined(branch: gs.Graph, is_taken: gs.Tensor | None, edit: Rewriter) -> list[gs.Tensor]:
    """The condition may be all that keeps an index in range, or a divisor from zero."""
    nodes, branch.nodes = branch.nodes, []
    for node in nodes:
        risky = query.operand(node, 1)
        is_division = node.op in ("Div", "Mod") and node.inputs[1].dtype not in query.FLOAT_TYPES
        is_risky = isinstance(risky, gs.Variable) and (node.op in INDEXED or is_division)
        if is_taken is not None and is_risky and not query.producer(node.inputs[0], "Shape"):
            node.inputs[1] = edit.op("Where", is_taken, risky, int(is_division))
        infer(node, edit.model)
        edit.adopt(node)
    return list(branch.outputs)


def chosen(condition: gs.Tensor, first: gs.Tensor, second: gs.Tensor, edit: Builder) -> gs.Tensor:
    pairs = enumerate(zip(first.shape, second.shape, strict=True))
    differing = [axis for axis, dims in pairs if not query.same_dim(*dims)]
    if not differing:
        return edit.op("Where", condition, first, second)
    shapes = edit.shape(first), edit.shape(second)
    room, rank = edit.op("Max", *shapes), len(first.shape)
    grown = [
        edit.op("Pad", tensor, edit.vector(*[0] * rank, edit.op("Sub", room, shape)))
        for tensor, shape in zip((first, second), shapes, strict=True)
    ]
    result = edit.op("Where", condition, *grown)
    for axis in differing:
        size = edit.op("Where", condition, edit.size(first, axis), edit.size(second, axis))
        result = edit.slice(result, axis, 0, size)
    return result
