"""Pools with dilation, and ends a pooling with ceil_mode where PyTorch does.

    y = F.max_pool2d(x, 3, dilation=2);  y = F.avg_pool2d(x, 2, padding=1, ceil_mode=True)

    before: MaxPool or AveragePool with dilations, or with a last window that may start in padding
    after:  strided slices joined by Max or Add; the same pooling with more padding and no ceil_mode

TensorRT refuses the first. For the second it keeps that window, and its output is too long.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.build import END
from graph_fixes.rewrite import Replacement, Rewriter, rule


@dataclass(frozen=True)
class _Window:
    """Along one axis."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def ceiling(self) -> int:
        """The padding at the end that gives the windows of ceil_mode."""
        return min(self.after + self.stride, self.reach) - 1


@rule("AveragePool", "MaxPool")
def pooling(node: gs.Node, edit: Rewriter) -> Replacement:
    source, attrs = node.inputs[0], node.attrs
    count = len(attrs["kernel_shape"])
    pads, ones = attrs.get("pads", [0] * 2 * count), [1] * count
    steps = attrs.get("strides", ones), attrs.get("dilations", ones)
    windows = list(map(_Window, attrs["kernel_shape"], *steps, pads, pads[count:]))
    # TensorRT pools floats alone, which would round large integers.
    is_sliced = any(w.dilation > 1 for w in windows) or source.dtype in (np.int32, np.int64)
    overshoots = attrs.get("ceil_mode") and any(w.after + w.stride > w.reach for w in windows)
    if not (is_sliced or overshoots) or source.dtype is None:
        return None
    if attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID") or any(
        map(edit.is_used, node.outputs[1:])
    ):
        return edit.decline("its padding is implied, or its indices are read")
    starts = [w.before for w in windows]
    ends = [w.ceiling if attrs.get("ceil_mode") else w.after for w in windows]
    if attrs.get("count_include_pad"):  # That padding counts, and what ceil_mode adds does not.
        source = _padded(source, starts, pads[count:], 0, edit)
        starts, ends = [0] * count, [end - w.after for end, w in zip(ends, windows, strict=True)]
    if not is_sliced:
        shape = {"kernel_shape": attrs["kernel_shape"], "strides": steps[0]}
        return edit.op(node.op, source, pads=starts + ends, **shape)
    if node.op == "MaxPool":
        lowest = query.extreme(source.dtype, largest=False)
        return _slid(_padded(source, starts, ends, lowest, edit), windows, "Max", edit)
    present = edit.full(edit.vector(1, 1, edit.shape(source, 2)), 1, source.dtype)
    sums = (
        _slid(_padded(t, starts, ends, 0, edit), windows, "Add", edit) for t in (source, present)
    )
    return edit.op("Div", *sums)


def _padded(
    tensor: gs.Tensor, starts: list[int], ends: list[int], value: float, edit: Rewriter
) -> gs.Tensor:
    return edit.op("Pad", tensor, [0, 0, *starts, 0, 0, *ends], np.asarray(value, tensor.dtype))


def _slid(tensor: gs.Tensor, windows: list[_Window], op: str, edit: Rewriter) -> gs.Tensor:
    for axis, window in enumerate(windows, start=2):
        taps = [
            edit.op(
                "Slice", tensor, [tap], [tap + 1 - window.reach or END], [axis], [window.stride]
            )
            for tap in range(0, window.reach, window.dilation)
        ]
        tensor = functools.reduce(functools.partial(edit.op, op), taps)
    return tensor
