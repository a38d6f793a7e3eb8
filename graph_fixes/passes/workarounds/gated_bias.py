"""Keeps the bias of a product whose activation is then multiplied.

    hidden, gate = self.linear(x).chunk(2, dim=-1)
    y = hidden * F.gelu(gate)

    before: MatMul, Add, Gelu, Mul
    after:  the product, or else the activation, goes through a Where that changes nothing

TensorRT-RTX makes one layer of the product, the bias and a GELU or ReLU there, and runs it without
the bias.
"""

from __future__ import annotations

import enum

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.passes.workarounds.early_reads import with_apart
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule

_VIEWS = frozenset({"Cast", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"})


class _Stage(enum.IntEnum):
    PRODUCT = enum.auto()
    BIASED = enum.auto()
    # Within a GELU that is written by hand.
    CURVED = enum.auto()
    # At its end, where the factor of a half may still follow.
    NEARLY = enum.auto()
    ACTIVATED = enum.auto()


_AFTER_BIAS = {
    "Erf": _Stage.CURVED,
    "Tanh": _Stage.CURVED,
    "Gelu": _Stage.ACTIVATED,
    "Relu": _Stage.ACTIVATED,
}


@rule(fault=Fault.GATED_BIAS)
def gated_bias(node: gs.Node, edit: Rewriter) -> Replacement:
    stages = edit.memory
    stage = max((stages.get(tensor.name, 0) for tensor in node.inputs), default=0)
    if stage == _Stage.PRODUCT and _stage_after(node, stage) == _Stage.BIASED and _is_cut(node):
        return with_apart(node, {t.name for t in node.inputs if t.name in stages}, edit)
    ends_gelu = stage == _Stage.NEARLY and _halves(node)
    if stage >= _Stage.NEARLY and node.op in ("Div", "Mul") and not ends_gelu:
        gates = {t.name for t in node.inputs if stages.get(t.name, 0) >= _Stage.NEARLY}
        return with_apart(node, gates, edit)
    if after := _stage_after(node, stage):
        stages |= {tensor.name: after for tensor in node.outputs}
    return None


def _is_cut(node: gs.Node) -> bool:
    """Into a gate and what it gates. One plain product for both, and one kernel, are quickest."""
    found = [node]
    for ops in (("Slice", "Split"), ("Gelu", "Relu"), ("Mul",)):
        found = [r for each in found for t in each.outputs for r in t.outputs if r.op in ops]
    return node.op == "Add" and bool(found)


def _halves(node: gs.Node | None) -> bool:
    if node is None or node.op not in ("Div", "Mul"):
        return False
    return (0.5 if node.op == "Mul" else 2) in map(query.scalar, node.inputs)


def _stage_after(node: gs.Node, stage: int) -> int:
    if node.op in ("Gemm", "MatMul"):
        return _Stage.PRODUCT if query.operand(node, 2) is None else _Stage.BIASED
    if node.op in _VIEWS:
        return stage
    if stage >= _Stage.NEARLY:
        return _Stage.ACTIVATED if node.op in ("Div", "Mul") else 0
    is_by_number = any(query.scalar(tensor) is not None for tensor in node.inputs)
    if is_by_number and node.op in ("Add", "Div", "Mul", "Pow"):
        return stage
    if stage == _Stage.PRODUCT:
        is_bias = node.op == "Add" and any(isinstance(t, gs.Constant) for t in node.inputs)
        return _Stage.BIASED if is_bias else 0
    if stage == _Stage.BIASED:
        return stage if node.op in ("Add", "Mul") else _AFTER_BIAS.get(node.op, 0)
    if stage != _Stage.CURVED or node.op != "Mul":
        return 0
    is_halved = any(_halves(query.producer(tensor)) for tensor in node.inputs)
    return _Stage.ACTIVATED if is_halved else _Stage.NEARLY
