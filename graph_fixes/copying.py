"""Copies a transposed weight several times as fast as NumPy, which goes a whole row at a time."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np

# So many rows of the original stay in the processor's cache while they are read across.
_COLUMNS = 16
_FEW_ROWS = 256
# Each thread takes so many entries or more.
_SHARE, _MOST_THREADS = 2**20, 4


def copy_into(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    is_across = source.ndim > 1 and source.strides[-1] > source.itemsize
    if not is_across or source.size < _FEW_ROWS * source.shape[-1]:
        target[...] = source
        return target

    def copy_columns(starts: np.ndarray) -> None:
        for start in starts:
            target[..., start : start + _COLUMNS] = source[..., start : start + _COLUMNS]

    threads = min(source.size // _SHARE + 1, _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(copy_columns, np.array_split(range(0, source.shape[-1], _COLUMNS), threads)))
    return target


def contiguous(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous else copy_into(np.empty_like(array, order="C"), array)
