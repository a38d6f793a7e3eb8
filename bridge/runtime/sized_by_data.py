"""Outputs whose size only the run shows, for a library that has such sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

from bridge.runtime import cuda
from bridge.runtime.plan import Context, Shape
from bridge.runtime.work import Allocate, Work


def has_unknown_size(shapes: Sequence[Shape]) -> bool:
    return any(-1 in shape for shape in shapes)


def run(
    context: Context, work: Work, inputs: Sequence[int], allocate: Allocate, stream: int
) -> None:
    """TensorRT asks for memory as it learns the sizes, and the caller's outputs are copies."""
    plan, names = work.plan, work.plan.output_names
    buffers: dict[str, cuda.Buffer] = {}
    shapes = dict(zip(names, context.set_shapes(work.shapes), strict=True))
    base: Any = plan.library.api.IOutputAllocator

    class Allocator(base):
        def reallocate_output_async(self, name: str, _: int, size: int, *__: int) -> int:
            buffers[name] = cuda.Buffer(plan.gpu, size)
            return buffers[name].address

        def notify_shape(self, name: str, shape: Sequence[int]) -> None:
            shapes[name] = tuple(shape)

    allocator = Allocator()
    with plan.library.lock:
        for name in names:
            context.native.set_output_allocator(name, allocator)
        context.set_addresses(inputs)
        context.enqueue(stream)
    found = [shapes[name] for name in names]
    for name, address, size in zip(names, allocate(found), work.output_bytes(found), strict=True):
        if size:
            cuda.check(driver.cuMemcpyDtoDAsync(address, buffers[name].pointer, size, stream))
    cuda.check(driver.cuStreamSynchronize(stream))
