"""Runs plans on one GPU. A call borrows a lane, so any number of threads may call at once."""

from __future__ import annotations

import math
import queue
import sys
import threading
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver

from bridge.errors import CallError, RunError
from bridge.runtime import arrays, cuda
from bridge.runtime.bound import BoundCall
from bridge.runtime.bucket_files import Buckets, StoredWeight
from bridge.runtime.buckets import LoadedBuckets
from bridge.runtime.lane import Lane
from bridge.runtime.plan import Context, Plan, PlanBytes, PlanFile, Shape
from bridge.runtime.range_plans import RangePlans
from bridge.runtime.ready import ReadyCalls, ReadyWork, Slot
from bridge.runtime.weights import SharedWeights
from bridge.runtime.work import CLOSED, Work
from bridge.shapes import Profile, Sizes
from bridge.signature import Signature

# Each lane has scratch memory of its own, and further callers wait for one.
_MOST_LANES = 4
# TensorRT needs every address aligned to this.
_ALIGNMENT = 256


class TensorRTBackend:
    name = "tensorrt"

    def __init__(
        self,
        folder: Path,
        plans: Sequence[PlanFile],
        signature: Signature,
        profiles: Sequence[Profile],
        *,
        device: int = 0,
        max_graphs: int = 16,
        checked_files: Container[str] | None = None,
        buckets: Buckets | None = None,
        caches_kernels: bool = False,
    ) -> None:
        self.device = device
        self.lanes: list[Lane] = []
        self._max_graphs = max_graphs
        self._opt_shapes = [
            [opt for _, opt, _ in signature.input_ranges(profile).values()] for profile in profiles
        ]
        self._input_types = [arrays.numpy_dtype(spec.graph_dtype) for spec in signature.inputs]
        types = {spec.name: spec.graph_dtype for spec in signature.outputs}
        self._output_types = [
            arrays.numpy_dtype(types.get(name, "int64")) for name in signature.graph_outputs
        ]
        self._torch_types: list[Any] = []
        self._idle: queue.SimpleQueue[Lane | None] = queue.SimpleQueue()
        self._growing = threading.Lock()
        self._is_closed = False
        self._itemsizes = (
            [dtype.itemsize for dtype in self._input_types],
            [dtype.itemsize for dtype in self._output_types],
        )
        self._entry, self._signature, self._caches = plans[0], signature, caches_kernels
        self.buckets: LoadedBuckets | None = None
        self._pinned: ReadyCalls | None = None
        self._pins: dict[int, Slot] = {}
        # With no GPU the engine still exists, for its report; calling it is the error.
        self.gpu = cuda.device(device) if cuda.device_count() else None
        stored = [PlanBytes.read(folder, entry, checked_files) for entry in plans if self.gpu]
        self._weights = SharedWeights(self.gpu) if self.gpu else None
        # Now, since the bundle may be replaced before these plans are first used.
        self._own_weights = {name: each for plan in plans for name, each in plan.weights.items()}
        weights = self.weights(folder, self._own_weights)
        self._plans = RangePlans(
            stored, partial(_loaded, signature, self.gpu, caches_kernels, weights)
        )
        if self.gpu is not None:
            if buckets is None or not buckets.is_complete:
                self._plans.homes()
            self._ready_pins([index for index, each in enumerate(profiles) if each.volume == 1])
            self.use_buckets(folder, buckets, checked_files)

    @property
    def graph_count(self) -> int:
        """How many CUDA graphs are held at the moment."""
        calls = [replay.call for lane in self.lanes for replay in lane.replays.values()]
        calls += [slot.call for ready in self._ready() for slot in ready.slots if slot.call]
        return sum(call.graph is not None for call in calls)

    def use_buckets(
        self, folder: Path, buckets: Buckets | None, checked_files: Container[str] | None = None
    ) -> None:
        """In place of those that it has, before any call."""
        self.buckets = None
        if self._weights is not None:
            self._weights.keep_only(self._own_weights)
        if self.gpu is None or buckets is None or not buckets.plans:
            return
        weights = self.weights(folder, buckets.weights)

        def plan_of(file: str) -> Plan:
            stored = PlanBytes.read(folder, replace(self._entry, file=file), checked_files)
            return _loaded(self._signature, self.gpu, self._caches, weights, stored)

        with self.gpu:
            self.buckets = LoadedBuckets(
                buckets, plan_of, self._itemsizes, with_graphs=self._max_graphs > 0
            )

    def weights(self, folder: Path, named: Mapping[str, StoredWeight]) -> dict[str, cuda.Buffer]:
        """On the GPU, where they are shared with this engine's other plans."""
        return self._weights.on_gpu(folder, named) if self._weights else {}

    def _ready_pins(self, pinned: Sequence[int]) -> None:
        if self.gpu is not None and pinned and self._max_graphs:
            homes = self._plans.homes()
            self._pins = {index: Slot(*homes[index], self._opt_shapes[index]) for index in pinned}
            with self.gpu:
                self._pinned = ReadyCalls(list(self._pins.values()), self._itemsizes)

    def _ready(self) -> list[ReadyCalls]:
        return list(filter(None, [self._pinned, self.buckets.calls if self.buckets else None]))

    def compile_kernels(self) -> None:
        """Do now what TensorRT-RTX otherwise does in the first call on each profile."""
        homes = self._plans.homes().items()
        for plan, profile in (home for index, home in homes if index not in self._pins):
            with plan.gpu as gpu:
                stream, scratch = cuda.Stream(gpu), cuda.Buffer(gpu, plan.scratch_size)
                Context(plan, profile, scratch, stream.handle, specialise=False)
                cuda.check(driver.cuStreamSynchronize(stream.handle))

    def save_kernels(self, folder: Path) -> None:
        """Write the kernels compiled so far beside the plans, where loading looks for them."""
        plans = {plan for plan, _ in self._plans.loaded.values()}
        for plan in plans | {slot.plan for ready in self._ready() for slot in ready.slots}:
            if plan.kernel_cache is not None:
                (folder / plan.kernel_file).write_bytes(plan.keep_kernels())

    def forget_shapes(self) -> None:
        """The calls so far say nothing of which shapes will repeat."""
        for lane in self.lanes:
            lane.forget_shapes()

    def route(self, profile: int, sizes: Sizes, shapes: Sequence[Shape]) -> Work | ReadyWork:
        """The quickest way to run these shapes: as pinned, in a bucket, or as they are."""
        if (pin := self._pins.get(profile)) is not None and pin.call and self._pinned:
            return self._pinned.prepare(pin, shapes, pin.outputs)
        buckets = self.buckets
        if buckets and pin is None and (index := buckets.first_holding(sizes)) is not None:
            return buckets.prepare(index, sizes, shapes)
        return self.prepare(profile, shapes)

    def prepare(self, profile: int, shapes: Sequence[Shape]) -> Work:
        """To run these shapes as they are."""
        if self.gpu is None:
            raise RunError(
                "This machine has no NVIDIA GPU, so the TensorRT engine cannot run here.",
                'To run the same graph on the CPU, use bridge.load(folder, backend="onnxruntime").',
            )
        sizes = (math.prod(s) * t.itemsize for s, t in zip(shapes, self._input_types, strict=True))
        itemsizes = tuple(dtype.itemsize for dtype in self._output_types)
        is_opt = list(shapes) == self._opt_shapes[profile]
        if (home := self._plans.homes().get(profile)) is None:
            raise RunError(*CLOSED)
        return Work(*home, tuple(shapes), tuple(sizes), itemsizes, is_opt)

    def run(self, work: Work | ReadyWork, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with cuda.device(self.device):
            lane = self._borrow()
            try:
                return self._run_from_host(lane, work, inputs)
            finally:
                self._idle.put(lane)

    def run_on_gpu(self, work: Work | ReadyWork, inputs: Sequence[Any]) -> list[Any]:
        """Queue the call on torch's current stream, and return without waiting for it."""
        torch = sys.modules["torch"]
        device, types = inputs[0].device, self._torch_types or self._find_torch_types()
        stream = self._current_stream(self.device)
        inputs = [
            value
            if value.is_contiguous() and not value.data_ptr() % _ALIGNMENT and not value.is_neg()
            else value.detach().clone(memory_format=torch.contiguous_format)
            for value in inputs
        ]
        outputs: list[Any] = []

        def allocate(shapes: Sequence[Shape]) -> list[int]:
            outputs[:] = [
                torch.empty(s, dtype=t, device=device) for s, t in zip(shapes, types, strict=True)
            ]
            return [output.data_ptr() for output in outputs]

        addresses = [value.data_ptr() for value in inputs]
        with cuda.device(self.device):
            if isinstance(work, ReadyWork):
                work.calls.run(work, addresses, allocate, stream)
                return outputs
            lane = self._borrow()
            try:
                lane.run(work, addresses, allocate, stream)
            finally:
                self._idle.put(lane)
        return outputs

    def bind(self, work: Work, inputs: Sequence[Any], outputs: Sequence[Any]) -> BoundCall:
        plan = work.plan
        with plan.gpu as gpu:
            stream = cuda.Stream(gpu)
            context = Context(
                plan,
                work.profile,
                cuda.Buffer(gpu, plan.scratch_size),
                stream.handle,
                specialise=True,
            )
            cuda.check(driver.cuStreamSynchronize(stream.handle))
            wanted = list(
                zip(context.set_shapes(work.shapes), self._find_torch_types(), strict=True)
            )
            if [(tuple(value.shape), value.dtype) for value in outputs] != wanted:
                raise CallError(f"bind() needs outputs of these shapes and types: {wanted}.")
            tensors = [*inputs, *outputs]
            for name, value in zip([*plan.input_names, *plan.output_names], tensors, strict=True):
                if (
                    value.device != inputs[0].device
                    or not value.is_contiguous()
                    or value.data_ptr() % _ALIGNMENT
                ):
                    raise CallError(
                        f"bind() needs {name} on the engine's GPU, contiguous, "
                        f"and aligned to {_ALIGNMENT} bytes."
                    )
            spares = [cuda.Buffer(gpu, 0) if not value.data_ptr() else None for value in tensors]
            addresses = [
                s.address if s else v.data_ptr() for v, s in zip(tensors, spares, strict=True)
            ]
            return BoundCall(context, addresses, stream, (tensors, spares))

    def close(self) -> None:
        with self._growing:
            was_closed, self._is_closed = self._is_closed, True
        if was_closed or self.gpu is None:
            return
        with self.gpu:
            # Taking every lane waits for the calls that are under way.
            for _ in self.lanes:
                if lane := self._idle.get():
                    lane.wait()
            lane = None
            self.lanes.clear()
            for ready in self._ready():
                ready.close()
            self.buckets, self._pinned, self._pins, self._weights = None, None, {}, None
            self._plans.close()
        self._idle.put(None)

    def _borrow(self) -> Lane:
        try:
            lane = self._idle.get_nowait()
        except queue.Empty:
            lane = self._new_lane() or self._idle.get()
        if lane is None:
            self._idle.put(None)
            raise RunError(*CLOSED)
        return lane

    def _new_lane(self) -> Lane | None:
        with self._growing:
            if self._is_closed or self.gpu is None or len(self.lanes) >= _MOST_LANES:
                return None
            first = self.lanes[0] if self.lanes else None
            self.lanes.append(Lane(self.gpu, self._plans.scratch_size, self._max_graphs, first))
            return self.lanes[-1]

    @cached_property
    def _current_stream(self) -> Callable[[int], int]:
        """torch's public function builds an object, which takes as long as all our copies."""
        torch = sys.modules["torch"]
        quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        return quick or (lambda device: torch.cuda.current_stream(device).cuda_stream)

    def _find_torch_types(self) -> list[Any]:
        self._torch_types = [
            getattr(sys.modules["torch"], dtype.name) for dtype in self._output_types
        ]
        return self._torch_types

    def _run_from_host(
        self, lane: Lane, work: Work | ReadyWork, inputs: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        stream = lane.own_stream.handle
        lane.follow(stream)
        inputs = [np.asarray(array, order="C") for array in inputs]
        addresses = [lane.staging(slot, array.nbytes) for slot, array in enumerate(inputs)]
        for address, array in zip(addresses, inputs, strict=True):
            cuda.check(driver.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, stream))
        outputs: list[np.ndarray] = []
        staged: list[int] = []

        def allocate(shapes: Sequence[Shape]) -> list[int]:
            outputs[:] = map(np.empty, shapes, self._output_types)
            staged[:] = (lane.staging(i, a.nbytes) for i, a in enumerate(outputs, len(inputs)))
            return staged

        if isinstance(work, ReadyWork):
            work.calls.run(work, addresses, allocate, stream)
        else:
            lane.run(work, addresses, allocate, stream)
        for array, address in zip(outputs, staged, strict=True):
            cuda.check(driver.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, stream))
        cuda.check(driver.cuStreamSynchronize(stream))
        return outputs


def _loaded(
    signature: Signature,
    gpu: cuda.Device | None,
    caches: bool,
    weights: Mapping[str, cuda.Buffer],
    stored: PlanBytes,
) -> Plan:
    assert gpu is not None
    with gpu:
        return Plan(stored, signature, gpu, weights, caches=caches)
