"""Runs the model eagerly, to tell its own failures from those of tracing."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from bridge.export.call import ExampleCall
from bridge.export.resizing import resize
from bridge.export.scope import borrowed
from bridge.runtime import arrays


def eager_error(
    module: torch.nn.Module,
    call: ExampleCall,
    shapes: Sequence[Sequence[int]] | None = None,
    around: AbstractContextManager[Any] | None = None,
) -> Exception | None:
    """What the model raises on the example, or on the example cut and tiled to `shapes`."""
    tensors = [tensor.detach().clone() for tensor in call.tensors.values()]
    if shapes is not None:
        if any(tensor.is_cuda for tensor in tensors):
            # On the GPU, an index out of range ends the process's use of CUDA.
            module = copy.deepcopy(module).cpu()
        pairs = zip(map(arrays.to_numpy, tensors), shapes, strict=True)
        tensors = [arrays.to_torch(resize(array, shape)) for array, shape in pairs]
    args, kwargs = call.with_tensors(tensors)
    try:
        with borrowed(module), call.ports.supplied(module, tensors), around or nullcontext():
            buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
            torch.func.functional_call(module, buffers, tuple(args), kwargs)
    except Exception as error:
        return error
    return None
