"""torch.linalg and its older spellings, in terms of the factorisations in `matrices`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from bridge.export.operators import matrices
from bridge.export.operators.axes import positions
from bridge.export.operators.matrices import identity, lu, lu_solved, substituted
from bridge.export.operators.rules import Rules, aten

RULES = Rules()
RULES.distrusts(aten.det.default, aten.linalg_det.default, aten.logdet.default)

Tensors = tuple[Tensor, ...]

# With these, matrix_exp converges for norms up to 2**16.
_MOST_SQUARINGS = 16
_TAYLOR_TERMS = 10


def _first_fault(is_faulty: Tensor) -> Tensor:
    """LAPACK's `info`: the first bad entry of a diagonal, counted from 1, or else 0."""
    found, place = is_faulty.float().max(-1)
    return torch.where(found > 0, place + 1, 0).int()


def _diagonal(a: Tensor) -> Tensor:
    return torch.stack([a[..., k, k] for k in range(min(a.shape[-2:]))], -1)


def _eye_like(a: Tensor) -> Tensor:
    return identity(a.shape[-2], a.shape[-2], a).expand(*a.shape[:-1], a.shape[-2])


@RULES.decomposes(aten.linalg_lu_factor_ex.default)
def lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Tensors:
    factors, pivots = lu(a, pivoting=pivot)
    return factors, pivots.int() + 1, _first_fault(_diagonal(factors) == 0)


@RULES.decomposes(aten.lu_unpack.default)
def lu_unpack(
    factors: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> Tensors:
    rows, rank, nothing = factors.shape[-2], min(factors.shape[-2:]), factors.new_zeros(0)
    p = matrices.permuted(_eye_like(factors), pivots.long() - 1).mT if unpack_pivots else nothing
    if not unpack_data:
        return p, nothing, nothing
    lower = factors[..., :rank].tril(-1) + identity(rows, rank, factors)
    return p, lower, factors[..., :rank, :].triu()


@RULES.decomposes(aten.linalg_lu.default)
def lu_with_permutation(a: Tensor, *, pivot: bool = True) -> Tensors:
    factors, pivots = lu_factor(a, pivot=pivot)[:2]
    return lu_unpack(factors, pivots, unpack_pivots=pivot)


@RULES.decomposes(aten.linalg_lu_solve.default)
def lu_solve(
    factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    x = lu_solved(factors, pivots.long() - 1, b if left else b.mT, transposed=adjoint == left)
    return x if left else x.mT


@RULES.decomposes(aten.linalg_inv_ex.default)
def inverse(a: Tensor, *, check_errors: bool = False) -> Tensors:
    factors, pivots, info = lu_factor(a)
    return lu_solve(factors, pivots, _eye_like(a)), info


@RULES.decomposes(aten._linalg_solve_ex.default)
def solve_ex(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Tensors:
    is_vector = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    factors, pivots, info = lu_factor(a)
    x = lu_solve(factors, pivots, b.unsqueeze(-1) if is_vector else b, left=left)
    return x.squeeze(-1) if is_vector else x, factors, pivots, info


def _signed_diagonal(a: Tensor) -> Tensors:
    """Its product is the determinant."""
    factors, pivots, _ = lu_factor(a)
    diagonal = _diagonal(factors)
    return (
        torch.where(pivots - 1 == positions(a.shape[-1], a), diagonal, -diagonal),
        factors,
        pivots,
    )


@RULES.decomposes(aten._linalg_det.default)
def determinant(a: Tensor) -> Tensors:
    diagonal, *rest = _signed_diagonal(a)
    return diagonal.prod(-1), *rest


@RULES.decomposes(aten._linalg_slogdet.default)
def log_determinant(a: Tensor) -> Tensors:
    diagonal, *rest = _signed_diagonal(a)
    return diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), *rest


@RULES.decomposes(aten.linalg_solve_triangular.default)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if left:
        return substituted(a, b, upper=upper, unit=unitriangular)
    return substituted(a.mT, b.mT, upper=not upper, unit=unitriangular).mT


@RULES.decomposes(aten.triangular_solve.default)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Tensors:
    x = substituted(a.mT if transpose else a, b, upper=upper != transpose, unit=unitriangular)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:])


@RULES.decomposes(aten.linalg_cholesky_ex.default)
def cholesky_ex(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> Tensors:
    lower = matrices.cholesky(a.mT if upper else a)
    return lower.mT if upper else lower, _first_fault(~(_diagonal(lower) > 0))


@RULES.decomposes(aten.cholesky.default)
def cholesky(a: Tensor, upper: bool = False) -> Tensor:
    return cholesky_ex(a, upper=upper)[0]


@RULES.decomposes(aten.cholesky_solve.default)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return substituted(lower.mT, substituted(lower, b, upper=False), upper=True)


@RULES.decomposes(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return cholesky_solve(_eye_like(factor), factor, upper)


@RULES.decomposes(aten.linalg_householder_product.default)
def householder_product(reflectors: Tensor, factors: Tensor) -> Tensor:
    return matrices.times_q(reflectors, factors, _eye_like(reflectors)[..., : reflectors.shape[-1]])


@RULES.decomposes(aten.ormqr.default)
def times_q(
    reflectors: Tensor, factors: Tensor, b: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    x = matrices.times_q(reflectors, factors, b if left else b.mT, transposed=transpose == left)
    return x if left else x.mT


@RULES.decomposes(aten.linalg_qr.default)
def qr(a: Tensor, mode: str = "reduced") -> Tensors:
    packed, factors = matrices.householder(a)
    rank = a.shape[-2] if mode == "complete" else min(a.shape[-2:])
    q = a.new_zeros(0) if mode == "r" else times_q(packed, factors, _eye_like(a)[..., :rank])
    return q, packed[..., :rank, :].triu()


def _fine_product(a: Tensor, b: Tensor) -> Tensor:
    """A GPU rounds a product's operands to 10 bits, and each squaring doubles that error.

    So each operand is split into whole numbers that fit those bits, and the fractions left over.
    """
    units = [x.abs().amax((-2, -1), keepdim=True).clamp(min=1e-30) / 1024 for x in (a, b)]
    a, b = a / units[0], b / units[1]
    whole_a, whole_b = a.round(), b.round()
    left = torch.cat([whole_a, whole_a, a - whole_a], -1)
    return left @ torch.cat([whole_b, b - whole_b, b], -2) * units[0] * units[1]


@RULES.decomposes(aten.linalg_matrix_exp.default)
def matrix_exp(a: Tensor) -> Tensor:
    """Halve until the norm is below 1, sum the series, and square as often."""
    matrices.require_real(a)
    eye = identity(len(matrices.steps(a.shape[-1])), a.shape[-1], a)
    norm = a.abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    halvings = norm.clamp(min=1).log2().ceil()
    a = a * torch.exp2(-halvings)
    result = eye + a / _TAYLOR_TERMS
    for term in range(_TAYLOR_TERMS - 1, 0, -1):
        # The errors of the higher terms are divided away.
        result = eye + (a @ result if term > 4 else _fine_product(a, result)) / term
    for step in range(_MOST_SQUARINGS):
        result = torch.where(halvings > step, _fine_product(result, result), result)
    return torch.where(halvings > _MOST_SQUARINGS, math.nan, result)


@RULES.decomposes(aten.geqrf.default)
def geqrf(a: Tensor) -> Tensors:
    return matrices.householder(a)
