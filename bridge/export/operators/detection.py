"""torchvision's operators, for a model that has imported it. The graph passes lower them."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, wrap_torch_function

from bridge.export.operators.rules import Rule, UnsupportedError


def _ordered(boxes: Tensor) -> Tensor:
    """To torchvision a box whose corners are swapped is empty, and ONNX would turn it round."""
    boxes = boxes.float()
    return torch.cat((boxes[:, :2], torch.maximum(boxes[:, :2], boxes[:, 2:])), dim=1)


def _kept(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    if not isinstance(threshold, int | float) or threshold < 0:
        raise UnsupportedError(
            f"nms has the threshold {threshold}.", "give a fixed number from 0 to 1."
        )
    narrow = np.float32(min(threshold, 1))
    # On the CPU an overlap is compared in float64, where float32's 0.4 lies above 0.4.
    if not boxes.is_cuda and float(narrow) > threshold:
        narrow = np.nextafter(narrow, np.float32(0))
    return torch.ops.torchvision.nms.default(boxes, scores.float(), float(narrow))


def nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return _kept(_ordered(dets), scores, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """ONNX has no groups, so they are moved apart. `bounded_sizes` knows this spelling."""
    boxes = _ordered(boxes)
    distance = torch.cat((boxes.abs().reshape(-1), boxes.new_ones(1))).amax(0) * 4
    return _kept(boxes + idxs.long().float().unsqueeze(1) * distance, scores, iou_threshold)


def roi_align(input: Tensor, rois: Tensor, spatial_scale: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A feature pyramid works its scales out from the sizes, and the operator takes a number."""
    if not isinstance(spatial_scale, int | float):
        is_corner = torch.arange(rois.shape[1], device=rois.device) > 0
        rois = rois * torch.where(is_corner, rois.new_full((), spatial_scale), 1)
        spatial_scale = 1.0
    return torch.ops.torchvision.roi_align.default(input, rois, spatial_scale, *args, **kwargs)


class _Intercepting(TorchFunctionMode):
    def __init__(self, rules: dict[Any, Rule]) -> None:
        super().__init__()
        self._rules = rules

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._rules.get(func, func)(*args, **(kwargs or {}))


def _forwarding(*args: Any, _to: Rule, **kwargs: Any) -> Any:
    return _to(*args, **kwargs)


@contextlib.contextmanager
def _overridable(function: Any) -> Iterator[Rule]:
    """Shows a plain function to torch's modes, under whatever name it was imported.

    A thread that is not tracing still gets the function's own code.
    """
    code, defaults = function.__code__, function.__kwdefaults__
    own = types.FunctionType(code, function.__globals__, argdefs=function.__defaults__)
    shown = wrap_torch_function(lambda *args, **kwargs: (*args, *kwargs.values()))(own)
    function.__kwdefaults__ = {"_to": shown}
    function.__code__ = _forwarding.__code__
    try:
        yield shown
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults


@contextlib.contextmanager
def intercepted() -> Iterator[None]:
    """For the time of one trace. These operators exist only once torchvision is imported."""
    if (ops := sys.modules.get("torchvision.ops")) is None:
        yield
        return
    rules: dict[Any, Rule] = {}
    for rule in (nms, roi_align):
        operator = getattr(torch.ops.torchvision, rule.__name__)
        rules |= {operator: rule, operator.default: rule}
    with _overridable(ops.batched_nms) as batched, _Intercepting({**rules, batched: batched_nms}):
        yield
