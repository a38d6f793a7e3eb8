"""What each TensorRT library and release lacks or gets wrong. Nothing else asks for a release.

docs/workarounds.md describes each fault, and how to see whether a release still has it.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace


class Fault(enum.StrEnum):
    # Worked around by a pass.
    DYNAMIC_BRANCH = enum.auto()
    COUNTED_LOOP = enum.auto()
    LINEAR_GRID_SAMPLE = enum.auto()
    LOWER_TRIANGLE = enum.auto()
    OVERFLOWING_LOGS = enum.auto()
    ALWAYS_TF32 = enum.auto()
    TRUNCATED_OPERANDS = enum.auto()
    DOUBLING_PRODUCTS = enum.auto()
    DOUBLING_SHIFTS = enum.auto()
    ATTENTION_BESIDE_LOOP = enum.auto()
    ENDLESS_RECURRENCE = enum.auto()
    LATE_RESIZE = enum.auto()
    LONE_QUERY = enum.auto()
    UNFUSED_POINTWISE = enum.auto()
    DROPPED_UPDATES = enum.auto()
    CONFUSED_SUBTRACTION = enum.auto()
    CONFUSED_PRODUCTS = enum.auto()
    NESTED_SUMS = enum.auto()
    LOST_SLICE = enum.auto()
    UNIFORM_BIAS = enum.auto()
    EARLY_READS = enum.auto()
    GATED_BIAS = enum.auto()
    MISSING_GROUP_NORM = enum.auto()
    NARROW_CONVOLUTION = enum.auto()
    # Worked around by the runtime.
    GROWING_CONTEXTS = enum.auto()
    RACING_CONTEXTS = enum.auto()


@dataclass(frozen=True)
class Quirks:
    # As messages name it.
    title: str
    faults: frozenset[Fault]
    # Of those in `support.OPERATORS`.
    lacks: frozenset[str] = frozenset()
    # The opset to export at: 23 brings fused attention.
    opset: int = 23
    # Whether it runs tensors whose size depends on values.
    has_data_sizes: bool = False
    has_plugins: bool = False
    # Plans suit many GPUs and build with none; kernels are compiled where a plan is loaded.
    compiles_on_load: bool = False
    # Whether it fuses attention spelled as products, and a recurrent layer spelled as a loop.
    fuses_plain_forms: bool = False
    # Whether it has been seen to run TensorScatter, with the result in its input's memory.
    writes_in_place: bool = False
    # Whether scratch memory is given with its size.
    has_sized_scratch: bool = True
    # Compute capabilities on which its plans do not load.
    refused_gpus: frozenset[tuple[int, int]] = frozenset()
    # False for a release that has no row, and was given the cautious one.
    is_known: bool = True

    def has(self, fault: Fault) -> bool:
        return fault in self.faults


HOPPER = (9, 0)

_RTX = Quirks(
    "TensorRT-RTX",
    frozenset(Fault),
    lacks=frozenset({"DeformConv", "NonMaxSuppression", "NonZero", "RoiAlign"}),
    compiles_on_load=True,
    fuses_plain_forms=True,
)
_RTX_1_5 = replace(_RTX, faults=_RTX.faults - {Fault.GATED_BIAS, Fault.MISSING_GROUP_NORM})
_RTX_1_6 = replace(
    _RTX,
    faults=_RTX.faults - {Fault.LINEAR_GRID_SAMPLE, Fault.LONE_QUERY},
    writes_in_place=True,
)
# From NVIDIA's documentation and the parser's source; never run. It keeps the workarounds for the
# parser, which it shares with TensorRT-RTX, and those that guard against overflow.
CLASSIC = Quirks(
    "TensorRT",
    frozenset({Fault.LINEAR_GRID_SAMPLE, Fault.LOWER_TRIANGLE, Fault.OVERFLOWING_LOGS}),
    has_data_sizes=True,
    has_plugins=True,
)
# Every fault and every gap that was ever seen. A graph mended for this suits any library.
CAUTIOUS = replace(_RTX, is_known=False)

# Module -> (first release, last release, quirks).
_TABLE = {
    "tensorrt_rtx": (
        ((1, 5), (1, 5), _RTX_1_5),
        ((1, 6), (1, 6), _RTX_1_6),
        ((1, 7), (1, 7), replace(CAUTIOUS, refused_gpus=frozenset({HOPPER}))),
    ),
    "tensorrt": (
        ((10, 0), (10, 0), replace(CLASSIC, opset=20, has_sized_scratch=False)),
        ((10, 1), (10, 14), replace(CLASSIC, opset=20)),
        ((10, 15), (11, 5), CLASSIC),
    ),
}
_FOR_LATER_RELEASES = {
    "tensorrt_rtx": CAUTIOUS,
    # Clearing its TF32 flag works, and to assume otherwise would loosen the checks.
    "tensorrt": replace(
        CLASSIC,
        faults=CAUTIOUS.faults - {Fault.ALWAYS_TF32, Fault.TRUNCATED_OPERANDS},
        is_known=False,
    ),
}
# What to install where the installed release will not do.
RECOMMENDED = "tensorrt-rtx==1.6.1.120"


def of(library: str, version: str) -> Quirks | None:
    """For a module's name and its `__version__`. None for a release that is too old to use."""
    release = tuple(int(part) for part in version.split(".")[:2])
    rows = _TABLE[library]
    if release < rows[0][0]:
        return None
    found = (quirks for first, last, quirks in rows if first <= release <= last)
    return next(found, _FOR_LATER_RELEASES[library])
