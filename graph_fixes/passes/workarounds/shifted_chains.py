"""Keeps chains that combine a tensor with a shifted copy of itself short.

    for _ in range(16):
        x = x[1:] + x[:-1]      # also cumprod, cummax, and large scatters that add

    before: Slice, Slice, Add, sixteen times
    after:  a ReduceSum over a new axis of one after every third Add

The builder fuses the steps into one kernel that computes each of them anew for each place that it
is read at, so the kernel doubles with every step. After 13 steps it takes minutes to compile. The
sum changes no value, and ends the kernel.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.model import Model
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Changes, Pass, Replacement, Rewriter, rule
from graph_fixes.support import MOST_AXES
from graph_fixes.target import Target

_SHIFTS = frozenset({"Gather", "GatherElements", "GatherND", "Slice", "Split"})
_FUSED = query.ELEMENTWISE | _SHIFTS | {"Expand", "Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_MOST_DOUBLINGS = 3


def _run(model: Model, target: Target) -> Changes:
    ends = _kernel_ends(model)

    @rule()
    def end_kernels(node: gs.Node, edit: Rewriter) -> Replacement:
        if not any(tensor.name in ends for tensor in node.outputs):
            return None
        pairs = zip(node.outputs, edit.copy(node, node.inputs), strict=True)
        return [_summed(new, old, edit) if old.name in ends else new for old, new in pairs]

    return end_kernels.run(model, target) if ends else []


shifted_chains = Pass("shifted_chains", _run, Fault.DOUBLING_SHIFTS)


def _kernel_ends(model: Model) -> set[str]:
    """The tensors at which a kernel has doubled often enough."""
    # Sizes and constants are in no kernel, and so have no entry.
    doublings = {tensor.name: 0 for graph in model.graphs() for tensor in graph.inputs}
    ends = set()
    for node in model.nodes():
        before = [doublings[tensor.name] for tensor in node.inputs if tensor.name in doublings]
        if not before or node.op in query.READS_NO_VALUES:
            continue
        for tensor in node.outputs:
            count = max(before) if node.op in _FUSED else 0
            if _is_read_at_several_places(tensor):
                if count >= _MOST_DOUBLINGS and _can_be_summed(tensor):
                    ends.add(tensor.name)
                    count = 0
                count += 1
            doublings[tensor.name] = count
    return ends


def _is_read_at_several_places(tensor: gs.Tensor) -> bool:
    readers = [node for node in tensor.outputs if node.op in _FUSED]
    shifts = [node for node in readers if node.op in _SHIFTS and node.inputs[0] is tensor]
    return bool(shifts) and (len(readers) > 1 or len(shifts[0].outputs) > 1)


def _can_be_summed(tensor: gs.Tensor) -> bool:
    return tensor.dtype is not None and tensor.shape is not None and len(tensor.shape) < MOST_AXES


def _summed(tensor: gs.Tensor, like: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    tensor.dtype, tensor.shape = like.dtype, like.shape
    is_summable = tensor.dtype in query.FLOAT_TYPES or tensor.dtype == np.int64
    terms = tensor if is_summable else edit.cast(tensor, np.int32)
    return edit.cast(edit.reduce("ReduceSum", edit.unsqueeze(terms, -1), [-1]), like.dtype)
