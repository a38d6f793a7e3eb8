"""Keeps a model's weights in a mapped file, and gives back the memory that reading them took."""

from __future__ import annotations

import mmap
from collections.abc import Hashable, Iterable

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes.model import Model


def release_pages(model: Model) -> None:
    """The weights stay valid: a later read finds them in the file again."""
    for weight in _weights(model):
        owner = weight.values
        while getattr(owner, "base", None) is not None:
            owner = owner.base
        # A writable mapping could hold changes that the file lacks.
        if isinstance(owner, memoryview) and owner.readonly and isinstance(owner.obj, mmap.mmap):
            owner.obj.madvise(mmap.MADV_DONTNEED)


def share_file(saved: Model, loaded: Model, others: Iterable[Model]) -> None:
    """`others` read from `loaded`'s file the weights that they have in common with `saved`."""
    stored = {weight.name: weight.values for weight in _weights(loaded)}
    mapped = {}
    for weight in (weight for weight in _weights(saved) if weight.name in stored):
        mapped[_identity(weight.values)] = stored[weight.name]
        mapped[_identity(weight.values.T)] = stored[weight.name].T
    for weight in (weight for model in others for weight in _weights(model)):
        weight.values = mapped.get(_identity(weight.values), weight.values)


def _weights(model: Model) -> list[gs.Constant]:
    tensors = (tensor for graph in model.graphs() for tensor in graph.tensors().values())
    return [tensor for tensor in tensors if isinstance(tensor, gs.Constant)]


def _identity(values: np.ndarray) -> Hashable:
    return values.ctypes.data, values.shape, values.strides, values.dtype
