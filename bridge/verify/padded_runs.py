"""Runs a call in one given bucket, with the padding set to values that would show."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bridge.report import Report
from bridge.runtime import Engine, arrays
from bridge.runtime.bucket_files import TRUE_SIZES
from bridge.runtime.buckets import true_values
from bridge.shapes import Profile, Sizes
from bridge.signature import Input, Signature
from bridge.verify.cases import Run
from bridge.verify.graph_runner import backend_of

if TYPE_CHECKING:
    from graph_fixes import Model
    from graph_fixes.padded.buckets import Padding

# Each byte of the padding. The first makes NaN of every float type, and the second huge numbers.
NAN, HUGE = FILLS = 0xFF, 0x7B


@dataclass
class _Steered:
    """A backend made of two functions, so that an Engine converts types and cuts outputs."""

    route: Callable[[int, Sizes, Sequence[tuple[int, ...]]], Any]
    run: Callable[[Any, Sequence[np.ndarray]], list[np.ndarray]]
    name: str = "steered"
    device: None = None

    def close(self) -> None:
        """What it steers belongs to the caller."""


def _as_run(backend: Any, signature: Signature, profiles: Sequence[Profile]) -> Run:
    return Engine(signature, profiles, backend, Report("")).run


def without_buckets(engine: Engine) -> Run:
    backend = engine.on_gpu
    steered = _Steered(lambda profile, _, shapes: backend.prepare(profile, shapes), backend.run)
    return _as_run(steered, engine.signature, engine.profiles)


def in_bucket(engine: Engine, index: int, fill: int) -> Run:
    backend, buckets = engine.on_gpu, engine.on_gpu.buckets
    assert buckets is not None and backend.gpu is not None
    gpu = backend.gpu

    def run(work: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with gpu:
            buckets.calls.fill_inputs(fill)
        return backend.run(work, inputs)

    steered = _Steered(lambda _, sizes, shapes: buckets.prepare(index, sizes, shapes), run)
    return _as_run(steered, engine.signature, engine.profiles)


@contextlib.contextmanager
def on_onnxruntime(
    model: Model, padding: Padding, signature: Signature, profiles: Sequence[Profile]
) -> Iterator[Callable[[int], Run]]:
    """For a bucket's graph. The function given takes the fill."""
    rooms = [tuple(tensor.shape) for tensor in model.graph.inputs]
    counts = [Input(TRUE_SIZES, "int64", "int64", ())] * bool(padding.counts)
    with backend_of(model, replace(signature, inputs=(*signature.inputs, *counts))) as backend:

        def run(fill: int, sizes: Sizes, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
            feeds = [_padded(array, room, fill) for array, room in zip(inputs, rooms, strict=False)]
            feeds += [np.array(true_values(padding.counts, sizes), np.int64) for _ in counts]
            pairs = zip(backend.run(None, feeds), padding.outputs, strict=True)
            return [array[_corner(true_values(dims, sizes))] for array, dims in pairs]

        def with_fill(fill: int) -> Run:
            steered = _Steered(lambda _, sizes, __: sizes, lambda *call: run(fill, *call))
            return _as_run(steered, signature, profiles)

        yield with_fill


def _padded(array: np.ndarray, room: tuple[int, ...], fill: int) -> np.ndarray:
    one = np.full(array.itemsize, 1 if array.dtype == np.bool_ else fill, np.uint8)
    result = np.full(room, one.view(arrays.numpy_dtype(array.dtype.name))[0])
    result[_corner(array.shape)] = array
    return result


def _corner(shape: Sequence[int]) -> tuple[Any, ...]:
    return (*map(slice, shape), ...)
