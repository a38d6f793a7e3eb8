"""The callable that users hold. It applies the signature, alike for every backend."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from bridge.errors import CallError, RunError, UsageError
from bridge.report import Report
from bridge.runtime import arrays
from bridge.runtime.stream import Stream
from bridge.runtime.work import CLOSED
from bridge.shapes import Profile, Sizes
from bridge.signature import FAILED_CHECK, Signature

if TYPE_CHECKING:
    from bridge.runtime.bucket_files import Buckets
    from bridge.runtime.module import EngineModule
    from bridge.runtime.tensorrt_backend import TensorRTBackend

Shape = tuple[int, ...]

# Checked calls remembered, by shapes and types. Forgetting one only costs checking it again.
_MOST_ROUTES = 4096


class Backend(Protocol):
    """Runs the graph, on tensors in the graph's own types and order."""

    name: str

    @property
    def device(self) -> int | None:
        """The GPU whose torch tensors `run_on_gpu` takes; None for a backend on the host."""

    def route(self, profile: int, sizes: Sizes, shapes: Sequence[Shape]) -> Any:
        """Whatever can be worked out once for these input shapes."""

    def run(self, prepared: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]: ...

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class _Route:
    prepared: Any
    # Where the caller's torch tensors live; None for NumPy callers.
    device: Any
    stays_on_gpu: bool
    # Positions of CPU tensors that must join the others on the GPU.
    uploads: tuple[int, ...]


class Engine:
    """Called like the model that it was made from, with torch tensors or NumPy arrays."""

    def __init__(
        self,
        signature: Signature,
        profiles: Sequence[Profile],
        backend: Backend,
        report: Report,
        path: Path | None = None,
        initial_state: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.signature = signature
        self.profiles = tuple(profiles)
        self.report = report
        # The bundle's folder.
        self.path = path
        self.backend = backend
        # The model's own `config`, in the process that converted it.
        self.config: Any = None
        self._routes: dict[tuple[Any, ...], _Route] = {}
        self._is_closed = False
        # For one from `with_new_state`: the engine whose backend it uses.
        self._owner: Engine | None = None
        self._stream = None
        if signature.own_inputs != signature.inputs:
            self._stream = Stream(signature, self.profiles, initial_state or {})
        self._nest = signature.result.builder({s.name: i for i, s in enumerate(signature.outputs)})
        self._converts_inputs = any(s.dtype != s.graph_dtype for s in signature.inputs)
        has_counts = len(signature.graph_outputs) > len(signature.outputs)
        self._converts_outputs = has_counts or any(
            s.dtype != s.graph_dtype for s in signature.outputs
        )
        # Most calls pass plain tensors by position, and need no walk over the arguments.
        names = tuple(signature.arguments)
        is_flat = all(tree.kind == "tensor" for tree in signature.arguments.values())
        self._flat_count = (
            len(names) if is_flat and signature.positional[: len(names)] == names else -1
        )

    @property
    def on_gpu(self) -> TensorRTBackend:
        """The backend, for what only TensorRT's does."""
        return cast("TensorRTBackend", self.backend)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_flat = len(args) == self._flat_count and not kwargs
        return self._nest(self.step(args if is_flat else self.signature.flatten(args, kwargs)))

    def step(self, inputs: Sequence[Any]) -> list[Any]:
        """A call with no nesting: tensors as in `signature.own_inputs` and `.own_outputs`."""
        return self.run(inputs) if self._stream is None else self._stream.call(self.run, inputs)

    def reset_state(self) -> None:
        """Back to the state that the model had when it was converted."""
        if self._stream is not None:
            self._stream.reset()

    def with_new_state(self) -> Engine:
        """The same weights and plan, for another caller's stream. Closing it leaves this open."""
        other = copy.copy(self)
        other._owner = self._owner or self
        if self._stream is not None:
            other._stream = Stream(self.signature, self.profiles, self._stream.initial)
        return other

    def seed(self, number: int) -> None:
        """The calls after this draw the same random numbers for the same `number`."""
        if not isinstance(number, numbers.Integral):
            raise UsageError(f"The seed is {number!r}; give a whole number.")
        if self._stream is not None:
            self._stream.generator = np.random.default_rng(int(number) % 2**64)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """As `step`, but state and seed are the caller's: `signature.inputs` and `.outputs`."""
        try:
            key = tuple(
                [(value.shape, value.dtype, getattr(value, "device", None)) for value in inputs]
            )
            route = self._routes[key]
        except (KeyError, AttributeError, TypeError):
            route = self._route(inputs)
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            self._routes[key] = route
        if self._converts_inputs:
            inputs = list(map(arrays.to_graph, inputs, self.signature.inputs))
        if route.stays_on_gpu:
            if route.uploads:
                inputs = [
                    v.to(route.device) if i in route.uploads else v for i, v in enumerate(inputs)
                ]
            outputs = self.on_gpu.run_on_gpu(route.prepared, inputs)
        else:
            outputs = self.backend.run(route.prepared, [arrays.to_numpy(value) for value in inputs])
            if route.device is not None:
                outputs = [arrays.to_torch(array, route.device) for array in outputs]
        return self._finish(outputs) if self._converts_outputs else outputs

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """Tie the engine to the caller's own GPU tensors; each `launch()` then runs with no copy.

        Both lists are flat, in the graph's types. See docs/running.md.
        """
        route = self._route(inputs, is_exact=True)
        if not route.stays_on_gpu or route.uploads or self._converts_inputs:
            raise CallError(
                "bind() needs the TensorRT backend, "
                "and torch tensors on its GPU in the graph's types."
            )
        return self.on_gpu.bind(route.prepared, inputs, outputs)

    def as_module(self) -> EngineModule:
        """An nn.Module that calls this engine, with the original's config, device and dtype."""
        from bridge.runtime.module import as_module  # It imports torch.

        return as_module(self)

    def use_buckets(self, folder: Path, buckets: Buckets | None) -> None:
        """For a conversion, whose buckets are built after the engine."""
        self._routes.clear()
        self.on_gpu.use_buckets(folder, buckets)

    def close(self) -> None:
        """Free the GPU memory now. Calls after this raise an error."""
        self._is_closed = True
        self.reset_state()
        if self._owner is not None:
            self._routes = {}
            return
        self._routes.clear()
        self.backend.close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        call = f"{self.report.model}({', '.join(self.signature.arguments)})"
        return f"<Engine {call}, {self.report.precision}, on {self.backend.name}>"

    def _repr_html_(self) -> str:
        return self.report._repr_html_()

    def _route(self, inputs: Sequence[Any], *, is_exact: bool = False) -> _Route:
        if self._is_closed or (self._owner and self._owner._is_closed):
            raise RunError(*CLOSED)
        specs = self.signature.inputs
        if len(inputs) != len(specs):
            raise CallError(f"The engine takes {len(specs)} tensors, not {len(inputs)}.")
        for spec, value in zip(specs, inputs, strict=True):
            if not arrays.is_torch(value) and not isinstance(value, np.ndarray | np.generic):
                raise CallError(
                    f"Input {spec.name} is a {type(value).__name__}, "
                    "not a torch tensor or NumPy array."
                )
            if arrays.is_torch(value) and (value.is_meta or str(value.layout) != "torch.strided"):
                raise CallError(f"Input {spec.name} is a sparse or meta tensor, not a dense one.")
            if arrays.dtype_name(value.dtype) != spec.dtype:
                raise CallError(
                    f"Input {spec.name} has type {arrays.dtype_name(value.dtype)}, "
                    f"but the engine takes {spec.dtype}.",
                    "Inputs keep the model's own types, whatever the engine's precision.",
                )
        shapes = [tuple(value.shape) for value in inputs]
        sizes = self.signature.sizes(shapes)
        profile = self.signature.choose_profile(sizes, self.profiles)
        device, uploads = self._placement(inputs)
        stays_on_gpu = (
            device is not None and device.type == "cuda" and self.backend.device is not None
        )
        if stays_on_gpu and device.index != self.backend.device:
            raise CallError(
                f"The inputs are on {device}, but the engine is on cuda:{self.backend.device}.",
                f"Move them, or use bridge.load(..., device={device.index}).",
            )
        graph_shapes = [
            (*shape, 2) if spec.dtype.startswith("complex") else shape
            for spec, shape in zip(specs, shapes, strict=True)
        ]
        if is_exact and stays_on_gpu:
            prepared = self.on_gpu.prepare(profile, graph_shapes)
        else:
            prepared = self.backend.route(profile, sizes, graph_shapes)
        return _Route(prepared, device, stays_on_gpu, uploads)

    def _placement(self, inputs: Sequence[Any]) -> tuple[Any, tuple[int, ...]]:
        """The one device of the inputs (None for NumPy), and which inputs may stay behind."""
        specs = self.signature.inputs
        places = [value.device if arrays.is_torch(value) else None for value in inputs]
        main = next((i for i, spec in enumerate(specs) if not spec.stays_on_cpu), None)
        if main is None:
            return None, ()
        uploads = tuple(i for i, place in enumerate(places) if place != places[main])
        for index in uploads:
            # PyTorch, too, takes a CPU scalar beside GPU tensors.
            may_stay = specs[index].stays_on_cpu or not specs[index].shape
            if not may_stay or places[main] is None or str(places[index]) != "cpu":
                first, second = (
                    f"on {places[i]}" if places[i] else "a NumPy array" for i in (main, index)
                )
                raise CallError(
                    f"Input {specs[main].name} is {first}, but {specs[index].name} is {second}.",
                    "Pass NumPy arrays, or torch tensors on one device.",
                )
        return places[main], uploads

    def _finish(self, flat: list[Any]) -> list[Any]:
        by_name = dict(zip(self.signature.graph_outputs, flat, strict=True))
        if self.signature.assertions and (failed := int(by_name[FAILED_CHECK].item())):
            raise self.signature.assertions[failed - 1].error()
        for limit in self.signature.limits:
            if (size := int(by_name[limit.count].item())) > limit.most:
                raise RunError(
                    f"At {limit.place} the data asks for {size} entries, "
                    f"but the engine was built for at most {limit.most}.",
                    f"Convert again with Options(max_data_size={size}) or more.",
                )
        results = []
        for spec in self.signature.outputs:
            value = by_name[spec.name]
            for axis, count in spec.trims:
                length = int(by_name[count].item())
                if length > value.shape[axis]:
                    raise RunError(
                        f"Output {spec.name} needs {length} entries on axis {axis}, "
                        f"but the engine was built for at most {value.shape[axis]}.",
                        "Build again with a larger bound.",
                    )
                value = value[(slice(None),) * axis + (slice(length),)]
            results.append(arrays.from_graph(value, spec))
        return results
