"""Factorisations of small matrices, unrolled over their columns and batched over all else.

Products are written as sums, since a GPU rounds the operands of a matrix product to 10 bits.
"""

from __future__ import annotations

import torch
from torch import Tensor

from bridge.export.operators.axes import Size, positions
from bridge.export.operators.rules import UnsupportedError

# Each column costs about twenty nodes, and the builder slows down faster than they grow.
LARGEST = 16


def steps(size: Size) -> range:
    if not isinstance(size, int) or size > LARGEST:
        found = f"a side of {size}" if isinstance(size, int) else "a dynamic side"
        raise UnsupportedError(
            f"Linear algebra needs fixed sides of at most {LARGEST}, and this matrix has {found}.",
            "compute it outside the model, and pass the result in as an argument.",
        )
    return range(size)


def require_real(a: Tensor) -> None:
    if a.is_complex():
        raise UnsupportedError(
            "Linear algebra needs real matrices.",
            "write A + iB as the real block matrix [[A, -B], [B, A]].",
        )


def identity(rows: Size, columns: Size, like: Tensor) -> Tensor:
    return (positions(rows, like)[:, None] == positions(columns, like)).to(like.dtype)


def _row(a: Tensor, k: int) -> Tensor:
    return a.narrow(-2, k, 1)


def _column(a: Tensor, k: int) -> Tensor:
    return a.narrow(-1, k, 1)


def _swapped(a: Tensor, k: int, other: Tensor) -> Tensor:
    """Row k changes place with row `other`, which is [..., 1, 1]."""
    rows = positions(a.shape[-2], a)[:, None]
    source = torch.where(rows == k, other, torch.where(rows == other, k, rows))
    shape = (*torch.broadcast_shapes(a.shape[:-2], other.shape[:-2]), *a.shape[-2:])
    return a.expand(shape).gather(-2, source.expand(shape))


def lu(a: Tensor, *, pivoting: bool = True) -> tuple[Tensor, Tensor]:
    """Both factors in one matrix, and the row that each step swapped in, counted from 0."""
    require_real(a)
    rows, columns = positions(len(steps(a.shape[-2])), a)[:, None], positions(a.shape[-1], a)
    pivots = []
    for k in range(min(a.shape[-2], len(steps(a.shape[-1])))):
        allowed = rows >= k if pivoting else rows == k
        pivots.append(torch.where(allowed, _column(a, k).abs(), -1).argmax(-2, keepdim=True))
        a = _swapped(a, k, pivots[-1])
        top = _row(a, k)
        pivot = _column(top, k)
        factors = _column(a, k) / torch.where(pivot == 0, 1, pivot)
        reduced = torch.where(columns == k, factors, a - factors * top)
        a = torch.where((rows > k) & (columns >= k), reduced, a)
    return a, torch.cat(pivots, -1).squeeze(-2)


def permuted(b: Tensor, pivots: Tensor, *, backwards: bool = False) -> Tensor:
    for k in steps(pivots.shape[-1])[:: -1 if backwards else 1]:
        b = _swapped(b, k, pivots[..., k, None, None])
    return b


def substituted(a: Tensor, b: Tensor, *, upper: bool, unit: bool = False) -> Tensor:
    """x in a x = b, where only one triangle of `a` is read."""
    require_real(a)
    rows = positions(a.shape[-1], a)[:, None]
    for k in steps(a.shape[-1])[:: -1 if upper else 1]:
        column = _column(a, k)
        solved = _row(b, k) if unit else _row(b, k) / _row(column, k)
        rest = torch.where(rows < k if upper else rows > k, b - column * solved, b)
        b = torch.where(rows == k, solved, rest)
    return b


def lu_solved(factors: Tensor, pivots: Tensor, b: Tensor, *, transposed: bool = False) -> Tensor:
    if transposed:
        b = substituted(factors.mT, b, upper=False)
        return permuted(substituted(factors.mT, b, upper=True, unit=True), pivots, backwards=True)
    b = substituted(factors, permuted(b, pivots), upper=False, unit=True)
    return substituted(factors, b, upper=True)


def cholesky(a: Tensor) -> Tensor:
    """From the lower triangle of `a`."""
    require_real(a)
    rows, columns = positions(a.shape[-1], a)[:, None], []
    for k in steps(a.shape[-1]):
        column = _column(a, k)
        columns.append(torch.where(rows >= k, column / _row(column, k).sqrt(), 0))
        a = a - columns[-1] * columns[-1].mT
    return torch.cat(columns, -1)


def householder(a: Tensor) -> tuple[Tensor, Tensor]:
    """R with the reflectors below it, and their factors, with the signs of LAPACK's geqrf."""
    require_real(a)
    rows, columns = positions(a.shape[-2], a)[:, None], positions(a.shape[-1], a)
    factors = []
    for k in range(min(len(steps(a.shape[-2])), len(steps(a.shape[-1])))):
        head, tail = _row(_column(a, k), k), torch.where(rows > k, _column(a, k), 0)
        rest = (tail * tail).sum(-2, keepdim=True)
        norm = (head * head + rest).sqrt()
        diagonal = torch.where(rest == 0, head, torch.where(head < 0, norm, -norm))
        factors.append(torch.where(rest == 0, 0, (diagonal - head) / diagonal))
        tail = torch.where(rest == 0, 0, tail / (head - diagonal))
        a = torch.where(
            columns >= k, _reflected(a, torch.where(rows == k, 1, tail), factors[-1]), a
        )
        a = torch.where((columns == k) & (rows > k), tail, a)
    return a, torch.cat(factors, -1).squeeze(-2)


def _reflected(b: Tensor, vector: Tensor, factor: Tensor) -> Tensor:
    return b - factor * vector * (vector * b).sum(-2, keepdim=True)


def times_q(reflectors: Tensor, factors: Tensor, b: Tensor, *, transposed: bool = False) -> Tensor:
    require_real(b)
    rows = positions(reflectors.shape[-2], b)[:, None]
    for k in steps(factors.shape[-1])[:: 1 if transposed else -1]:
        vector = torch.where(rows > k, _column(reflectors, k), (rows == k).to(b.dtype))
        b = _reflected(b, vector, factors[..., k, None, None])
    return b
