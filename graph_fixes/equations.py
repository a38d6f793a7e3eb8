"""Einsum equations with one letter for every axis."""

from __future__ import annotations

import string
from collections.abc import Sequence

import onnx_graphsurgeon as gs


def spelled_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with no ellipsis and nothing implied."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        result = "..." + "".join(sorted(c for c in set(left) if c.isalpha() and left.count(c) == 1))
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(c for c in string.ascii_letters if c not in equation)[: max(hidden)]
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, hidden, strict=True)]
    return terms, result.replace("...", spare)


def of_node(node: gs.Node, ranks: Sequence[int]) -> str:
    """The equation of an Einsum, of a MatMul, or of the product in a Gemm."""
    if node.op == "Einsum":
        return node.attrs["equation"]
    if node.op == "Gemm":
        transposed = node.attrs.get("transA"), node.attrs.get("transB")
        return f"{'km' if transposed[0] else 'mk'},{'nk' if transposed[1] else 'kn'}->mn"
    row, column = "m" * (ranks[0] > 1), "n" * (ranks[1] > 1)
    return f"...{row}k,...k{column}->...{row}{column}"
