"""Resolves the -1 of a Reshape where it stands for a fixed size, and keeps it legal elsewhere.

    heads = x.view(batch, seq, -1, 64)

    before: Reshape(x, Concat(batch, seq, -1, 64)) with allowzero=1
    after:  Reshape(x, Concat(batch, seq, 12, 64))

TensorRT treats the -1 as a dynamic size, which keeps it from fusing attention and from building
layers that need their channel count. An empty tensor also leaves -1 undefined.
"""

from __future__ import annotations

import math
from collections import Counter

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.sizes import sizes
from graph_fixes.target import Dim


@rule("Reshape")
def reshape_wildcard(node: gs.Node, edit: Rewriter) -> Replacement:
    source, result = node.inputs[0], node.outputs[0]
    wanted = sizes(node.inputs[1])
    numbers = [size.number for size in wanted or ()]
    if wanted is None or numbers.count(-1) != 1 or query.rank(result) != len(wanted):
        return None
    axis = numbers.index(-1)
    size = result.shape[axis]
    if not isinstance(size, int) and source.shape is not None:
        size = _quotient(source.shape, [*result.shape[:axis], *result.shape[axis + 1 :]])
    if not isinstance(size, int) or size == 0:
        return None
    result.shape = [*result.shape[:axis], size, *result.shape[axis + 1 :]]
    target = edit.vector(*wanted[:axis], size, *wanted[axis + 1 :])
    return edit.op("Reshape", source, target, **node.attrs)


def _quotient(whole: list[Dim], others: list[Dim]) -> int | None:
    """The product of `whole` over that of `others`, if the dynamic sizes cancel."""
    dynamic = [Counter(dim for dim in dims if not isinstance(dim, int)) for dims in (whole, others)]
    if dynamic[0] != dynamic[1] or None in dynamic[0]:
        return None
    total, taken = (math.prod(d for d in dims if isinstance(d, int)) for dims in (whole, others))
    return total // taken if taken and total % taken == 0 else None
