"""scaled_dot_product_attention as ONNX's Attention, which TensorRT fuses, for any mask."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bridge.export.operators.rules import UnsupportedError

_FUSED_OPSET = 23


def attention(
    opset: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise UnsupportedError(
            "Attention with dropout draws random numbers, so no engine could be checked against "
            "the model.",
            "give it dropout_p=0 unless self.training.",
        )
    mask = attn_mask
    can_fuse = opset >= _FUSED_OPSET and _can_fuse(query, key, value, scale)
    # TensorRT aligns a causal mask differently where there are more keys than queries.
    is_square = statically_known_true(query.shape[-2] == key.shape[-2])
    if is_causal and not (can_fuse and is_square and mask is None):
        rows, columns = (torch.arange(t.shape[-2], device=query.device) for t in (query, key))
        causal, is_causal = columns <= rows[:, None], False
        mask = (
            causal
            if mask is None
            else mask & causal
            if mask.dtype == torch.bool
            else mask.masked_fill(~causal, -math.inf)
        )
    if can_fuse:
        result = _fused(query, key, value, mask, is_causal, scale)
    else:
        result = _spelled_out(query, key, value, mask, scale, enable_gqa)
    if attn_mask is None or mask is None:
        return result
    # PyTorch gives zeros for a row that may attend to nothing; softmax gives NaN or an average.
    allowed = mask if mask.dtype == torch.bool else mask != -math.inf
    return torch.where(allowed.any(dim=-1, keepdim=True), result, 0.0)


def _can_fuse(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> bool:
    if not query.dim() == key.dim() == value.dim() == 4 or not isinstance(scale, float | None):
        return False
    fixed = (query.shape[1], key.shape[1], value.shape[1], query.shape[3], value.shape[3])
    if not all(isinstance(size, int) for size in fixed) or (scale is not None and scale <= 0):
        return False
    same_batch = all(statically_known_true(query.shape[0] == t.shape[0]) for t in (key, value))
    return same_batch and key.shape[1] == value.shape[1] and query.shape[1] % key.shape[1] == 0


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    inputs = [query, key, value]
    if mask is not None:
        mask = mask.reshape((1,) * (4 - mask.dim()) + tuple(mask.shape))
        # onnxruntime does not broadcast a mask's last two axes.
        mask = mask.expand(-1, -1, query.shape[2], key.shape[2])
        inputs.append(mask if mask.dtype == torch.bool else mask.to(query.dtype))
    attributes = {"is_causal": int(is_causal), "scale": scale or query.shape[3] ** -0.5}
    shape = [*query.shape[:3], value.shape[3]]
    return torch.onnx.ops.symbolic(
        "Attention", inputs, attributes, dtype=query.dtype, shape=shape
    ).to(query.device)


def _spelled_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if enable_gqa:
        key, value = (
            t.repeat_interleave(query.shape[-3] // t.shape[-3], dim=-3) for t in (key, value)
        )
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    if mask is not None:
        scores = (
            scores.masked_fill(~mask, -math.inf)
            if mask.dtype == torch.bool
            else scores + mask.to(scores.dtype)
        )
    return scores.softmax(dim=-1) @ value
