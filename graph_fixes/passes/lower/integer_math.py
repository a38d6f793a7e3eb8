"""Gives integers the operators that TensorRT or onnxruntime has for floats alone, exactly.

    counts @ weights;  ids ** 3;  ids.relu();  ids.floor();  torch.fmod(ids, 7)     # on int64

    before: MatMul, Gemm or Einsum; Pow; Relu; Floor, Ceil or Round; Mod with fmod=1
    after:  Mul and ReduceSum; Mul; Max; nothing; Div, Mul and Sub

Going through float32, as TensorRT's own Pow does, is wrong from 2**24 on.
"""

from __future__ import annotations

import functools

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import equations, query
from graph_fixes.rewrite import Replacement, Rewriter, rule

# TensorRT has these for floats alone, and they are exact for the values of images and audio.
_IN_FLOAT = ("Conv", "ConvTranspose", "MaxPool", "Resize")
_PRODUCTS = ("Einsum", "Gemm", "MatMul")


@rule("Ceil", "Floor", "IsInf", "IsNaN", "Mod", "Pow", "Relu", "Round", *_IN_FLOAT, *_PRODUCTS)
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
    if node.op == "Pow":
        return _power(first, node.inputs[1], edit)
    if node.op in _IN_FLOAT:
        return _in_float(node, edit)
    return _product(node, edit)


def _power(base: gs.Tensor, exponent: gs.Tensor, edit: Rewriter) -> Replacement:
    """By squaring. An exponent of 64 or more overflows, unless the base is 0, 1 or -1."""
    known = query.constant(exponent)
    if exponent.dtype.kind not in "iu" and (known is None or (known % 1).any()):
        return None
    if known is not None and known.ndim == 0 and 1 <= known < 64:
        return functools.reduce(functools.partial(edit.op, "Mul"), [base] * int(known))
    exponent = edit.cast(exponent, base.dtype)
    size = edit.op("Abs", exponent)
    size = edit.op("Min", size, edit.op("Add", edit.op("Mod", size, 2), 62))
    result, square = edit.const(1, base.dtype), base
    for bit in range(6):
        is_set = edit.op("Equal", edit.op("Mod", edit.op("Div", size, 2**bit), 2), 1)
        result = edit.op("Where", is_set, edit.op("Mul", result, square), result)
        square = edit.op("Mul", square, square)
    is_fraction = edit.op(
        "And", edit.op("Less", exponent, 0), edit.op("Greater", edit.op("Abs", base), 1)
    )
    return edit.op("Where", is_fraction, 0, result)


def _in_float(node: gs.Node, edit: Rewriter) -> Replacement:
    if node.op == "Resize" and node.attrs.get("mode", "nearest") != "nearest":
        return None
    count = 1 if node.op == "Resize" else len(node.inputs)
    inputs = [t if t.is_empty() else edit.cast(t, np.float32) for t in node.inputs[:count]]
    first, *others = edit.copy(node, inputs + node.inputs[count:])
    return [edit.cast(edit.op("Round", first), node.inputs[0].dtype), *others]


def _product(node: gs.Node, edit: Rewriter) -> Replacement:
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
