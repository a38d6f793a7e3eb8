"""Gives a size with a long formula a symbol of its own.

    scale = min(800 / min(h, w), 1333 / max(h, w));  F.interpolate(x, scale_factor=scale)

Every later shape would hold that formula, and sympy would take minutes over each layer.
"""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, has_free_unbacked_symbols
from torch.utils._sympy import functions

_ROUNDINGS = (functions.CeilToInt, functions.FloorToInt, functions.RoundToInt, functions.TruncToInt)
_ATTRIBUTE = "onnx_bridge_named_sizes"

_LIBRARY = torch.library.Library("onnx_bridge", "FRAGMENT")
_LIBRARY.define("named_size(SymInt size) -> SymInt")
_LIBRARY.impl("named_size", lambda size: size, "CompositeExplicitAutograd")
# An operator, so that the program can be traced again with the same symbols.
NAMING = torch.ops.onnx_bridge.named_size.default


def named(size: Any) -> Any:
    """Other values, and sizes with short formulas, stay as they are."""
    if not isinstance(size, torch.SymInt) or has_free_unbacked_symbols(size):
        return size
    own = set(symbols_in(size.node.shape_env).values())
    parts = (part.free_symbols for part in size.node.expr.atoms(*_ROUNDINGS))
    return NAMING(size) if any(len(names) > 1 or names & own for names in parts) else size


def symbol_of(size: Any) -> Any:
    """Whatever its formula. A plain number stays one."""
    return NAMING(size) if isinstance(size, torch.SymInt) and size.node.expr.free_symbols else size


def symbols_in(shape_env: Any) -> dict[sympy.Expr, sympy.Symbol]:
    """By what they stand for, in the order in which they were made."""
    return getattr(shape_env, _ATTRIBUTE, {})


@torch.library.register_fake("onnx_bridge::named_size", lib=_LIBRARY)
def _symbol_for(size: Any) -> Any:
    if not isinstance(size, torch.SymInt):
        return size
    shape_env, expression, hint = size.node.shape_env, size.node.expr, size.node.hint
    if not hasattr(shape_env, _ATTRIBUTE):
        setattr(shape_env, _ATTRIBUTE, {})
        _hide_from_export(shape_env)
    known = symbols_in(shape_env)
    if expression not in known:
        source = ConstantSource(f"named_size_{len(known)}")
        symbol = shape_env.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
        shape_env._update_var_to_range(symbol, shape_env.bound_sympy(expression))
        known[expression] = symbol
    return shape_env.create_symintnode(known[expression], hint=hint)


def _hide_from_export(shape_env: Any) -> None:
    """torch.export can state conditions on its inputs' sizes alone. We read all of them later."""
    produce = shape_env.produce_guards

    def produce_guards(*args: Any, **kwargs: Any) -> Any:
        own = set(symbols_in(shape_env).values())
        others = [g for g in shape_env.guards if not shape_env.replace(g.expr).free_symbols & own]
        return produce(*args, **{**kwargs, "guards": others})

    shape_env.produce_guards = produce_guards
