"""transformers' `sdpa` attention with no branch on a size, so that one trace serves them all."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


@contextlib.contextmanager
def plain_attention() -> Iterator[None]:
    """Another thread's model may meet it meanwhile, and computes the same with it."""
    if ALL_ATTENTION_FUNCTIONS["sdpa"] is not sdpa_attention_forward:
        yield
        return
    ALL_ATTENTION_FUNCTIONS["sdpa"] = _attend
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Grouped keys stay as they are, where transformers would repeat them for each head."""
    mask, is_causal = attention_mask, others.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if (mask is None and is_causal) or others.get("softcap") is not None:
        return sdpa_attention_forward(module, query, key, value, mask, dropout, scaling, **others)
    if (bias := others.get("position_bias")) is not None:
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, bias, torch.finfo(bias.dtype).min)
        else:
            mask = bias if mask is None else bias + mask
    elif mask is not None and mask.dtype == torch.bool and is_fake(query):
        # Only padding attends to nothing. Zeroing its rows would take a reduction over the window.
        mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min / 2)
    is_grouped = query.shape[1] != key.shape[1]
    heads = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, dropout, scale=scaling, enable_gqa=is_grouped
    )
    return heads.transpose(1, 2).contiguous(), None
