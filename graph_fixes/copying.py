"""Copies a transposed weight several times as fast as NumPy, which goes a whole row at a time."""

from __future__ import annotations

import numpy as np

# So many rows of the original stay in the processor's cache while they are read across.
_COLUMNS = 16
_FEW_ROWS = 256


def copy_into(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    is_across = source.ndim > 1 and source.strides[-1] > source.itemsize
    if not is_across or source.size < _FEW_ROWS * source.shape[-1]:
        target[...] = source
        return target
    for start in range(0, source.shape[-1], _COLUMNS):
        target[..., start : start + _COLUMNS] = source[..., start : start + _COLUMNS]
    return target


def contiguous(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous else copy_into(np.empty_like(array, order="C"), array)
