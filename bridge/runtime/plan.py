"""A TensorRT plan on a GPU, and the contexts that run it."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bridge import trt
from bridge.errors import BundleError, CallError, RunError
from bridge.runtime import cuda, kernel_store
from bridge.runtime.bucket_files import StoredWeight, weights_from_json
from bridge.signature import Signature
from bridge.trt.gpus import OutOfMemoryError

Shape = tuple[int, ...]

_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|failed to allocate", re.IGNORECASE)
_MISSING_KERNEL = "Compatible cubin or ptx module"
_FOR_THIS_GPU = "Make a plan for this GPU with `onnx-bridge rebuild BUNDLE --target-gpu current`."


class TensorRTError(RunError):
    """TensorRT failed for a reason that lies neither in the call nor in the GPU's memory."""


class MissingKernelError(TensorRTError):
    """The plan has a kernel that was built for other GPUs alone."""


@dataclass(frozen=True)
class PlanFile:
    # Relative to the bundle.
    file: str
    # The module that built it, which must also load it.
    library: str
    version: str
    # The engine's profiles that it holds, by index, in the plan's own order.
    profiles: tuple[int, ...]
    # Those that it does not hold but takes as inputs, by the input's name.
    weights: Mapping[str, StoredWeight] = field(default_factory=dict, hash=False)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> PlanFile:
        weights = weights_from_json(data.get("weights", {}))
        return cls(**{**data, "profiles": tuple(data["profiles"]), "weights": weights})

    @property
    def kernel_file(self) -> str:
        return f"{self.file}.kernels"

    def read_kernels(self, folder: Path, checked_files: Container[str] | None = None) -> bytes:
        """Kernels are executable code, so a file that no checksum covers is left unread."""
        is_trusted = checked_files is None or self.kernel_file in checked_files
        stored = folder / self.kernel_file
        return stored.read_bytes() if is_trusted and stored.exists() else b""


@dataclass(frozen=True)
class PlanBytes:
    entry: PlanFile
    plan: bytes
    kernels: bytes

    @classmethod
    def read(cls, folder: Path, entry: PlanFile, checked_files: Container[str] | None) -> PlanBytes:
        plan = (folder / entry.file).read_bytes()
        return cls(entry, plan, entry.read_kernels(folder, checked_files))


class Plan:
    def __init__(
        self,
        stored: PlanBytes,
        signature: Signature,
        gpu: cuda.Device,
        weights: Mapping[str, cuda.Buffer],
        *,
        caches: bool = False,
    ) -> None:
        """With `caches`, kernels that the bundle lacks for this GPU live in the user's cache."""
        entry = stored.entry
        self.library = trt.library(entry.library)
        self.gpu = gpu
        with self.library.lock:
            self.engine = self.library.runtime.deserialize_cuda_engine(stored.plan)
            if self.engine is None:
                error = self.failure(f"load {entry.file} on {gpu.name}")
                raise error if isinstance(error, OutOfMemoryError) else BundleError(error.cause)
        self.weights = {name: weights[name] for name in self.engine if name in weights}
        self.kernel_file = entry.kernel_file
        self._kept_kernels, self._cached_at = stored.kernels, None
        self.lacks_kernels = False
        self.restore_kernels()
        if self.lacks_kernels and caches:
            self._cached_at = kernel_store.place_of(stored.plan, gpu.name)
            self._kept_kernels = kernel_store.fetch(self._cached_at)
            self.restore_kernels()
        self.detour = cuda.Detour(gpu)
        self.scratch_size = self.library.scratch_size(self.engine)
        self.input_names = [spec.name for spec in signature.inputs]
        self.output_names = signature.graph_outputs
        # Further outputs, each with the number of the input in whose memory it lies.
        self.in_place = {
            output: self.input_names.index(own)
            for output, own in self.library.outputs_in_place(self.engine).items()
        }

    def keep_kernels(self) -> bytes:
        """The kernels compiled so far, which `restore_kernels` will go back to."""
        with self.library.lock, self.gpu:  # The kernels are marked with the current GPU.
            self._kept_kernels = self.kernel_cache.serialize()
        return self._kept_kernels

    def cache_kernels(self) -> None:
        if self.lacks_kernels and self._cached_at is not None:
            kernel_store.put(self._cached_at, self.keep_kernels())

    def restore_kernels(self) -> None:
        """New contexts get a new kernel cache, with nothing that a failed one left behind."""
        self.kernel_cache, is_filled = self._cache_of(self._kept_kernels)
        self.lacks_kernels = self.kernel_cache is not None and not is_filled

    def copy_of_kernels(self, cache: Any) -> Any:
        with self.library.lock:
            return None if cache is None else self._cache_of(cache.serialize())[0]

    def _cache_of(self, kernels: bytes) -> tuple[Any, bool]:
        with self.library.lock:
            cache = self.library.create_kernel_cache(self.engine)
            # Kernels for another GPU or driver are refused, and compiled anew.
            is_filled = cache is not None and bool(kernels) and cache.deserialize(kernels)
            self.library.take_errors()
        return cache, is_filled

    def failure(self, doing: str, kind: type[RunError] = TensorRTError) -> RunError:
        cause = " ".join([f"TensorRT could not {doing}.", *self.library.take_errors()[:1]])
        if _MISSING_KERNEL in cause:
            return MissingKernelError(cause, _FOR_THIS_GPU)
        return OutOfMemoryError(cause) if _OUT_OF_MEMORY.search(cause) else kind(cause)


class Context:
    """One execution context on one profile. One thread at a time may use it."""

    def __init__(
        self,
        plan: Plan,
        profile: int,
        scratch: cuda.Buffer,
        stream: int,
        *,
        specialise: bool,
        kernels: Any = None,
    ) -> None:
        """`kernels` is a kernel cache to use in place of the plan's."""
        self.plan = plan
        self._scratch = scratch
        self._lock = plan.library.lock
        self._names = [*plan.input_names, *plan.output_names, *plan.in_place]
        self._input_shapes: Sequence[Shape] | None = None
        self._output_shapes: list[Shape] = []
        self.shape_changes = 0
        with self._lock:
            self.native, self._outliving = plan.library.create_context(
                plan.engine, kernels or plan.kernel_cache, specialise=specialise
            )
            if self.native is None:
                raise plan.failure(f"prepare the engine on {plan.gpu.name}")
            if profile:
                self.native.set_optimization_profile_async(profile, stream)
            plan.library.set_scratch(self.native, scratch.address, scratch.size)
        self.set_other_inputs(plan.weights)

    def set_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        """Returns the shapes of the outputs, with -1 for a size that depends on the data."""
        if shapes == self._input_shapes:
            return self._output_shapes
        self._input_shapes = None
        self.shape_changes += 1
        with self._lock:
            accepted = all(map(self.native.set_input_shape, self.plan.input_names, shapes))
            found = [self.native.get_tensor_shape(name) for name in self.plan.output_names]
            # A shape that TensorRT could not work out has a negative length, which len() refuses.
            least = -1 if self.plan.library.quirks.has_data_sizes else 0
            if not accepted or any(s.__len__() < 0 or min(s, default=0) < least for s in found):
                doing = f"run the model on shapes {[list(shape) for shape in shapes]}"
                raise self.plan.failure(doing, CallError)
        self._input_shapes, self._output_shapes = shapes, [tuple(shape) for shape in found]
        return self._output_shapes

    def set_addresses(self, addresses: Sequence[int]) -> None:
        """Those of the inputs, then those of the outputs."""
        addresses = [*addresses, *(addresses[index] for index in self.plan.in_place.values())]
        with self._lock:
            if not all(map(self.native.set_tensor_address, self._names, addresses)):
                raise self.plan.failure("take the tensors")

    def set_other_inputs(self, buffers: Mapping[str, cuda.Buffer]) -> None:
        """Those of a plan that are not the model's, as far as it has them."""
        with self._lock:
            for name in filter(buffers.__contains__, self.plan.engine):
                if not self.native.set_tensor_address(name, buffers[name].address):
                    raise self.plan.failure("take the weights")

    def can_capture(self, stream: int) -> bool:
        with self._lock:
            return self.plan.library.can_capture(self.native, stream)

    def enqueue(self, stream: int) -> None:
        with self._lock:
            run = self.native.execute_async_v3
            # On a default stream TensorRT would wait for the whole GPU.
            is_default = stream in cuda.DEFAULT_STREAMS
            if not (self.plan.detour.run(stream, run) if is_default else run(stream)):
                raise self.plan.failure("run the engine")

    def __del__(self) -> None:
        # Before the configuration, the kernel cache and the engine, which it points into.
        with self._lock:
            self.native = None
            self._outliving = None
