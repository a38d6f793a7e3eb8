"""Embedding bags as a lookup and an indexed reduction. torch's translation is a loop over bags."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from bridge.export.operators.axes import positions
from bridge.export.operators.indexing import index_reduce
from bridge.export.operators.order import searchsorted
from bridge.export.operators.rules import Rules, aten

RULES = Rules()

_BAG_MODES = ("sum", "mean", "max")


@RULES.intercepts("torch.embedding_bag", aten.embedding_bag.padding_idx)
def _bags_in_a_program(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, None, None, None]:
    """The other three results serve the backward pass."""
    bags = embedding_bag(
        ids,
        weight,
        offsets,
        mode=_BAG_MODES[mode],
        per_sample_weights=per_sample_weights,
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
    )
    return bags, None, None, None


@RULES.intercepts("F.embedding_bag")
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    max_norm: float | None = None,
    norm_type: float = 2,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    **_: Any,
) -> Tensor:
    rows = embedding(input, weight, max_norm=max_norm, norm_type=norm_type)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(-1)
    counts = torch.ones_like(input, dtype=rows.dtype).unsqueeze(-1)
    if padding_idx is not None:
        counts = (input != padding_idx % weight.shape[0]).to(rows.dtype).unsqueeze(-1)
        rows = torch.where(counts > 0, rows, -math.inf if mode == "max" else 0)
    if offsets is None:
        bags, sizes = rows.amax(1) if mode == "max" else rows.sum(1), counts.sum(1)
    else:
        bag = searchsorted(offsets, positions(input.shape[0], input), right=True) - 1
        empty = rows.new_zeros(offsets.shape[0], rows.shape[1])
        if mode == "max":
            bags = index_reduce(empty - math.inf, 0, bag, rows, "amax")
        else:
            bags = empty.index_add(0, bag, rows)
        sizes = empty[:, :1].index_add(0, bag, counts)
        if include_last_offset:
            bags, sizes = bags[:-1], sizes[:-1]
    if mode == "max":
        return torch.where(sizes > 0, bags, 0)
    return bags / sizes.clamp(min=1) if mode == "mean" else bags


@RULES.intercepts("F.embedding")
def embedding(
    input: Tensor, weight: Tensor, *, max_norm: float | None = None, norm_type: float = 2, **_: Any
) -> Tensor:
    """With `max_norm`, torch shortens the rows in the weight itself."""
    rows = torch.embedding(weight, input)
    if max_norm is None:
        return rows
    norm = torch.linalg.vector_norm(rows, norm_type, dim=-1, keepdim=True)
    return torch.where(norm > max_norm, rows * (max_norm / (norm + 1e-7)), rows)
