"""Gives integers the operators that TensorRT or onnxruntime has for floats alone, exactly.

    counts @ weights;  ids.relu();  ids.floor();  torch.fmod(ids, 7)        # all on int64

    before: MatMul, Gemm or Einsum; Relu; Floor, Ceil or Round; Mod with fmod=1
    after:  Mul and ReduceSum; Max; nothing; Div, Mul and Sub

Going through float32 would be wrong from 2**24 on.
"""

from __future__ import annotations

import functools

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import equations, query
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("Ceil", "Einsum", "Floor", "Gemm", "IsInf", "IsNaN", "MatMul", "Mod", "Relu", "Round")
def integer_math(node: gs.Node, edit: Rewriter) -> Replacement:
    first = node.inputs[0]
    if first.dtype not in (np.int32, np.int64):
        return None
    if node.op in ("Ceil", "Floor", "Round"):
        return first
    if node.op in ("IsInf", "IsNaN"):
        return edit.op("Less", first, first)
    if node.op == "Relu":
        return edit.op("Max", first, 0)
    if node.op == "Mod":
        if not node.attrs.get("fmod"):
            return None
        whole = edit.op("Mul", edit.op("Div", *node.inputs), node.inputs[1])
        return edit.op("Sub", first, whole)
    if any(tensor.shape is None for tensor in query.operands(node)):
        return None
    factors = list(node.inputs) if node.op == "Einsum" else node.inputs[:2]
    ranks = [len(tensor.shape) for tensor in factors]
    terms, kept = equations.spelled_out(equations.of_node(node, ranks), ranks)
    if any(len(set(term)) < len(term) for term in terms):
        return edit.decline("it takes a diagonal")
    letters = list(dict.fromkeys(kept + "".join(terms)))
    aligned = [_aligned(*pair, letters, edit) for pair in zip(factors, terms, strict=True)]
    result = functools.reduce(lambda a, b: edit.op("Mul", a, b), aligned)
    if len(letters) > len(kept):
        result = edit.reduce("ReduceSum", result, range(len(kept), len(letters)))
    if node.op == "Gemm":
        result = edit.op("Mul", result, int(node.attrs.get("alpha", 1)))
        if (bias := query.operand(node, 2)) is not None:
            result = edit.op("Add", result, edit.op("Mul", bias, int(node.attrs.get("beta", 1))))
    return result


def _aligned(tensor: gs.Tensor, term: str, letters: list[str], edit: Rewriter) -> gs.Tensor:
    tensor = edit.transpose(tensor, [term.index(letter) for letter in letters if letter in term])
    return edit.unsqueeze(tensor, *(a for a, letter in enumerate(letters) if letter not in term))
