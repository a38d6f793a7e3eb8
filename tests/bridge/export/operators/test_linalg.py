import pytest
import torch
from torch import linalg

from operator_checks import check


def check_matrices(**functions):
    def inputs(batch):
        # Well conditioned, and with the large entries off the diagonal, so that rows are swapped.
        return torch.randn(batch, 3, 3) + 6 * torch.eye(3).roll(1, 0), torch.randn(batch, 3, 2)

    check(inputs, ({0: "batch"},) * 2, {"batch": (1, 2, 5)}, **functions)


@pytest.mark.slow
def test_solving():
    check_matrices(
        inverse=lambda a, b: a.inverse(),
        solve=lambda a, b: (linalg.solve(a, b), linalg.solve(a, b.mT, left=False)),
        vector=lambda a, b: linalg.solve(a, b[..., 0]),
        determinant=lambda a, b: (a.det(), *linalg.slogdet(a.flip(1))),
        singular=lambda a, b: (a * torch.tensor([1, 0, 1])).det(),
        triangular=lambda a, b: linalg.solve_triangular(a.roll(-1, 1), b, upper=True),
    )


@pytest.mark.slow
def test_factorisations():
    check_matrices(
        lu=lambda a, b: (*linalg.lu(a), *linalg.lu_factor(b)),
        cholesky=lambda a, b: torch.cholesky_solve(b, linalg.cholesky(a @ a.mT)),
        qr=lambda a, b: (*linalg.qr(b), *linalg.qr(b, "complete")),
        exponential=lambda a, b: linalg.matrix_exp(a - a.mT),
        powers=lambda a, b: linalg.matrix_power(a, 0),
    )


def test_einsum():
    check_matrices(
        three=lambda a, b: torch.einsum("...ij,...jk,...lk->...il", a, b, b),
        implicit=lambda a, b: torch.einsum("bji,bjA", [a, b]),
        diagonal=lambda a, b: (torch.einsum("bii->b", a), torch.einsum("bii,bik->ikb", a, b)),
        outer=lambda a, b: torch.einsum("bij,ckl->bcil", a, b),
        broadcast=lambda a, b: torch.einsum("...ij,...jk->...ik", a[:1, :, :1], b[:, None]),
        tensordot=lambda a, b: (torch.tensordot(a, b, ([0, 2], [0, 1])), a.kron(b[0])),
        scalar=lambda a, b: torch.einsum(",bij->", a[0, 0, 0], b),
    )
