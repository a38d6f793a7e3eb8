"""Keeps a model's weights in a mapped file, and gives back the memory that reading them took."""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes.model import Model

# By the address of each array that `joined` has made: its parts, which keep their addresses so.
_PARTS: dict[int, Sequence[np.ndarray]] = {}


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """One below another. `share_file` finds the parts again in what is stored of the result."""
    whole = np.concatenate(parts)
    _PARTS[whole.ctypes.data] = parts
    weakref.finalize(whole, _PARTS.pop, whole.ctypes.data, None)
    return whole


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
        for own, in_file in _with_parts(weight.values, stored[weight.name]):
            mapped[_identity(own)], mapped[_identity(own.T)] = in_file, in_file.T
    for weight in (weight for model in others for weight in _weights(model)):
        weight.values = mapped.get(_identity(weight.values), weight.values)


def _with_parts(own: np.ndarray, in_file: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    pairs, parts = [(own, in_file)], _PARTS.get(own.ctypes.data, ())
    whole, stored = (own, in_file) if own.flags.c_contiguous else (own.T, in_file.T)
    if parts and whole.shape == (sum(map(len, parts)), *parts[0].shape[1:]):
        pairs += zip(parts, np.split(stored, np.cumsum(list(map(len, parts[:-1])))), strict=True)
    return pairs


def _weights(model: Model) -> list[gs.Constant]:
    tensors = (tensor for graph in model.graphs() for tensor in graph.tensors().values())
    return [tensor for tensor in tensors if isinstance(tensor, gs.Constant)]


def _identity(values: np.ndarray) -> Hashable:
    return values.ctypes.data, values.shape, values.strides, values.dtype
