"""einsum as matrix products. TensorRT's own takes two operands, no ellipsis and no diagonal."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from bridge.export.operators.axes import is_one
from bridge.export.operators.rules import Rules, aten

RULES = Rules()

# A tensor, and a letter for each of its axes.
_Term = tuple[Tensor, str]

# Stand for the axes of an ellipsis, counted from its end. An equation holds letters alone.
_UNNAMED = "".join(map(chr, range(0x100, 0x140)))


@RULES.intercepts("torch.einsum", aten.einsum.default)
def einsum(equation: str, *operands: Any, path: Any = None) -> Tensor:
    tensors = operands[0] if isinstance(operands[0], list | tuple) else operands
    left, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = [
        (x, letters.replace("...", _UNNAMED[len(_UNNAMED) - x.dim() + len(letters) - 3 :]))
        for x, letters in zip(tensors, left.split(","), strict=True)
    ]
    every = "".join(letters for _, letters in terms)
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    wanted = wanted.replace("...", "".join(c for c in _UNNAMED if c in every))
    result, *rest = map(_diagonal, terms)
    while rest:
        # Next comes the operand that shares most axes, which keeps the product small.
        best = max(range(len(rest)), key=lambda i: len(set(rest[i][1]) & set(result[1])))
        other = rest.pop(best)
        result = _product(result, other, wanted + "".join(letters for _, letters in rest))
    return _arranged(_summed(result, wanted), wanted)


def _diagonal(term: _Term) -> _Term:
    x, letters = term
    while repeated := next((c for c in letters if letters.count(c) > 1), None):
        first = letters.index(repeated)
        x = x.diagonal(0, first, letters.index(repeated, first + 1))
        letters = letters.replace(repeated, "", 2) + repeated
    return x, letters


def _summed(term: _Term, kept: Sequence[str]) -> _Term:
    x, letters = term
    axes = [axis for axis, c in enumerate(letters) if c not in kept]
    return x.sum(axes, dtype=x.dtype) if axes else x, "".join(c for c in letters if c in kept)


def _arranged(term: _Term, order: Sequence[str]) -> Tensor:
    return term[0].permute([term[1].index(c) for c in order])


def _product(a: _Term, b: _Term, kept: str) -> _Term:
    # An axis of 1 broadcasts, so it is not one that the product sums over.
    wide = [[c for c, n in zip(t[1], t[0].shape, strict=True) if not is_one(n)] for t in (a, b)]
    inner = [c for c in wide[0] if c in wide[1] and c not in kept]
    a, b = _summed(a, [*kept, *inner]), _summed(b, [*kept, *inner])
    batch = [c for c in a[1] if c in b[1] and c in kept]
    rows, columns = ([c for c in own[1] if c not in other[1]] for own, other in ((a, b), (b, a)))

    def sizes(term: _Term, letters: Sequence[str]) -> list[Any]:
        return [term[0].shape[term[1].index(c)] for c in letters]

    def matrix(term: _Term, down: list[str], across: list[str]) -> Tensor:
        shape = (*sizes(term, batch), math.prod(sizes(term, down)), math.prod(sizes(term, across)))
        return _arranged(term, batch + down + across).reshape(shape)

    first, second = matrix(a, rows, inner), matrix(b, inner, columns)
    y = first @ second if inner else first * second
    y = y.reshape((*y.shape[:-2], *sizes(a, rows), *sizes(b, columns)))
    return y, "".join(batch + rows + columns)


@RULES.intercepts("torch.tensordot")
def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    if isinstance(dims, Tensor):
        return NotImplemented
    summed = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    left, right = _UNNAMED[: a.dim()], list(_UNNAMED[a.dim() : a.dim() + b.dim()])
    for own, other in zip(*summed, strict=True):
        right[other] = left[own]
    wanted = "".join(c for c in [*left, *right] if (c in left) != (c in right))
    return _arranged(_product((a, left), (b, "".join(right)), wanted), wanted)


@RULES.intercepts("torch.kron", "Tensor.kron", aten.kron.default)
def kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.dim(), other.dim())
    first, second = ([1] * (rank - x.dim()) + list(x.shape) for x in (input, other))
    a = input.reshape([size for n in first for size in (n, 1)])
    b = other.reshape([size for n in second for size in (1, n)])
    return (a * b).reshape([m * n for m, n in zip(first, second, strict=True)])
