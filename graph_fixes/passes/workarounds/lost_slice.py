"""Keeps a tensor apart from its first entries, where both are read ahead of a reduction.

    (x - x[:1, :1]).var()
    self.norm(x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin)

    before: Slice, then a broadcast, Concat or Pad, then a reduction
    after:  a Gather for the Slice; or after it a CumSum over a new axis of one, which ends a kernel

The fused kernel reads the whole tensor in place of its slice, which differs once that has moved.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.passes.workarounds.nested_sums import FUSED, NORMALISING
from graph_fixes.passes.workarounds.short_chains import behind_a_scan
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.support import MOST_AXES

# How many nodes are followed from the slice.
_REACH = 12
_MOVES = frozenset({"Concat", "Pad"})
_ON_THE_WAY = FUSED | _MOVES | {"Slice", "Split"}


@rule("Slice", "Split", fault=Fault.LOST_SLICE)
def lost_slice(node: gs.Node, edit: Rewriter) -> Replacement:
    whole, part = node.inputs[0], node.outputs[0]
    if whole.dtype not in query.FLOAT_TYPES or not query.is_static(part.shape):
        return None
    if not query.is_static(whole.shape) or len(part.shape) >= MOST_AXES:
        return None
    cut = [axis for axis, size in enumerate(part.shape) if size != whole.shape[axis]]
    is_broadcast = all(part.shape[axis] == 1 for axis in cut)
    # A broadcast slice from elsewhere has not been seen to be safe.
    is_suspect = is_broadcast or _is_at_the_start(node)
    if not cut or not is_suspect or not _meets_the_whole(node, is_broadcast):
        return None
    results = edit.copy(node, node.inputs)
    if is_broadcast:
        return [behind_a_scan(results[0], edit), *results[1:]]
    for axis in cut:
        whole = edit.op("Gather", whole, np.arange(part.shape[axis]), axis=axis)
    return [whole, *results[1:]]


def _is_at_the_start(node: gs.Node) -> bool:
    if node.op == "Split":
        return True
    starts, axes, steps = (query.integers(query.operand(node, index)) for index in (1, 3, 4))
    if starts is None or set(steps or [1]) != {1}:
        return False
    sizes = (node.inputs[0].shape[axis] for axis in axes or range(len(starts)))
    return all(start == 0 or start <= -size for start, size in zip(starts, sizes, strict=True))


def _meets_the_whole(node: gs.Node, is_broadcast: bool) -> bool:
    """Whether a reduction reads the slice at another place than it reads the tensor."""
    after = _readers(list(node.outputs[0].outputs))
    if not is_broadcast:
        after = _readers([reader for reader in after if reader.op in _MOVES])
    others = (each for each in node.inputs[0].outputs if each is not node)
    # A slice from elsewhere is read as it should be.
    others = (each for each in others if each.op != "Slice" or _is_at_the_start(each))
    shared = set(map(id, _readers(list(others))))
    return any(id(each) in shared and each.op in query.REDUCTIONS | NORMALISING for each in after)


def _readers(first: list[gs.Node]) -> list[gs.Node]:
    """These, and the nodes after them that may be in the same kernel."""
    found = new = {id(node): node for node in first}
    for _ in range(_REACH):
        tensors = (t for node in new.values() if node.op in _ON_THE_WAY for t in node.outputs)
        new = {id(n): n for tensor in tensors for n in tensor.outputs if id(n) not in found}
        found = found | new
    return list(found.values())
