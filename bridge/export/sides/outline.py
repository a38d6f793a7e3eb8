"""Tells whether a trace at special sizes, such as a batch of 1, did what a general trace does."""

from __future__ import annotations

import functools
from typing import Any

import sympy
import torch

from bridge import shapes
from bridge.export.named_sizes import symbols_in
from bridge.export.symbols import SYMBOLIC, Symbols
from bridge.export.tracing import Trace
from graph_fixes import formulas

aten = torch.ops.aten
_RESHAPING = (aten.expand, aten.view, aten.reshape, aten.slice, aten.alias, aten.contiguous)


def are_alike(traces: list[tuple[Trace, Symbols]], pinned: shapes.Sizes) -> bool:
    """Whether both make the same calls once the `pinned` sizes are filled in."""
    (first, _), (second, _) = traces
    constants, others = first.program.constants, second.program.constants
    return (
        first.result == second.result
        and constants.keys() == others.keys()
        and all(_is_same(constants[name], others[name]) for name in constants)
        and _outline(*traces[0], pinned) == _outline(*traces[1], pinned)
    )


def _is_same(first: Any, second: Any) -> bool:
    are_tensors = isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)
    return first is second or (are_tensors and first.dtype == second.dtype and first.equal(second))


def _opaque(formula: str, pinned: shapes.Sizes) -> sympy.Expr:
    filled = formulas.spelled(formulas.substituted(formulas.parse(formula), pinned))
    return sympy.Symbol(filled, integer=True) if isinstance(filled, str) else sympy.Integer(filled)


def _outline(trace: Trace, symbols: Symbols, pinned: shapes.Sizes) -> list[Any]:
    named = {str(symbol) for symbol in symbols_in(trace.shape_env).values()} & symbols.names.keys()
    dims = {s: dim for s, dim in symbols.names.items() if s not in named}
    names = shapes.names_in(dims.values())
    sizes = {name: sympy.Symbol(name, integer=True, positive=True) for name in names} | pinned
    values = {s: sympy.sympify(shapes.evaluate(dim, sizes)) for s, dim in dims.items()}
    values |= {s: _opaque(symbols.names[s], pinned) for s in named}
    places: dict[torch.fx.Node, str] = {}

    @functools.cache
    def filled(expression: sympy.Basic) -> str:
        own = {symbol: values.get(str(symbol), symbol) for symbol in expression.free_symbols}
        return str(expression.xreplace(own))

    def plain(value: Any) -> str:
        if isinstance(value, torch.fx.Node):
            return places.get(value) or plain(value.meta["val"])
        return filled(value.node.expr) if isinstance(value, SYMBOLIC) else repr(value)

    def shape(node: Any) -> list[str]:
        return list(map(plain, getattr(node.meta.get("val"), "shape", ())))

    calls: list[Any] = []
    for node in trace.program.graph.nodes:
        is_number = isinstance(value := node.meta.get("val"), (*SYMBOLIC, int, float))
        reads_data = (
            any(s.name not in values for s in value.node.expr.free_symbols)
            if isinstance(value, SYMBOLIC)
            else False
        )
        if (is_number and not reads_data) or "_assert" in str(node.target):
            continue
        is_reshaping = getattr(node.target, "overloadpacket", None) in _RESHAPING
        if is_reshaping and shape(node) == shape(node.args[0]):
            places[node] = places[node.args[0]]
            continue
        places[node] = f"%{len(calls)}"
        args, kwargs = node.args, node.kwargs
        if node.target is aten.slice.Tensor and args[2:3] == (None,):
            args = (*args[:2], 0, *args[3:])
        if node.target is aten.scaled_dot_product_attention.default and shape(args[1])[-2] == "1":
            # With one key, is_causal changes nothing, and models turn it off.
            args = (*args, *(None, 0.0)[len(args) - 3 :])[:5]
            kwargs = {name: value for name, value in kwargs.items() if name != "is_causal"}
        # The graphs inside torch.cond are not compared, and so count as different.
        target = node if node.op == "get_attr" else node.target
        calls.append((target, torch.fx.node.map_aggregate((args, kwargs), plain), shape(node)))
    return calls
