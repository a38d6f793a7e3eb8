"""The one place that knows how TensorRT 10, TensorRT 11 and TensorRT-RTX differ."""

from __future__ import annotations

import collections
import functools
import importlib
import importlib.util
import math
import sys
import threading
from typing import Any, NamedTuple

from bridge.errors import UsageError
from bridge.options import LIBRARIES

RTX = "tensorrt_rtx"
# The last release known to load engines on Hopper (H100, H200).
_RTX_FOR_HOPPER = "1.5.0.114"
_LONGEST_CONTEXT_LIFE = 8000
_MOST_LAYER_CHANGES = 500_000


def choose(preferred: str | None = None) -> str:
    """The name of the module to build with."""
    for name in [preferred] if preferred else LIBRARIES:
        if importlib.util.find_spec(name):
            return name
    package = (preferred or RTX).replace("_", "-")
    raise UsageError(f"{package} is not installed.", f"Run: pip install {package}")


@functools.cache
def library(name: str) -> Library:
    """One for each process, since TensorRT keeps the first logger that it is given."""
    return Library(choose(name))


def install_advice(name: str, version: str, capability: tuple[int, int]) -> str | None:
    """What to install, where this release is known to refuse this GPU."""
    if name == RTX and capability == (9, 0) and _release(version) > _release(_RTX_FOR_HOPPER):
        return (
            f"TensorRT-RTX {version} does not run on Hopper GPUs (H100, H200). "
            f"Run: pip install tensorrt-rtx=={_RTX_FOR_HOPPER}, and build again."
        )
    return None


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


class KernelCache(NamedTuple):
    """Where TensorRT-RTX keeps the kernels that it compiles at run time.

    TensorRT's objects must outlive what they create, and its Python bindings do not see to that
    here. A tuple frees its items from last to first, even where it is garbage in a cycle.
    """

    engine: Any
    config: Any
    native: Any

    def serialize(self) -> bytes:
        return bytes(self.native.serialize())

    def deserialize(self, kernels: bytes) -> bool:
        return self.native.deserialize(kernels)


class Library:
    def __init__(self, name: str) -> None:
        self.name = name
        self.api: Any = importlib.import_module(name)
        self.version: str = self.api.__version__
        self.is_rtx = name == RTX
        self.verbose = False
        # Held for every call on an engine or context. TensorRT-RTX 1.5 crashes if one thread
        # enqueues while another makes a context. Replaying a CUDA graph needs no lock.
        self.lock = threading.RLock()
        self._errors: collections.deque[str] = collections.deque(maxlen=64)
        self.logger = self._make_logger()
        if not self.is_rtx:
            self.api.init_libnvinfer_plugins(self.logger, "")

    @property
    def opset(self) -> int:
        """The opset to export at: 23 brings fused attention."""
        return 23 if self.is_rtx or _release(self.version) >= (10, 15) else 20

    @functools.cached_property
    def runtime(self) -> Any:
        return self.api.Runtime(self.logger)

    def take_errors(self) -> list[str]:
        """What TensorRT logged since the last call. The first entry is the cause."""
        errors = list(self._errors)
        self._errors.clear()
        # With no GPU, every real error is followed by one about the CUDA driver.
        return [error for error in errors if "catchCudaError" not in error] or errors

    def create_network(self, builder: Any) -> Any:
        return builder.create_network(
            1 << int(self.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        )

    def create_config(self, builder: Any, target_gpu: str | None) -> Any:
        config = builder.create_builder_config()
        # Layer names in profiles then lead back to nodes, and so to source lines.
        config.profiling_verbosity = self.api.ProfilingVerbosity.DETAILED
        # Not REQUIRE_USER_ALLOCATION, which NVIDIA advises for CUDA graphs: with it, TensorRT-RTX
        # 1.5 crashes the process at the first call of any engine with dynamic shapes.
        if target_gpu:
            config.num_compute_capabilities = 1
            config.set_compute_capability(self.compute_capability(target_gpu), 0)
        return config

    def compute_capability(self, target_gpu: str) -> Any:
        if not self.is_rtx:
            raise UsageError(
                "target_gpu needs TensorRT-RTX; TensorRT builds for the GPU that it finds."
            )
        known = self.api.ComputeCapability.__members__
        wanted = target_gpu.upper().replace("_", "").replace(".", "")
        for name in (wanted, f"SM{wanted}"):
            if name in known:
                return known[name]
        choices = ", ".join(name.lower() for name in known if name != "NONE")
        raise UsageError(f"target_gpu is {target_gpu!r}; choose one of {choices}.")

    def create_kernel_cache(self, engine: Any) -> KernelCache | None:
        if not self.is_rtx:
            return None
        config = engine.create_runtime_config()
        return KernelCache(engine, config, config.create_runtime_cache())

    def create_context(
        self, engine: Any, kernel_cache: Any, *, specialise: bool
    ) -> tuple[Any, Any]:
        """A context with no scratch memory of its own, and what must outlive it.

        With `specialise`, TensorRT-RTX compiles kernels for the exact shapes before it runs. Its
        default compiles them in the background, so a CUDA graph would freeze the generic ones.
        """
        user_managed = self.api.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self.is_rtx:
            return engine.create_execution_context(user_managed), None
        strategies = self.api.DynamicShapesKernelSpecializationStrategy
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(user_managed)
        config.dynamic_shapes_kernel_specialization_strategy = (
            strategies.EAGER if specialise else strategies.NONE
        )
        config.set_runtime_cache(kernel_cache.native)
        return engine.create_execution_context(config), (kernel_cache, config)

    def context_life(self, engine: Any) -> float:
        """After how many changes of shape a context should make way for a new one.

        TensorRT-RTX 1.5 keeps about 0.5 KB of host memory for each layer and change, until the
        context ends. And it never returns some 0.5 MB of each context, so lives are long.
        """
        if not self.is_rtx:
            return math.inf
        layers = max(engine.num_layers // engine.num_optimization_profiles, 1)
        return min(_LONGEST_CONTEXT_LIFE, _MOST_LAYER_CHANGES // layers)

    def scratch_size(self, engine: Any) -> int:
        is_first_of_ten = not self.is_rtx and _release(self.version) == (10, 0)
        return engine.device_memory_size if is_first_of_ten else engine.device_memory_size_v2

    def set_scratch(self, context: Any, address: int, size: int) -> None:
        if not self.is_rtx and _release(self.version) == (10, 0):
            context.device_memory = address
        else:
            context.set_device_memory(address, size)

    def can_capture(self, context: Any, stream: int) -> bool:
        """TensorRT itself has no such question: there, the capture fails."""
        return not self.is_rtx or context.is_stream_capturable(stream)

    def _make_logger(self) -> Any:
        base: Any = self.api.ILogger
        owner = self

        class Logger(base):
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(base.ERROR):
                    owner._errors.append(message)
                if owner.verbose and int(severity) <= int(base.INFO):
                    print(f"[TensorRT] {message}", file=sys.stderr)

        return Logger()
