"""Rounds a call up to a bucket, which has kernels and a CUDA graph of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from cuda.bindings import driver

from bridge.runtime import arrays, cuda
from bridge.runtime.bucket_files import Buckets, StoredWeight
from bridge.runtime.plan import Plan, Shape
from bridge.runtime.ready import ReadyCalls, ReadyWork, Slot
from bridge.shapes import Sizes
from graph_fixes import formulas
from graph_fixes.copying import copy_into


class LoadedBuckets:
    def __init__(
        self,
        folder: Path,
        stored: Buckets,
        plan_of: Callable[[str], Plan],
        itemsizes: tuple[Sequence[int], Sequence[int]],
        *,
        with_graphs: bool,
    ) -> None:
        self.files = stored.plans
        slots = []
        for plan in (plan_of(bucket.file) for bucket in self.files):
            shapes = [tuple(plan.engine.get_tensor_shape(name)) for name in plan.input_names]
            slots.append(Slot(plan, 0, shapes))
        gpu = slots[0].plan.gpu
        weights = {name: uploaded(folder, each, gpu) for name, each in stored.weights.items()}
        self.calls = ReadyCalls(slots, itemsizes, weights, with_graphs=with_graphs)

    def first_holding(self, sizes: Sizes) -> int | None:
        return next((index for index, file in enumerate(self.files) if file.holds(sizes)), None)

    def prepare(self, index: int, sizes: Sizes, shapes: Sequence[Shape]) -> ReadyWork:
        bucket = self.files[index]
        outputs = [true_values(dims, sizes) for dims in bucket.outputs]
        counts = true_values(bucket.counts, sizes)
        return self.calls.prepare(self.calls.slots[index], shapes, outputs, counts)


def true_values(dims: Sequence[formulas.Formula], sizes: Sizes) -> Shape:
    """Most are a number or a name, and a new shape should not wait for NumPy."""
    return tuple(
        dim
        if isinstance(dim, int)
        else sizes.get(dim) or max(int(formulas.value_of(formulas.parse(dim), sizes)), 0)
        for dim in dims
    )


def laid_out(folder: Path, weight: StoredWeight) -> np.ndarray:
    """As plain integers, which NumPy transposes fastest."""
    bits = f"u{arrays.numpy_dtype(weight.dtype).itemsize}"
    stored = np.memmap(folder / weight.file, bits, "r", weight.offset, weight.shape)
    ordered = stored.transpose(weight.order)
    values = np.zeros((*ordered.shape[:-1], ordered.shape[-1] + weight.spare), bits)
    copy_into(values[..., : ordered.shape[-1]], ordered)
    return values


def uploaded(folder: Path, weight: StoredWeight, gpu: cuda.Device) -> cuda.Buffer:
    values = laid_out(folder, weight)
    buffer = cuda.Buffer(gpu, values.nbytes)
    cuda.check(driver.cuMemcpyHtoD(buffer.pointer, values.ctypes.data, values.nbytes))
    # The copy may still be under way, and our streams do not wait for the default one.
    cuda.check(driver.cuStreamSynchronize(0))
    return buffer
