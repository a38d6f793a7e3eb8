"""Reductions, distances, normalisations and losses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from bridge.export.operators.axes import is_one, upper_bound
from bridge.export.operators.rules import Rules, aten, named, prims

_torch_decompositions = named("torch._decomp.get_decompositions")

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


@RULES.decomposes(aten.prod.default, aten.prod.dim_int)
def product_of_integers(
    x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """onnxruntime multiplies them in float64, which neither keeps the low bits nor wraps."""
    dtype = dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    if dtype.is_floating_point or dtype.is_complex or has_free_unbacked_symbols(x):
        return NotImplemented
    if x.dim() == 0:
        return x.to(dtype)
    rows = (x.flatten() if dim is None else x.movedim(dim, -1)).to(dtype)
    rows = torch.cat([rows.new_ones(*rows.shape[:-1], 1), rows], -1)
    result = rows.long().cumprod(-1)[..., -1].to(dtype)
    return result.unsqueeze(dim) if keepdim and dim is not None else result


def _cast_first(operator: Any) -> None:
    @RULES.decomposes(operator)
    def normalise(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        """The translation casts the result instead."""
        return NotImplemented if dtype is None else operator(x.to(dtype), dim)


_cast_first(aten.softmax.int)
_cast_first(aten.log_softmax.int)
_cast_first(aten.special_softmax.default)


def _lengths(differences: Tensor, p: float) -> Tensor:
    if p == 0:  # Unlike the norm, a distance does not count NaN as one more entry.
        return differences.abs().ceil().clamp(max=1).sum(-1)
    return torch.linalg.vector_norm(differences, p, dim=-1)


@RULES.decomposes(aten._cdist_forward.default)
def distances(a: Tensor, b: Tensor, p: float, compute_mode: int | None = None) -> Tensor:
    return _lengths(a.unsqueeze(-2) - b.unsqueeze(-3), p)


@RULES.decomposes(aten._pdist_forward.default)
def distances_within(x: Tensor, p: float = 2) -> Tensor:
    count = x.shape[0]
    if upper_bound(count) < 2:
        return x.new_zeros(0)
    above = torch.ones(count, count, dtype=torch.bool, device=x.device).triu(1)
    first, second = torch.nonzero_static(above, size=count * (count - 1) // 2).unbind(1)
    return _lengths(x[first] - x[second], p)


@RULES.intercepts("torch.cov", "Tensor.cov")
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


@RULES.intercepts("torch.corrcoef", "Tensor.corrcoef")
def correlation(input: Tensor) -> Tensor:
    c = covariance(input)
    if c.dim() == 0:
        # TensorRT takes c / c for 1.
        return torch.where((c > 0) & (c < math.inf), torch.ones_like(c), math.nan)
    spread = c.diagonal().sqrt()
    return (c / spread / spread[:, None]).clamp(-1, 1)


@RULES.intercepts("F.gaussian_nll_loss")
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
        if not settings[-3]:
            return NotImplemented
        return _torch_decompositions([operator])[operator](x, *settings)


_with_batch_statistics(aten.native_batch_norm.default)
_with_batch_statistics(aten._native_batch_norm_legit.no_stats)
_with_batch_statistics(aten._native_batch_norm_legit_functional.default)


def _without_statistics(function: Any) -> None:
    @RULES.intercepts(function)
    def normalise(x: Tensor, *settings: Any, **keys: Any) -> Any:
        """Outside training the CPU returns empty statistics, and the translation does not."""
        if keys or x.is_cuda or settings[-3]:
            return NotImplemented
        return function(x, *settings)[0], x.new_zeros(0), x.new_zeros(0)


_without_statistics(named("torch.native_batch_norm"))
_without_statistics(named("torch._native_batch_norm_legit"))
