"""Picks one token before the layers that treat every token alike, and not after them.

    logits = self.head(self.blocks(x)[:, 0])

    before: the last block's projection, feed-forward and norms for all tokens; then the pick
    after:  the pick; then those layers for that token

Classifiers read the first token and language models the last, so most of their last block is waste.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.build import Builder
from graph_fixes.rewrite import Replacement, Rewriter, rule

_NORMS = ("LayerNormalization", "RMSNormalization")


@dataclass(frozen=True)
class _Step:
    # One node; or Reshape, Gemm, Reshape, which is how `addmm` takes a batch.
    nodes: list[gs.Node]
    # The inputs that have the token axis.
    sources: list[gs.Tensor]


@rule("Gather", "Slice")
def early_token(node: gs.Node, edit: Rewriter) -> Replacement:
    if (pick := _pick(node)) is None:
        return None
    axis, position = pick
    steps = _steps_before(node, axis, edit)
    if not any(each.op in ("Gemm", "MatMul") for step in steps for each in step.nodes):
        return None
    picked: dict[str, gs.Tensor] = {}
    for step in reversed(steps):
        for source in step.sources:
            if source.name not in picked:
                picked[source.name] = edit.op("Gather", source, [position], axis=axis)
        # Each layer keeps its own line.
        own = Builder(edit.model, step.nodes[len(step.nodes) // 2])
        picked[step.nodes[-1].outputs[0].name] = _repeated(step, picked, own)
        edit.nodes += own.nodes
    result = picked[node.inputs[0].name]
    drops_axis = node.op == "Gather" and not node.inputs[1].shape
    return edit.squeeze(result, axis) if drops_axis else result


def _pick(node: gs.Node) -> tuple[int, int] | None:
    """The axis, counted from the end, and the one position that is taken on it."""
    shape, starts = node.inputs[0].shape, query.integers(query.operand(node, 1))
    axes = [node.attrs.get("axis", 0)]
    if node.op == "Slice":
        axes = query.integers(query.operand(node, 3)) or []
        ends, steps = (query.integers(query.operand(node, index)) for index in (2, 4))
        is_dense = query.operand(node, 4) is None or steps == [1]
        is_last = starts == [-1] and ends is not None and ends[0] >= 2**31 - 1
        if not is_dense or not (is_last or (starts, ends) == ([0], [1])):
            return None
    if not shape or starts is None or len(starts) != 1 or len(node.inputs[1].shape) > 1:
        return None
    if len(axes) != 1 or (axis := axes[0] % len(shape) - len(shape)) == -1 or shape[axis] == 1:
        return None
    return axis, starts[0]


def _steps_before(pick: gs.Node, axis: int, edit: Rewriter) -> list[_Step]:
    """Last first: the steps whose results nothing but the pick needs."""
    size = pick.inputs[0].shape[axis]
    # A slice of an empty axis is empty, and a gather from it an error.
    if pick.op == "Slice" and (edit.target.bounds(size) or (0, 0))[0] == 0:
        return []
    steps, inside, pending = [], {pick.name}, [pick.inputs[0]]
    whole: set[str] = set()
    while pending:
        tensor = pending.pop()
        node = query.producer(tensor)
        if node is None or node.name in inside or edit.is_output(tensor):
            continue
        is_private = all(reader.name in inside for reader in tensor.outputs)
        if is_private and tensor.name not in whole and (step := _step(node, axis, size)):
            steps.append(step)
            inside.update(each.name for each in step.nodes)
            pending += step.sources
            read = {operand.name for each in step.nodes for operand in each.inputs}
            whole |= read - {source.name for source in step.sources}
    return steps


def _step(node: gs.Node, axis: int, size: int | str | None) -> _Step | None:
    nodes, operands = [node], node.inputs[:1]
    if node.op in query.ELEMENTWISE or (node.op in _NORMS and node.attrs.get("axis", -1) == -1):
        operands = query.operands(node)
    elif node.op == "Reshape":
        nodes = _batched_gemm(node)
        operands = nodes[0].inputs[:1] if nodes else []
    elif node.op in query.REDUCTIONS:
        is_last = query.reduced_axes(node) == [(query.rank(node.inputs[0]) or 0) - 1]
        operands = operands if is_last and node.attrs.get("keepdims", 1) else []
    elif node.op != "MatMul" or query.rank(node.inputs[1]) != 2 or operands[0] is node.inputs[1]:
        return None
    if len(node.outputs) != 1 or any(tensor.shape is None for tensor in operands):
        return None
    sources = [t for t in operands if len(t.shape) >= -axis and t.shape[axis] != 1]
    is_alike = sources and all(query.same_dim(tensor.shape[axis], size) for tensor in sources)
    return _Step(nodes, sources) if is_alike else None


def _batched_gemm(unfold: gs.Node) -> list[gs.Node]:
    gemm = query.producer(unfold.inputs[0], "Gemm")
    fold = gemm and query.producer(gemm.inputs[0], "Reshape")
    if not (gemm and fold) or gemm.attrs.get("transA"):
        return []
    bias, before, after = query.operand(gemm, 2), fold.inputs[0].shape, unfold.outputs[0].shape
    if not before or not after or not query.same_shape(before[:-1], after[:-1]):
        return []
    is_private = all(len(node.outputs[0].outputs) == 1 for node in (fold, gemm))
    is_by_row = query.integers(fold.inputs[1]) == [-1, before[-1]] and isinstance(after[-1], int)
    is_plain = is_private and is_by_row and (bias is None or query.rank(bias) == 1)
    return [fold, gemm, unfold] if is_plain else []


def _repeated(step: _Step, picked: dict[str, gs.Tensor], edit: Builder) -> gs.Tensor:
    first = step.nodes[0]
    is_cut = [any(tensor is source for source in step.sources) for tensor in first.inputs]
    inputs = [picked[t.name] if cut else t for t, cut in zip(first.inputs, is_cut, strict=True)]
    [result] = edit.copy(first, inputs)
    if len(step.nodes) == 1:
        return result
    _, gemm, unfold = step.nodes
    [rows] = edit.copy(gemm, [result, *gemm.inputs[1:]])
    width = unfold.outputs[0].shape[-1]
    result = edit.reshape(rows, edit.shape(inputs[0], 0, -1), width)
    result.shape = [*inputs[0].shape[:-1], width]
    return result
