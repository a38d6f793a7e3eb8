"""The inputs that models are compared or timed on: made up, or fitted to each model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bridge import shapes
from bridge.diagnose.tensor_files import Feed
from bridge.errors import UsageError
from bridge.export.dynamic import Axes
from bridge.export.from_onnx import random_example
from bridge.export.profiles import read_profile
from bridge.runtime import arrays
from bridge.shapes import Profile, Sizes
from bridge.signature import Input

# For sizes that nobody gave, in the order tried: (on a first axis, on any other).
_GUESSES = ((2, 32), (1, 224), (1, 1), (3, 3))


def random_feed(inputs: Sequence[Input], sizes: Sizes, seed: int = 0) -> Feed:
    names = (spec.name for spec in inputs)
    return dict(zip(names, random_example(inputs, sizes, seed), strict=True))


def size_names(inputs: Sequence[Input]) -> list[str]:
    return shapes.names_in(dim for spec in inputs for dim in spec.shape)


def guesses(inputs: Sequence[Input]) -> list[Sizes]:
    leading = shapes.names_in(dim for spec in inputs for dim in spec.shape[:1])
    every = size_names(inputs)
    found = [{name: guess[name not in leading] for name in every} for guess in _GUESSES]
    return [sizes for index, sizes in enumerate(found) if sizes not in found[:index]]


def profile_for(inputs: Sequence[Input], given: Mapping[str, Any], defaults: Sizes) -> Profile:
    axes = Axes({spec.name: list(spec.shape) for spec in inputs})
    return read_profile({**defaults, **given}, axes, None)


def sizes_of(inputs: Sequence[Input], feed: Feed) -> Sizes:
    pairs = (zip(spec.shape, feed[spec.name].shape, strict=True) for spec in inputs)
    return shapes.solve([axis for axes in pairs for axis in axes])


def fitted(feed: Feed, inputs: Sequence[Input], owner: str) -> Feed:
    """The feed under a model's own names and types. Where names differ, the order decides."""
    names = [spec.name for spec in inputs]
    if not set(names) <= set(feed):
        pairs = zip(names, feed, strict=False)
        if len(names) != len(feed) or any(own in feed and own != other for own, other in pairs):
            raise UsageError(f"{owner} takes {', '.join(names)}; the inputs are {', '.join(feed)}.")
        feed = dict(zip(names, feed.values(), strict=True))
    return {spec.name: _fitted(feed[spec.name], spec, owner) for spec in inputs}


def _fitted(array: np.ndarray, spec: Input, owner: str) -> np.ndarray:
    pairs = zip(spec.shape, array.shape, strict=False)
    if array.ndim != len(spec.shape) or any(isinstance(d, int) and d != n for d, n in pairs):
        wanted = ", ".join(map(str, spec.shape))
        raise UsageError(f"Input {spec.name} is {list(array.shape)}, but {owner} takes [{wanted}].")
    dtype = arrays.numpy_dtype(spec.dtype)
    if array.dtype.kind not in "OSU" and (array.dtype.isbuiltin or array.dtype.kind != "V"):
        result = array.astype(dtype, order="C", copy=False)
        if dtype.kind not in "biu" or np.array_equal(result, array):
            return result
    raise UsageError(f"Input {spec.name} holds {array.dtype} values, but {owner} takes {dtype}.")
