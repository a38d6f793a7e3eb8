"""Keeps a tensor apart from the slice of it that is broadcast against it, ahead of a reduction.

    (x - x[:1, :1]).var()

    before: Slice, Sub, ReduceMean
    after:  a CumSum over a new axis of one after the Slice

The fused kernel reads the whole tensor in place of its slice.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.passes.workarounds.nested_sums import FUSED, NORMALISING
from graph_fixes.passes.workarounds.short_chains import behind_a_scan
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.support import MOST_AXES

# How many nodes are followed from the slice.
_REACH = 8


@rule("Slice", fault=Fault.LOST_SLICE)
def lost_slice(node: gs.Node, edit: Rewriter) -> Replacement:
    whole, part = node.inputs[0], node.outputs[0]
    if whole.dtype not in query.FLOAT_TYPES or not query.is_static(part.shape):
        return None
    if not query.is_static(whole.shape) or len(part.shape) >= MOST_AXES:
        return None
    if any(size not in (1, all_) for size, all_ in zip(part.shape, whole.shape, strict=True)):
        return None
    shared = {id(reader): reader for reader in _readers(whole, node)}
    meeting = [reader for reader in _readers(part, node) if id(reader) in shared]
    if not any(reader.op in query.REDUCTIONS | NORMALISING for reader in meeting):
        return None
    return behind_a_scan(edit.copy(node, node.inputs)[0], edit)


def _readers(tensor: gs.Tensor, but: gs.Node) -> list[gs.Node]:
    """The nodes that may be in one kernel with the first reader of `tensor`."""
    found: dict[int, gs.Node] = {id(but): but}
    tensors = [tensor]
    for _ in range(_REACH):
        new = {id(n): n for tensor in tensors for n in tensor.outputs if id(n) not in found}
        found |= new
        tensors = [node.outputs[0] for node in new.values() if node.op in FUSED and node.outputs]
    return [node for node in found.values() if node is not but]
