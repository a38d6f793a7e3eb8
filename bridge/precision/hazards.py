"""Nodes that half precision is known to harm, whatever the example, such as masks and norms."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
import onnx_graphsurgeon as gs

from bridge.precision.geometry import geometry
from graph_fixes import Model, floats, query

# Node name -> why it stays in float32.
Kept = dict[str, str]

_MOVES = frozenset(
    "Cast Concat Expand Gather Identity Pad Reshape Slice Squeeze Tile Transpose Trilu "
    "Unsqueeze".split()
)
_CARRIES_MASK = _MOVES | {"Add", "Max", "Min", "Sub", "Where"}
_AFTER_EPSILON = frozenset({"Clip", "Expand", "Pow", "Reciprocal", "Sqrt"})
_SUMS = frozenset({"ReduceMean", "ReduceSum"})


def hazards(model: Model, precision: str, wide_modules: Collection[str] = ()) -> Kept:
    """`wide_modules` are the names of those that the model keeps out of float16."""
    kept = _named(geometry(model), "it computes boxes, or places between pixels")
    if precision == "fp16" and wide_modules:
        inside = [node for node in model.nodes() if _is_inside(model, node, wide_modules)]
        # Their results are added to the residual stream, which must then hold them.
        chain = _downstream(inside, lambda n: n.op == "Add" or n.op in _MOVES)
        kept.update(_named(chain, "the model keeps it, or a term of it, in float32"))
    for node in model.nodes():
        square = query.producer(node.inputs[0], "Pow", "Mul") if node.op in _SUMS else None
        if square and (square.op == "Pow" or square.inputs[0] is square.inputs[1]):
            chain = _downstream([node], lambda n: n.op in _AFTER_EPSILON or _adds_number(n))
            kept.update(_named([square, *chain], "a norm written by hand"))
        # bfloat16 has the range of float32.
        for value in _numbers(node) if precision == "fp16" else ():
            if 0 < abs(value) < floats.FLOAT16_SMALLEST:
                chain = _downstream([node], lambda n: n.op in _AFTER_EPSILON)
                kept.update(_named(chain, f"{value:.3g} is too small for float16"))
            elif floats.FLOAT16_LARGEST < -value < np.inf and node.op != "Clip":
                chain = _downstream([node], lambda n: n.op in _CARRIES_MASK)
                kept.update(_named(chain, f"a mask of {value:.3g} does not fit in float16"))
    return kept


def _is_inside(model: Model, node: gs.Node, modules: Collection[str]) -> bool:
    origin = model.origins.get(node.name)
    is_named = origin is not None and any(f".{name}." in f".{origin.module}." for name in modules)
    return is_named and any(tensor.dtype in query.FLOAT_TYPES for tensor in node.outputs)


def _numbers(node: gs.Node) -> Iterator[float]:
    """The single floating-point constants that the node reads."""
    for tensor in (*node.inputs, node.attrs.get("value")):
        is_float = isinstance(tensor, gs.Constant) and tensor.dtype in query.FLOAT_TYPES
        if is_float and (value := query.scalar(tensor)) is not None:
            yield float(value)


def _adds_number(node: gs.Node) -> bool:
    return node.op in ("Add", "Div", "Max", "Mul") and any(True for _ in _numbers(node))


def _downstream(nodes: list[gs.Node], passes_on: Callable[[gs.Node], bool]) -> list[gs.Node]:
    """`nodes`, the readers that pass their values on, and the readers at which those end."""
    found = {node.name: node for node in nodes}
    pending = list(nodes)
    while pending:
        for reader in (reader for tensor in pending.pop().outputs for reader in tensor.outputs):
            # Attention takes a saturated mask, and in float32 would not be fused.
            if reader.name not in found and reader.op != "Attention":
                found[reader.name] = reader
                pending += [reader] if passes_on(reader) else []
    return list(found.values())


def _named(nodes: Iterable[gs.Node], why: str) -> Kept:
    return dict.fromkeys((node.name for node in nodes), why)
