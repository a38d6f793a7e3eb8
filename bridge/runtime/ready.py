"""Calls that were compiled and captured at load: the buckets, and the pinned profiles."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from cuda.bindings import driver

from bridge.errors import RunError
from bridge.runtime import cuda
from bridge.runtime.bound import BoundCall
from bridge.runtime.bucket_files import TRUE_SIZES
from bridge.runtime.copies import Copy
from bridge.runtime.plan import Context, Plan, Shape
from bridge.runtime.scratch import Scratch
from bridge.runtime.sized_by_data import has_unknown_size
from bridge.runtime.work import CLOSED, Allocate

# Room for the true sizes, of which there is one for each distinct size of an input's axis.
_COUNT_BYTES = 4096


@dataclass
class Slot:
    """One set of fixed shapes, and the profile of a plan that runs them."""

    plan: Plan
    profile: int
    inputs: Sequence[Shape]
    outputs: Sequence[Shape] = field(default_factory=list)
    # None for one that cannot be run ahead.
    call: BoundCall | None = None


class ReadyCalls:
    """They share their buffers and scratch memory, and so run strictly in order.

    Every caller uses the same ones. A launch takes microseconds, and none waits for the GPU.
    """

    def __init__(
        self,
        slots: Sequence[Slot],
        itemsizes: tuple[Sequence[int], Sequence[int]],
        *,
        are_buckets: bool = False,
        with_graphs: bool = True,
    ) -> None:
        """`itemsizes` are those of the inputs and of the outputs."""
        gpu = slots[0].plan.gpu
        self.slots, self._itemsizes = list(slots), itemsizes
        self._stream = cuda.Stream(gpu)
        self._scratch = Scratch(gpu, partial(max, [slot.plan.scratch_size for slot in slots]))
        self._counts, self._counted = cuda.Buffer(gpu, _COUNT_BYTES), b""
        contexts = self._contexts()
        self._inputs = _buffers(gpu, [slot.inputs for slot in slots], itemsizes[0])
        self._outputs = _buffers(gpu, [slot.outputs for slot in slots], itemsizes[1])
        others = {TRUE_SIZES: self._counts}
        self.fill_inputs(0)
        self._clear(self._counts, 0)
        addresses = [buffer.address for buffer in (*self._inputs, *self._outputs)]
        for slot, context in zip(slots, contexts, strict=True):
            # The first run is on zeros, with which a loop over values might never end.
            may_loop = not are_buckets and not context.can_capture(self._stream.handle)
            if not may_loop and not has_unknown_size(slot.outputs):
                context.set_other_inputs(others)
                slot.call = BoundCall(context, addresses, self._stream, others)
                slot.call.make_ready(with_graph=with_graphs)
        for plan in {slot.plan for slot in slots}:
            plan.cache_kernels()

    def prepare(
        self,
        slot: Slot,
        inputs: Sequence[Shape],
        outputs: Sequence[Shape],
        counts: Sequence[int] = (),
    ) -> ReadyWork:
        """For tensors of these true shapes."""
        return ReadyWork(
            self,
            slot,
            list(map(Copy, inputs, slot.inputs, self._itemsizes[0], self._inputs)),
            list(map(Copy, outputs, slot.outputs, self._itemsizes[1], self._outputs)),
            outputs,
            np.array(counts, np.int64).tobytes(),
        )

    def run(self, work: ReadyWork, inputs: Sequence[int], allocate: Allocate, stream: int) -> None:
        scratch = self._scratch
        with scratch.lock:
            if (call := work.slot.call) is None:
                raise RunError(*CLOSED)
            scratch.follow(stream)
            try:
                if (counts := work.counts) and counts != self._counted:
                    self._counted = b""
                    place = self._counts.pointer
                    cuda.check(driver.cuMemcpyHtoDAsync(place, counts, len(counts), stream))
                    self._counted = counts
                for copy, address in zip(work.inputs, inputs, strict=True):
                    copy.inward(address, stream)
                call.enqueue(stream)
                # After the launch, so that the GPU works meanwhile.
                for copy, address in zip(work.outputs, allocate(work.shapes), strict=True):
                    copy.outward(address, stream)
            finally:
                scratch.mark(stream)

    def fill_inputs(self, byte: int) -> None:
        """Sets what the next call finds in its padding, which no result may depend on."""
        with self._scratch.lock:
            self._scratch.wait()
            for buffer in self._inputs:
                self._clear(buffer, byte)

    def close(self) -> None:
        with self._scratch.lock:
            self._scratch.wait()
            for slot in self.slots:
                slot.call = None
            self.slots, self._inputs, self._outputs = [], [], []

    def _contexts(self) -> list[Context]:
        contexts = []
        for number, slot in enumerate(self.slots, 1):
            plan, stream = slot.plan, self._stream.handle
            announce_compiling(plan, number, len(self.slots))
            context = Context(plan, slot.profile, self._scratch.buffer, stream, specialise=True)
            slot.outputs = context.set_shapes(slot.inputs)
            contexts.append(context)
        return contexts

    def _clear(self, buffer: cuda.Buffer, byte: int) -> None:
        cuda.check(driver.cuMemsetD8Async(buffer.pointer, byte, buffer.size, self._stream.handle))
        cuda.check(driver.cuStreamSynchronize(self._stream.handle))


@dataclass(frozen=True, slots=True)
class ReadyWork:
    """One set of true shapes, and the slot that they are padded to."""

    calls: ReadyCalls
    slot: Slot
    inputs: Sequence[Copy]
    outputs: Sequence[Copy]
    # Of the outputs.
    shapes: Sequence[Shape]
    counts: bytes


def announce_compiling(plan: Plan, number: int, count: int) -> None:
    if plan.lacks_kernels:
        print(f"onnx-bridge: compiling for {plan.gpu.name}, {number} of {count}", file=sys.stderr)


def _buffers(
    gpu: cuda.Device, shapes: Sequence[Sequence[Shape]], itemsizes: Sequence[int]
) -> list[cuda.Buffer]:
    """For each tensor, as large as any slot needs it."""
    by_tensor = zip(*shapes, strict=True)
    return [
        cuda.Buffer(gpu, max(0, *map(math.prod, own)) * size)
        for own, size in zip(by_tensor, itemsizes, strict=True)
    ]
