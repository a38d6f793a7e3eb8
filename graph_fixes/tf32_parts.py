"""A float32 tensor as a part that TF32 holds exactly, and the rest."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.build import Builder

# Adding a value's own multiple by this pushes its last 13 bits out. A power of two, so that it is
# the same whether or not the compiler fuses the product with the sum.
_SHIFT = np.float32(2**13)
# That multiple must not overflow.
_LARGEST = np.float32(1e30)


@dataclass(frozen=True)
class Parts:
    # With the value's infinities and NaN.
    high: gs.Tensor
    # Without, for the small terms: infinity times a low part of zero would be NaN.
    finite_high: gs.Tensor
    low: gs.Tensor


def parts(tensor: gs.Tensor, edit: Builder) -> Parts:
    if (values := query.constant(tensor)) is not None:
        finite = np.nan_to_num(values).clip(-_LARGEST, _LARGEST)
        nearest = finite + finite * _SHIFT - finite * _SHIFT
        high = edit.const(values - (finite - nearest))
        is_ordinary = np.array_equal(values, finite)
        return Parts(
            high, high if is_ordinary else edit.const(nearest), edit.const(finite - nearest)
        )
    bounded = edit.op("Clip", tensor, -_LARGEST, _LARGEST)
    shifted = edit.op("Mul", bounded, _SHIFT)
    finite_high = edit.op("Sub", edit.op("Add", bounded, shifted), shifted)
    low = edit.op("Sub", bounded, finite_high)
    return Parts(edit.op("Sub", tensor, low), finite_high, low)


def rounded(tensor: gs.Tensor, edit: Builder) -> gs.Tensor:
    """To the nearest value of TF32."""
    return parts(tensor, edit).high
