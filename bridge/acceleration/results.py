"""What an application returns, in any form, and whether two such results agree."""

from __future__ import annotations

import collections
import numbers
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from bridge import nesting
from bridge.export import code
from bridge.options import Tolerance
from bridge.runtime import arrays
from bridge.verify import metrics

Path = tuple[Any, ...]
Result = dict[Path, Any]

# A picture's pixels were rounded to whole levels, and a few may lie on an edge that moved.
_PIXEL_LEVELS, _PIXEL_OUTLIERS = 1.0, 0.01
# A record of whole numbers that reach this is taken for a box, which was rounded to pixels.
_SMALLEST_BOX = 16
_BOX_FIELDS = 4


@dataclass(frozen=True)
class _Coordinate:
    value: int
    scale: int


def frozen(result: Any) -> Result:
    """Its plain values and arrays by path, as copies that no later run can change."""
    return dict(_leaves(result, (), frozenset()))


def difference(actual: Result, expected: Result, tolerance: Tolerance) -> str:
    """Empty if they agree."""
    # The scores of a list of records are judged together, as an array of them would be.
    floats: dict[Path, list[tuple[float, float]]] = collections.defaultdict(list)
    for path, wanted in expected.items():
        if path not in actual:
            return f"{_spelled(path)} is missing"
        found = actual[path]
        if isinstance(wanted, float) and isinstance(found, float):
            floats[tuple(... if isinstance(k, int) else k for k in path)].append((found, wanted))
        elif problem := _leaf_difference(found, wanted, tolerance):
            return f"{_spelled(path)} {problem}"
    if extra := [path for path in actual if path not in expected]:
        return f"{_spelled(extra[0])} is new"
    for path, pairs in floats.items():
        found, wanted = np.array(pairs).T
        if problem := metrics.difference(found, wanted, tolerance).problem:
            return f"{_spelled(path)} {problem}"
    return ""


def _leaf_difference(found: Any, wanted: Any, tolerance: Tolerance) -> str:
    if isinstance(wanted, _Coordinate):
        found = getattr(found, "value", found)
        slack = max(1, tolerance.rtol * wanted.scale / 10)
        is_near = isinstance(found, int) and abs(found - wanted.value) <= slack
        return "" if is_near else f"is {found!r}, not {wanted.value}"
    if isinstance(wanted, np.ndarray) != isinstance(found, np.ndarray):
        return "has another type"
    if not isinstance(wanted, np.ndarray):
        found = found.value if isinstance(found, _Coordinate) else found
        return "" if found == wanted else f"is {found!r:.80}, not {wanted!r:.80}"
    if wanted.dtype == found.dtype == np.uint8 and wanted.ndim >= 2:
        levels = replace(tolerance, atol=_PIXEL_LEVELS, outliers=_PIXEL_OUTLIERS)
        return metrics.difference(found.astype("f"), wanted.astype("f"), levels).problem
    return metrics.difference(found, wanted, tolerance).problem


def _leaves(value: Any, path: Path, above: frozenset[int]) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, torch.Tensor):
        yield path, np.array(arrays.to_numpy(value.to_dense()))
    elif isinstance(value, numbers.Number | np.generic):
        yield path, value.item() if isinstance(value, np.generic) else value
    elif nesting.is_constant(value) or isinstance(value, bytes):
        yield path, value
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.array(value)
        is_text = array.dtype.kind in "OSUMm"
        yield from _leaves(array.tolist(), path, above) if is_text else [(path, array)]
    elif id(value) not in above:
        items = _items(value)
        yield (*path, type), f"a {type(value).__name__} of {len(items)} items"
        is_box = len(items) == _BOX_FIELDS and all(
            isinstance(key, str) and type(item) is int for key, item in items.items()
        )
        if is_box and (scale := max(items.values())) >= _SMALLEST_BOX:
            yield from (((*path, key), _Coordinate(item, scale)) for key, item in items.items())
            return
        for key, item in items.items():
            yield from _leaves(item, (*path, key), above | {id(value)})


def _items(value: Any) -> dict[Any, Any]:
    if opened := nesting.open_container(value):
        return opened[1]
    if isinstance(value, set | frozenset):
        return dict(enumerate(sorted(value, key=repr)))
    if isinstance(value, collections.deque):
        return dict(enumerate(value))
    return {} if callable(value) else code.attributes_of(value)


def _spelled(path: Path) -> str:
    keys = ("[:]" if key is ... else f"[{key!r}]" for key in path if key is not type)
    return "result" + "".join(keys)
