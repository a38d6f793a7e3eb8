"""Rounds a call up to a bucket, which has kernels and a CUDA graph of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bridge.runtime.bucket_files import Buckets
from bridge.runtime.plan import Plan, Shape
from bridge.runtime.ready import ReadyCalls, ReadyWork, Slot
from bridge.shapes import Sizes
from graph_fixes import formulas


class LoadedBuckets:
    def __init__(
        self,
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
        self.calls = ReadyCalls(slots, itemsizes, are_buckets=True, with_graphs=with_graphs)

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
