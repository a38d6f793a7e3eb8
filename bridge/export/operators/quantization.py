"""Fake quantization, as ONNX's QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bridge.export.operators.axes import along
from bridge.export.operators.rules import Rules, aten

RULES = Rules()


def _rounded(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int) -> Tensor:
    """PyTorch multiplies by the inverse where ONNX divides, which tips some roundings."""
    levels = torch.round(x.float() * (1 / scale)) + zero
    return (levels.clamp(low, high) - zero) * scale


def _marked(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, **attrs: Any) -> Tensor:
    """Values that are on the grid already, through the pair of nodes that TensorRT looks for."""
    dtype = torch.int8 if low < 0 else torch.uint8
    if low < torch.iinfo(dtype).min or high > torch.iinfo(dtype).max:
        return x
    device, settings = x.device, [scale, zero.to(dtype)]
    for op, result in (("QuantizeLinear", dtype), ("DequantizeLinear", torch.float32)):
        x = torch.onnx.ops.symbolic(op, [x, *settings], attrs, dtype=result, shape=x.shape)
    return x.to(device)


@RULES.intercepts("torch.fake_quantize_per_tensor_affine")
@RULES.intercepts(
    aten.fake_quantize_per_tensor_affine.default,
    aten.fake_quantize_per_tensor_affine.tensor_qparams,
)
def per_tensor(
    input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Tensor:
    scale, zero = (
        value.float().reshape(())
        if isinstance(value, Tensor)
        else input.new_full((), value, dtype=torch.float32)
        for value in (scale, zero_point)
    )
    settings = scale, zero, quant_min, quant_max
    return _marked(_rounded(input, *settings), *settings).to(input.dtype)


@RULES.intercepts("torch.fake_quantize_per_channel_affine")
@RULES.intercepts(aten.fake_quantize_per_channel_affine.default)
def per_channel(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    if zero_point.is_floating_point():  # Such a grid does not pass through zero.
        return NotImplemented
    scale, zero = scale.float(), zero_point.float()
    steps, offsets = (along(vector, axis % input.dim(), input.dim()) for vector in (scale, zero))
    rounded = _rounded(input, steps, offsets, quant_min, quant_max)
    return _marked(rounded, scale, zero, quant_min, quant_max, axis=axis).to(input.dtype)
