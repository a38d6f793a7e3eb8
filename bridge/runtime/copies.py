"""Copies between a caller's dense tensor and the corner of a buffer that has more room."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from cuda.bindings import driver

from bridge.runtime import cuda

# One copy of the driver's covers bytes, rows and slices.
_LEVELS = 3


def levels(shape: Sequence[int], room: Sequence[int], itemsize: int) -> list[tuple[int, int]]:
    """(entries, room) from the bytes outwards, with axes joined wherever no gap lies between."""
    found = [(itemsize, itemsize)]
    for size, most in zip(reversed(shape), reversed(room), strict=True):
        entries, held = found[-1]
        if entries == held or size == 1:
            found[-1] = entries * size, held * most
        else:
            found.append((size, most))
    return found


class Copy:
    """Worked out once for a shape. One thread at a time may use it."""

    def __init__(
        self, shape: Sequence[int], room: Sequence[int], itemsize: int, buffer: cuda.Buffer
    ) -> None:
        self._buffer, self._bytes = buffer, math.prod(shape) * itemsize
        found = levels(shape, room, itemsize) if self._bytes else []
        self._levels = [*found, (1, 1)][:_LEVELS] if len(found) > 1 else None
        self._plan: driver.CUDA_MEMCPY3D | None = None
        # Where each block of three levels starts: in the tensor, and in the buffer.
        self._blocks = [
            tuple(_offset(place, [level[side] for level in found]) for side in (0, 1))
            for place in itertools.product(*(range(entries) for entries, _ in found[_LEVELS:]))
        ]

    def inward(self, tensor: int, stream: int) -> None:
        if self._levels is None:
            cuda.check(driver.cuMemcpyDtoDAsync(self._buffer.pointer, tensor, self._bytes, stream))
            return
        plan = self._plan or self._planned(source=0)
        for dense, roomy in self._blocks:
            plan.srcDevice, plan.dstDevice = tensor + dense, self._buffer.address + roomy
            cuda.check(driver.cuMemcpy3DAsync(plan, stream))

    def outward(self, tensor: int, stream: int) -> None:
        if self._levels is None:
            cuda.check(driver.cuMemcpyDtoDAsync(tensor, self._buffer.pointer, self._bytes, stream))
            return
        plan = self._plan or self._planned(source=1)
        for dense, roomy in self._blocks:
            plan.srcDevice, plan.dstDevice = self._buffer.address + roomy, tensor + dense
            cuda.check(driver.cuMemcpy3DAsync(plan, stream))

    def _planned(self, source: int) -> driver.CUDA_MEMCPY3D:
        assert self._levels is not None
        width, rows, slices = self._levels
        plan = self._plan = driver.CUDA_MEMCPY3D()
        plan.srcMemoryType = plan.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        plan.WidthInBytes, plan.Height, plan.Depth = width[0], rows[0], slices[0]
        plan.srcPitch, plan.srcHeight = width[source], rows[source]
        plan.dstPitch, plan.dstHeight = width[1 - source], rows[1 - source]
        return plan


def _offset(place: Sequence[int], sizes: Sequence[int]) -> int:
    return sum(index * math.prod(sizes[:level]) for level, index in enumerate(place, _LEVELS))
