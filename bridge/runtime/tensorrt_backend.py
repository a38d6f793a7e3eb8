"""Runs plans on one GPU. A call borrows a lane, so any number of threads may call at once."""

from __future__ import annotations

import math
import queue
import sys
import threading
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver

from bridge.errors import CallError, RunError
from bridge.runtime import arrays, cuda
from bridge.runtime.bound import BoundCall
from bridge.runtime.lane import Lane
from bridge.runtime.plan import Context, Plan, PlanFile, Shape
from bridge.runtime.work import Work
from bridge.shapes import Profile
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
        # Engine profile -> the plan that holds it, and its index there.
        self._homes: dict[int, tuple[Plan, int]] = {}
        # With no GPU the engine still exists, for its report; calling it is the error.
        self.gpu = cuda.device(device) if cuda.device_count() else None
        if self.gpu is not None:
            with self.gpu:
                for entry in plans:
                    plan = Plan(folder, entry, signature, self.gpu, checked_files)
                    self._homes.update({p: (plan, own) for own, p in enumerate(entry.profiles)})

    @property
    def graph_count(self) -> int:
        """How many CUDA graphs are held at the moment."""
        return sum(r.call.graph is not None for lane in self.lanes for r in lane.replays.values())

    def compile_kernels(self) -> None:
        """Do now what TensorRT-RTX otherwise does in the first call on each profile."""
        for plan, profile in self._homes.values():
            with plan.gpu as gpu:
                stream, scratch = cuda.Stream(gpu), cuda.Buffer(gpu, plan.scratch_size)
                Context(plan, profile, scratch, stream.handle, specialise=False)
                cuda.check(driver.cuStreamSynchronize(stream.handle))

    def save_kernels(self, folder: Path) -> None:
        """Write the kernels compiled so far beside the plans, where loading looks for them."""
        for plan in {plan for plan, _ in self._homes.values()}:
            if plan.kernel_cache is not None:
                (folder / plan.kernel_file).write_bytes(plan.keep_kernels())

    def forget_shapes(self) -> None:
        """The calls so far say nothing of which shapes will repeat."""
        for lane in self.lanes:
            lane.forget_shapes()

    def prepare(self, profile: int, shapes: Sequence[Shape]) -> Work:
        if self.gpu is None:
            raise RunError(
                "This machine has no NVIDIA GPU, so the TensorRT engine cannot run here.",
                'To run the same graph on the CPU, use bridge.load(folder, backend="onnxruntime").',
            )
        sizes = (math.prod(s) * t.itemsize for s, t in zip(shapes, self._input_types, strict=True))
        itemsizes = tuple(dtype.itemsize for dtype in self._output_types)
        is_opt = list(shapes) == self._opt_shapes[profile]
        return Work(*self._homes[profile], tuple(shapes), tuple(sizes), itemsizes, is_opt)

    def run(self, work: Work, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with work.plan.gpu:
            lane = self._borrow()
            try:
                return self._run_from_host(lane, work, inputs)
            finally:
                self._idle.put(lane)

    def run_on_gpu(self, work: Work, inputs: Sequence[Any]) -> list[Any]:
        """Queue the call on torch's current stream, and return without waiting for it."""
        torch = sys.modules["torch"]
        device, types = inputs[0].device, self._torch_types or self._find_torch_types()
        # torch.cuda.current_stream() builds an object, which takes as long as all our copies.
        stream = torch._C._cuda_getCurrentRawStream(self.device)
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

        with work.plan.gpu:
            lane = self._borrow()
            try:
                lane.run(work, [value.data_ptr() for value in inputs], allocate, stream)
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
            self._homes.clear()
        self._idle.put(None)

    def _borrow(self) -> Lane:
        try:
            lane = self._idle.get_nowait()
        except queue.Empty:
            lane = self._new_lane() or self._idle.get()
        if lane is None:
            self._idle.put(None)
            raise RunError("The engine is closed.", "Load the bundle again with bridge.load.")
        return lane

    def _new_lane(self) -> Lane | None:
        with self._growing:
            if self._is_closed or self.gpu is None or len(self.lanes) >= _MOST_LANES:
                return None
            scratch_size = max(plan.scratch_size for plan, _ in self._homes.values())
            first = self.lanes[0] if self.lanes else None
            self.lanes.append(Lane(self.gpu, scratch_size, self._max_graphs, first))
            return self.lanes[-1]

    def _find_torch_types(self) -> list[Any]:
        self._torch_types = [
            getattr(sys.modules["torch"], dtype.name) for dtype in self._output_types
        ]
        return self._torch_types

    def _run_from_host(
        self, lane: Lane, work: Work, inputs: Sequence[np.ndarray]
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

        lane.run(work, addresses, allocate, stream)
        for array, address in zip(outputs, staged, strict=True):
            cuda.check(driver.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, stream))
        cuda.check(driver.cuStreamSynchronize(stream))
        return outputs
