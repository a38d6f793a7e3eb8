"""Whether Triton may join the requests of different clients into one call."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bridge import bundle, shapes
from bridge.deploy.checks import check_case
from bridge.errors import RunError
from bridge.report import PASSED, Report
from bridge.signature import Input, Output


@dataclass(frozen=True)
class Batching:
    # The size that counts the rows, and its largest value; 0 if requests cannot be joined.
    name: str = ""
    most: int = 0
    why_not: str = ""


def batching_of(folder: Path, manifest: bundle.Manifest) -> Batching:
    signature = manifest.signature
    if signature.seed:
        return Batching(why_not="the model draws random numbers, which would hide rows that mix")
    name = next((spec.shape[0] for spec in signature.inputs if spec.shape), None)
    if not isinstance(name, str) or not name.isidentifier():
        return Batching(why_not="the first input's first axis is not dynamic")
    specs: list[Input | Output] = [*signature.inputs, *signature.outputs]
    for spec in specs:
        if not spec.shape or not _starts_with(spec, name, manifest):
            return Batching(why_not=f"{spec.name} does not have {name} as its first axis")
        if any(name in re.findall(r"\w+", str(dim)) for dim in spec.shape[1:]):
            return Batching(why_not=f"another axis of {spec.name} depends on {name}")
    if trimmed := [spec.name for spec in signature.outputs if spec.trims]:
        return Batching(why_not=f"the size of {trimmed[0]} depends on the data")
    if name in shapes.names_in([*signature.ties, *signature.ties.values()]):
        return Batching(why_not=f"{name} is tied to another size")
    if name in signature.deciding_sizes:
        return Batching(why_not=f"the model branches on {name}")
    if _mixes_rows(folder, manifest, name):
        return Batching(why_not=f"a row's result depends on the other rows along {name}")
    return Batching(name, shapes.overall_ranges(manifest.profiles)[name][1])


def joined_batches_fit(profiles: Sequence[shapes.Profile], batching: Batching) -> bool:
    """Whether some profile holds every batch that can be made of requests that each fit one."""

    def widened(profile: shapes.Profile) -> list[shapes.Sizes]:
        low, high = ({name: span[i] for name, span in profile.ranges.items()} for i in (0, 2))
        return [low, {**high, batching.name: batching.most}]

    return not batching.most or all(
        any(all(map(other.holds, widened(profile))) for other in profiles) for profile in profiles
    )


def _starts_with(spec: Input | Output, name: str, manifest: bundle.Manifest) -> bool:
    """Where the graph has no expression for an output's first size, the reference cases tell."""
    assert spec.shape
    if isinstance(spec, Input) or spec.shape[0] is not None:
        return spec.shape[0] == name
    pairs = {(case.sizes[name], case.shapes[spec.name][0]) for case in manifest.cases}
    return len(pairs) > 1 and all(rows == first for rows, first in pairs)


def _mixes_rows(folder: Path, manifest: bundle.Manifest, name: str) -> bool:
    """A time-major model has the shapes of a batched one. Only running it tells them apart."""
    several = [index for index, case in enumerate(manifest.cases) if case.sizes[name] > 1]
    if not several:
        return False
    # Without its profiles, whose smallest batch may be larger than these parts.
    unbounded = shapes.Profile(
        dict.fromkeys(manifest.profiles[0].ranges, (0, 1, shapes.LARGEST_SIZE))
    )
    graph = replace(manifest, profiles=(unbounded,))
    with (
        contextlib.suppress(RunError),
        bundle.open_engine(folder, graph, Report(""), "onnxruntime") as engine,
    ):

        def in_two_parts(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
            first, rest = (engine.run([a[rows] for a in inputs]) for rows in (np.s_[:1], np.s_[1:]))
            return [np.concatenate(parts) for parts in zip(first, rest, strict=True)]

        return any(
            check_case(folder, manifest, index, "graph", in_two_parts).status != PASSED
            and check_case(folder, manifest, index, "graph", engine.run).status == PASSED
            for index in several
        )
    return False
