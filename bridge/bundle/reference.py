"""reference.npz: small inputs with their right outputs, for machines that have no model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bridge import shapes
from bridge.bundle.manifest import REFERENCE_FILE, Manifest, StoredCase
from bridge.runtime import arrays

if TYPE_CHECKING:
    from bridge.verify.cases import Case

# Of a larger output, this many elements are kept.
_SAMPLE = 8192
# Each profile keeps its smallest case up to this size; the other cases share the second figure.
_MOST_FOR_A_PROFILE = 32 << 20
_MOST_FOR_OTHERS = 2 << 20


def sampled(output: np.ndarray) -> np.ndarray:
    """The elements of an output that are stored: all, or some spread over every axis."""
    if output.size <= _SAMPLE:
        return output
    step = math.ceil(output.size / _SAMPLE)
    # A step that divides an axis would see the same few columns in every row.
    while math.gcd(step, output.size) != 1:
        step += 1
    return output.flat[::step]


def write_cases(folder: Path, manifest: Manifest, cases: Sequence[Case]) -> tuple[StoredCase, ...]:
    chosen = _choose([case for case in cases if not case.rejection], manifest)
    stored: dict[str, Any] = {}
    for index, case in enumerate(chosen):
        stored |= {f"{index}.input.{i}": array for i, array in enumerate(case.inputs)}
        stored |= {f"{index}.output.{i}": sampled(a) for i, a in enumerate(case.expected.values())}
    if chosen:
        np.savez(folder / REFERENCE_FILE, **stored)
    return tuple(
        StoredCase(
            dict(case.sizes),
            {name: list(array.shape) for name, array in case.expected.items()},
            dict(case.typical),
        )
        for case in chosen
    )


def read_case(
    folder: Path, manifest: Manifest, index: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The inputs of a stored case, and its sampled outputs."""
    with np.load(folder / REFERENCE_FILE, allow_pickle=False) as stored:

        def read(kind: str, specs: Sequence[Any]) -> list[np.ndarray]:
            return [typed(stored[f"{index}.{kind}.{i}"], s.dtype) for i, s in enumerate(specs)]

        return read("input", manifest.signature.inputs), read("output", manifest.signature.outputs)


def typed(stored: np.ndarray, dtype: str) -> np.ndarray:
    """NumPy stores bfloat16 as bare bytes."""
    return stored.view(arrays.numpy_dtype(dtype)) if stored.dtype.kind == "V" else stored


def _choose(cases: Sequence[Case], manifest: Manifest) -> list[Case]:
    chosen: list[Case] = []
    covered = set()
    room = _MOST_FOR_OTHERS
    for case in sorted(cases, key=_size):
        profile = shapes.tightest(manifest.profiles, case.sizes)
        if not chosen or (profile not in covered and _size(case) <= _MOST_FOR_A_PROFILE):
            covered.add(profile)
        elif _size(case) <= room:
            room -= _size(case)
        else:
            continue
        chosen.append(case)
    return chosen


def _size(case: Case) -> int:
    outputs = sum(min(array.size, _SAMPLE) * array.itemsize for array in case.expected.values())
    return outputs + sum(array.nbytes for array in case.inputs)
