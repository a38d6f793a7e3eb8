"""One interface to the Python APIs of TensorRT 10, TensorRT 11 and TensorRT-RTX."""

from __future__ import annotations

import collections
import ctypes
import functools
import importlib
import os
import sys
import threading
from collections.abc import Collection, Container, Iterable
from typing import Any, NamedTuple

from bridge.errors import UsageError, summary
from graph_fixes import quirks


@functools.cache
def library(name: str) -> Library:
    """One for each process, since TensorRT keeps the first logger that it is given."""
    return Library(name)


def package_of(name: str) -> str:
    return name.replace("_", "-")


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
        try:
            self.api: Any = importlib.import_module(name)
            self.version: str = self.api.__version__
        except (ImportError, OSError, AttributeError) as error:
            is_absent = isinstance(error, ModuleNotFoundError) and error.name == name
            how = "is not installed." if is_absent else f"cannot be imported. {summary(error)}"
            raise UsageError(f"{package_of(name)} {how}", _install(name)) from error
        if (found := quirks.of(name, self.version)) is None:
            raise UsageError(f"{package_of(name)} {self.version} is too old.", _install(name))
        self.quirks = found
        self.verbose = False
        # Held for every call on an engine or context. TensorRT-RTX 1.5 crashes if one thread
        # enqueues while another makes a context. Replaying a CUDA graph needs no lock.
        self.lock = threading.RLock()
        self._errors: collections.deque[str] = collections.deque(maxlen=64)
        self.logger = self._make_logger()
        if self.quirks.has_plugins:
            self.api.init_libnvinfer_plugins(self.logger, "")

    def __str__(self) -> str:
        return f"{self.quirks.title} {self.version}"

    @property
    def opset(self) -> int:
        return self.quirks.opset

    def load_plugins(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        for path in paths:
            if not self.quirks.has_plugins:
                raise UsageError(
                    f"{self.quirks.title} takes no plugins, so {path} cannot be loaded.",
                    'Install TensorRT 10 or 11, and pass Options(library="tensorrt").',
                )
            try:
                # Older plugins register themselves as they load; newer ones list their creators.
                loaded = ctypes.CDLL(os.path.abspath(os.path.expanduser(path)))
            except OSError as error:
                raise UsageError(f"The plugin {path} cannot be loaded. {summary(error)}") from error
            if hasattr(loaded, "setLoggerFinder"):
                self.api.get_plugin_registry().load_library(loaded._name)

    def plugin_operators(self) -> frozenset[str]:
        creators = self.api.get_plugin_registry().all_creators if self.quirks.has_plugins else ()
        return frozenset(creator.name for creator in creators)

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

    def take_channels_last(self, network: Any, names: Container[str]) -> None:
        """These inputs come with axis 1 innermost, a multiple of 8 long."""
        formats = self.api.TensorFormat
        for tensor in map(network.get_input, range(network.num_inputs)):
            if tensor.name in names:
                layout = formats.HWC if tensor.dtype == self.api.float32 else formats.HWC8
                tensor.allowed_formats = 1 << int(layout)

    def take_keys_as_they_are(self, network: Any, names: Collection[str]) -> None:
        """The parser multiplies attention's keys even by a scale of 1, and so copies a cache."""
        kinds, keys = self.api.LayerType, {}
        for layer in network if names else ():
            if layer.type == kinds.ELEMENTWISE and layer.get_input(0).name in names:
                keys[layer.get_output(0).name] = layer.get_input(0)
            elif layer.type == kinds.ATTENTION_INPUT and layer.get_input(1).name in keys:
                layer.set_input(1, keys[layer.get_input(1).name])

    def create_config(self, builder: Any, target_gpu: str | None, *, tf32: bool = True) -> Any:
        config = builder.create_builder_config()
        # Layer names in profiles then lead back to nodes, and so to source lines.
        config.profiling_verbosity = self.api.ProfilingVerbosity.DETAILED
        # Not REQUIRE_USER_ALLOCATION, which NVIDIA advises for CUDA graphs: with it, TensorRT-RTX
        # 1.5 crashes the process at the first call of any engine with dynamic shapes.
        if not tf32:
            config.clear_flag(self.api.BuilderFlag.TF32)
        if target_gpu:
            config.num_compute_capabilities = 1
            config.set_compute_capability(self.compute_capability(target_gpu), 0)
        return config

    def compute_capability(self, target_gpu: str) -> Any:
        if not self.quirks.compiles_on_load:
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
        if not self.quirks.compiles_on_load:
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
        if not self.quirks.compiles_on_load:
            return engine.create_execution_context(user_managed), None
        strategies = self.api.DynamicShapesKernelSpecializationStrategy
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(user_managed)
        config.dynamic_shapes_kernel_specialization_strategy = (
            strategies.EAGER if specialise else strategies.NONE
        )
        config.set_runtime_cache(kernel_cache.native)
        return engine.create_execution_context(config), (kernel_cache, config)

    def outputs_in_place(self, engine: Any) -> dict[str, str]:
        """By each output that must have an input's address, that input."""
        if not self.quirks.writes_in_place:
            return {}
        is_output = self.api.TensorIOMode.OUTPUT
        outputs = (name for name in engine if engine.get_tensor_mode(name) == is_output)
        return {name: own for name in outputs if (own := engine.get_aliased_input_tensor(name))}

    def scratch_size(self, engine: Any) -> int:
        is_sized = self.quirks.has_sized_scratch
        return engine.device_memory_size_v2 if is_sized else engine.device_memory_size

    def set_scratch(self, context: Any, address: int, size: int) -> None:
        if self.quirks.has_sized_scratch:
            context.set_device_memory(address, size)
        else:
            context.device_memory = address

    def can_capture(self, context: Any, stream: int) -> bool:
        """TensorRT 10 and 11 have no such question: there, the capture fails."""
        return not self.quirks.compiles_on_load or context.is_stream_capturable(stream)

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


def _install(name: str) -> str:
    is_recommended = quirks.RECOMMENDED.startswith(f"{package_of(name)}=")
    return f"Run: pip install {quirks.RECOMMENDED if is_recommended else '--upgrade ' + name}"
