"""Other values for a sample's tensors. They go through the same graph, and so cost no export."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

from opinfo_sweep.samples import Sample

Change = Callable[[Tensor], Tensor]

# Their tensors hold sizes or places that PyTorch does not check, must be sorted, or must be equal
# where two are written to one place.
_KEPT = re.compile(r"unpool|bincount|one_hot|searchsorted|_segment_reduce|ctc_loss")
_ONLY_INPUT = re.compile(
    r"repeat_interleave|bucketize|split|narrow|_unsafe|histogram|grid_sample|polynomial|prelu"
)
# By operator, type and kind of values. PyTorch leaves these open, or they are past a stated limit.
_UNDEFINED = re.compile(
    r"^(mode|unique) .* nan"  # An order of slices that hold NaN.
    r"|cholesky_ex .* (plain|zero)"  # What is left of a factorisation that failed.
    r"|(grid_sample|interpolate|upsample).* (nan|infinite)"  # A neighbour of weight 0 may be read.
    r"|pow\w* int64 (large|far|huge|special)"  # A power that overflows.
    r"|zeta .* special"  # PyTorch's series overflows to NaN where the sum is 0.
    r"|^(byte|char|short|int|long) float32 (huge|infinite|nan|special)"  # It does not fit.
    r"|^linspace.* int64 (large|far|huge)"  # PyTorch's float64 may round one off.
    r"|^(masked.)?prod float32 (large|huge)"  # It may overflow before or after it meets a 0.
    r"|attention.* huge"  # The scores overflow.
    r"|masked.(var|std) int64 far"  # The spread is less than a step of float32.
    r"|with_dtype int64 far"  # These ask for float64, which an engine computes in float32.
)


def _mixed(share: float, *choices: float) -> Change:
    def change(x: Tensor) -> Tensor:
        picks = torch.tensor(choices, dtype=x.dtype)[torch.randint(len(choices), x.shape)]
        return torch.where(torch.rand(x.shape) < share, picks, x)

    return change


def _widened(bits: int) -> Change:
    return lambda x: x * 2**bits + torch.randint(2**bits, x.shape)


CHANGES: dict[str, dict[torch.dtype, Change]] = {
    "large": {torch.float32: lambda x: x * 1e4, torch.int64: _widened(24)},
    "far": {torch.float32: lambda x: x + 1e4, torch.int64: lambda x: x + 99_999_990},
    "huge": {torch.float32: lambda x: x * 1e12, torch.int64: _widened(40)},
    "small": {torch.float32: lambda x: x * 1e-4, torch.bool: torch.zeros_like},
    "plain": {
        torch.float32: _mixed(0.8, 0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 2.5, 0.1, 3.0),
        torch.int64: _mixed(0.8, 1, -1, 2, -2, 7, -7),
        torch.bool: _mixed(1, False, True),
    },
    "zero": {
        torch.float32: _mixed(0.7, 0.0),
        torch.int64: _mixed(0.7, 0),
        torch.bool: torch.ones_like,
    },
    "infinite": {torch.float32: _mixed(0.3, math.inf, -math.inf)},
    "nan": {torch.float32: _mixed(0.2, math.nan)},
}
# Where each element is a case of its own.
_ELEMENTWISE: dict[str, dict[torch.dtype, Change]] = {
    "special": {
        torch.float32: _mixed(1, math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 1e30, -1e30),
        torch.int64: _mixed(0.7, 2**31, -(2**31) - 1, 2**53 + 1, 2**62 + 1, -(2**62) - 1),
    },
}
KINDS = (*CHANGES, *_ELEMENTWISE)


def varied(sample: Sample, kind: str) -> tuple[list[Tensor], list[Any]] | None:
    """The tensors and PyTorch's results; None if there are no such values that it takes."""
    is_elementwise = isinstance(sample.op, UnaryUfuncInfo | BinaryUfuncInfo)
    dtype = getattr(torch, sample.key.dtype)
    change = (CHANGES | _ELEMENTWISE if is_elementwise else CHANGES).get(kind, {}).get(dtype)
    name = sample.key.operator
    if (
        change is None
        or _KEPT.search(name)
        or _UNDEFINED.search(f"{name} {sample.key.dtype} {kind}")
    ):
        return None
    counts = [len(sample.tensors), sample.input_count]
    # Further integers may be indices, and then PyTorch raises.
    for count in dict.fromkeys(counts[bool(_ONLY_INPUT.search(name)) :]):
        torch.manual_seed(sample.key.sample)
        tensors = _changed(sample.tensors, count, dtype, change)
        if tensors and (expected := sample.eager(tensors)) is not None:
            return tensors, expected
    return None


def _changed(own: Sequence[Tensor], count: int, dtype: torch.dtype, change: Change) -> list[Tensor]:
    chosen = [place < count and x.dtype == dtype for place, x in enumerate(own)]
    pairs = zip(own, chosen, strict=True)
    return [change(x) if is_chosen else x for x, is_chosen in pairs] if any(chosen) else []
