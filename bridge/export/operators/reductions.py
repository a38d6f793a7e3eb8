"""Reductions, distances, normalisations and losses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import decomposition_table

from bridge.export.operators.axes import is_one, upper_bound
from bridge.export.operators.rules import Rules, aten, prims

RULES = Rules()
# ONNX has nodes for these losses, and TensorRT lacks them.
RULES.distrusts(
    aten.cross_entropy_loss.default, aten.nll_loss.default, aten.nll_loss_forward.default
)
# TensorRT's layer norm does not return the statistics. nn.LayerNorm does not come this way.
RULES.distrusts(aten.native_layer_norm.default)


def _over_all_axes(operator: Any) -> None:
    @RULES.decomposes(operator)
    def reduce(x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
        """The translation insists on axes."""
        if x.dim() == 0:
            return x
        return NotImplemented if dim else operator(x, list(range(x.dim())), keepdim)


_over_all_axes(aten.amax.default)
_over_all_axes(aten.amin.default)


@RULES.decomposes(prims.prod.default)
def product(x: Tensor, dims: Sequence[int], *, output_dtype: torch.dtype | None = None) -> Tensor:
    for dim in sorted(dims, reverse=True):
        x = x.prod(dim, dtype=output_dtype or x.dtype)
    return x


@RULES.decomposes(aten._cdist_forward.default)
def distances(a: Tensor, b: Tensor, p: float, compute_mode: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, dim=-1)


@RULES.decomposes(aten._pdist_forward.default)
def distances_within(x: Tensor, p: float = 2) -> Tensor:
    count = x.shape[0]
    if upper_bound(count) < 2:
        return x.new_zeros(0)
    above = torch.ones(count, count, dtype=torch.bool, device=x.device).triu(1)
    first, second = torch.nonzero_static(above, size=count * (count - 1) // 2).unbind(1)
    return torch.linalg.vector_norm(x[first] - x[second], p, dim=-1)


@RULES.intercepts(torch.cov, Tensor.cov)
def covariance(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """torch checks the weights' values, which tracing cannot."""
    x = torch.atleast_2d(input)
    counts = torch.ones_like(x[0]) if fweights is None else fweights
    weights = counts if aweights is None else counts * aweights
    total = weights.sum()
    centred = x - (x * weights).sum(1, keepdim=True) / total
    lost = correction * (1 if aweights is None else (weights * aweights).sum() / total)
    result = centred @ (centred * weights).mT.conj() / (total - lost).clamp(min=0)
    return result.reshape(()) if is_one(x.shape[0]) else result


@RULES.intercepts(torch.corrcoef, Tensor.corrcoef)
def correlation(input: Tensor) -> Tensor:
    c = covariance(input)
    if c.dim() == 0:
        return c / c
    spread = c.diagonal().sqrt()
    return (c / spread / spread[:, None]).clamp(-1, 1)


@RULES.intercepts(F.gaussian_nll_loss)
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """torch checks the variance's sign, which tracing cannot."""
    var = var if isinstance(var, Tensor) else torch.full_like(input, var)
    var = (var.unsqueeze(-1) if var.dim() < input.dim() else var).clamp(min=eps)
    loss = (var.log() + (input - target) ** 2 / var + full * math.log(2 * math.pi)) / 2
    return loss if reduction == "none" else getattr(loss, reduction)()


def _with_batch_statistics(operator: Any) -> None:
    @RULES.decomposes(operator)
    def normalise(x: Tensor, *settings: Any) -> Any:
        """The translation uses the running statistics even in training mode."""
        is_training = settings[-3]
        return decomposition_table[operator](x, *settings) if is_training else NotImplemented


_with_batch_statistics(aten.native_batch_norm.default)
_with_batch_statistics(aten._native_batch_norm_legit.no_stats)
_with_batch_statistics(aten._native_batch_norm_legit_functional.default)
