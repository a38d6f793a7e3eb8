"""The example's values at other sizes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

# A float tensor with no more distinct values than this is taken for a mask, and copied exactly.
_MASK_VALUES = 2


def resize(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Cut or tiled, so that ids and masks stay valid."""
    if array.size == 0:
        return np.zeros(shape, array.dtype)
    is_data = (
        array.dtype.kind not in "biu" and len(np.unique(array.reshape(-1)[:4096])) > _MASK_VALUES
    )
    if array.ndim == 1 and array.dtype.kind in "iu" and shape[0] > len(array):
        # Offsets and sorted lengths must stay in order, which PyTorch does not always check.
        steps = np.diff(array.astype(np.int64))
        if (steps >= 0).all() or (steps <= 0).all():
            return array[np.arange(shape[0]) * len(array) // shape[0]]
    random = np.random.default_rng(0)
    for axis, size in enumerate(shape):
        tile, position = np.divmod(np.arange(size), array.shape[axis])
        if size != array.shape[axis]:
            array = array.take(position, axis)
        if is_data and tile.any():
            # Equal copies would hide an engine that mixes up rows. Shrinking keeps values in range.
            factors = np.append(1, random.uniform(0.75, 1, tile.max())).astype(np.float32)[tile]
            array = (array * factors.reshape(-1, *[1] * (array.ndim - axis - 1))).astype(
                array.dtype
            )
    return array
