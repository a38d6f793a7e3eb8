"""Converts one model of the zoo, and compares it with PyTorch at sizes that no check has seen."""

from __future__ import annotations

import json
import random
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from case import Case
from torch.utils._pytree import tree_leaves

import bridge
from bridge.errors import summary
from zoo_models import MODELS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_SIZES_COMPARED = 2
_TOLERANCE = 1e-2
# Of 300 queries, or of 100 detections.
_TIED_ROWS = 6

Sizes = dict[str, int]
Converted = tuple[Callable[..., Any], Sequence[Sizes]]


def _inputs(case: Case, sizes: Sizes) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.to(DEVICE) for tensor in case.inputs(**sizes))


def _ours(case: Case, buckets: bool) -> Converted:
    backend = "tensorrt" if DEVICE == "cuda" else "onnxruntime"
    engine = bridge.export_and_build(
        case.model,
        _inputs(case, case.points()[0]),
        dynamic_shapes=case.axes,
        profiles=case.ranges,
        options=bridge.Options(backend=backend, cache=False, buckets=buckets),
    )
    print(engine.report)
    return engine, [check.sizes for check in engine.report.checks if check.stage != "buckets"]


def _peer(case: Case, _: bool) -> Converted:
    from contenders import peer_compiled

    return peer_compiled(case.model, _inputs(case, case.points()[0]), case), []


CONVERTERS = {"onnx-bridge": _ours, "Torch-TensorRT": _peer}


def _fresh_sizes(case: Case, checked: Sequence[Sizes]) -> list[Sizes]:
    """Checked ones only where the range has no others."""
    draw, spans = random.Random(0), case.ranges.items()
    drawn = {tuple(draw.randint(low, high) for _, (low, _, high) in spans): 0 for _ in range(50)}
    found = [dict(zip(case.ranges, sizes, strict=True)) for sizes in drawn]
    return sorted(found, key=lambda sizes: sizes in checked)[:_SIZES_COMPARED]


def _compare(actual: Any, expected: Any) -> None:
    for found, right in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        # Untrained networks give tiny outputs, which a fixed absolute tolerance would let pass.
        typical = right.double().square().mean().sqrt().nan_to_num().item()
        scale = _TOLERANCE if right.is_floating_point() else 0
        torch.testing.assert_close(found, right, rtol=scale, atol=scale * typical, equal_nan=True)


def _as_sets(actual: Any, expected: Any) -> tuple[Any, Any]:
    """Of [images, rows, ...] each. Near ties reorder detections, and decide on a few."""
    leaves = [[t[..., None] if t.dim() == 2 else t for t in each] for each in (actual, expected)]
    found, right = (torch.cat(each, -1).double() for each in leaves)
    nearest = torch.cdist(right, found).min(-1)
    kept = nearest.values.topk(right.shape[1] - _TIED_ROWS, largest=False).indices
    images = torch.arange(len(right), device=right.device)[:, None]
    partners = nearest.indices[images, kept]
    return [t[images, partners] for t in actual], [t[images, kept] for t in expected]


def _paired(name: str, *results: Any) -> Sequence[Any]:
    if "RTDetr" in name:
        return _as_sets(*map(tree_leaves, results))
    if "rcnn" in name:
        return _as_sets(*([t[None] for t in tree_leaves(result)] for result in results))
    return results


@torch.no_grad()
def outcome(name: str, converter: str, buckets: bool) -> tuple[str, str]:
    torch.manual_seed(0)
    case = MODELS[name]()
    model = case.model.eval().to(DEVICE)
    try:
        engine, checked = CONVERTERS[converter](case, buckets)
    except Exception as error:
        traceback.print_exc()
        return "refused" if isinstance(error, bridge.BridgeError) else "fails", summary(error)
    torch.backends.cudnn.allow_tf32 = False
    for sizes in _fresh_sizes(case, checked):
        inputs = _inputs(case, sizes)
        expected = model(*inputs)
        try:
            _compare(*_paired(name, engine(*inputs), expected))
        except Exception as error:
            traceback.print_exc()
            verdict = "wrong" if isinstance(error, AssertionError) else "fails"
            return verdict, f"at {sizes}: {summary(error)}"
    return "right", ""


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    Path(sys.argv[2]).write_text(json.dumps(outcome(*request)))
