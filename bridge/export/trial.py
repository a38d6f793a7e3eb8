"""Runs the model eagerly, to tell its own failures from those of tracing."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch

from bridge.export.call import ExampleCall
from bridge.export.scope import borrowed


def eager_error(
    module: torch.nn.Module, call: ExampleCall, shapes: Sequence[Sequence[int]] | None = None
) -> Exception | None:
    """What the model raises on the example, or on the example cut and tiled to `shapes`."""
    tensors = [tensor.detach().clone() for tensor in call.tensors.values()]
    if shapes is not None:
        tensors = [_resized(tensor, shape) for tensor, shape in zip(tensors, shapes, strict=True)]
        if any(tensor.is_cuda for tensor in tensors):
            # On the GPU, an index out of range ends the process's use of CUDA.
            module, tensors = copy.deepcopy(module).cpu(), [tensor.cpu() for tensor in tensors]
    args, kwargs = call.with_tensors(tensors)
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    try:
        with borrowed(module):
            torch.func.functional_call(module, buffers, tuple(args), kwargs)
    except Exception as error:
        return error
    return None


def _resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    if not tensor.numel():
        return tensor.new_zeros(shape)
    for axis, size in enumerate(shape):
        places = torch.arange(size, device=tensor.device) % tensor.shape[axis]
        tensor = tensor.index_select(axis, places)
    return tensor
