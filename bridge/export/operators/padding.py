"""Padding up to a multiple, with a short formula for the new length.

    pad = max((math.ceil(n / stride) - 1) * stride + kernel - n, 0)

As written, the formula of a length would double with each such layer, and so would sympy's time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from bridge.export.named_sizes import symbols_in
from bridge.export.operators.rules import Rules
from bridge.export.symbols import NoFormulaError, Symbols
from graph_fixes import formulas

RULES = Rules()

_MOST_SIZES = 2**22


@RULES.intercepts(F.pad)
def _pad(input: Tensor, pad: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    widths = list(pad)
    for index, length in zip(range(0, len(pad) - 1, 2), reversed(input.shape), strict=False):
        before, after = pad[index : index + 2]
        is_computed = any(isinstance(width, torch.SymInt) for width in (before, after))
        if is_computed and (total := _as_multiple(length, length + before + after)) is not None:
            widths[index + 1] = total - length - before
    return F.pad(input, widths, *args, **kwargs)


def _as_multiple(length: Any, total: Any) -> Any:
    """As `(length + lead) // step * step + rest`, if it is that at every size of the range."""
    if (values := _at_every_size(length, total)) is None:
        return None
    lengths, totals = values
    step = int(np.gcd.reduce(totals - totals[0]))
    if step < 2:
        return None
    lead = -int(lengths[totals > totals.min()].min()) % step
    rests = totals - (lengths + lead) // step * step
    return (length + lead) // step * step + int(rests[0]) if np.ptp(rests) == 0 else None


def _at_every_size(*numbers: Any) -> list[np.ndarray] | None:
    if not all(isinstance(n, torch.SymInt) and not has_free_unbacked_symbols(n) for n in numbers):
        return None
    own, shape_env = [number.node.expr for number in numbers], numbers[0].node.shape_env
    meanings = {symbol: expression for expression, symbol in symbols_in(shape_env).items()}
    used = list(own)
    for expression in used:
        used += [meanings.pop(symbol) for symbol in expression.free_symbols & meanings.keys()]
    roots = {s for each in used for s in each.free_symbols} - {*symbols_in(shape_env).values()}
    # sympy regroups floats, which then round otherwise.
    if len(roots) != 1 or any(each.has(sympy.Float) for each in used):
        return None
    span = shape_env.var_to_range[root := roots.pop()]
    if not span.upper - span.lower < _MOST_SIZES:
        return None
    sizes, symbols = np.arange(int(span.lower), int(span.upper) + 1), Symbols({str(root): "size"})
    symbols.add_named(shape_env)
    try:
        trees = list(map(symbols.formula, own))
    except NoFormulaError:
        return None
    return [np.broadcast_to(formulas.value_of(t, {"size": sizes}), sizes.shape) for t in trees]
