"""The questions about sizes that a trace asks: who asked, and which need no record."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from bridge.export.operators.rules import UnsupportedError

aten = torch.ops.aten

_SYMBOLIC_FILES = ("sym_node.py", "symbolic_shapes.py", "recording.py")


def listen(shape_env: Any, on_guard: Callable[[int, Any], None]) -> None:
    """`on_guard` gets the index of each new guard, and the expression that was asked for."""
    evaluate = shape_env.evaluate_expr

    def evaluate_expr(expression: Any, hint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if _is_about_layout(expression, hint, sys._getframe(1)):
            return sympy.sympify(hint)
        count = len(shape_env.guards)
        result = evaluate(expression, hint, *args, **kwargs)
        for index in range(count, len(shape_env.guards)):
            on_guard(index, expression)
        return result

    shape_env.evaluate_expr = evaluate_expr


def _is_about_layout(expression: Any, hint: Any, frame: FrameType) -> bool:
    """Whether torch's C++ code found two sizes or strides unequal, as contiguity checks do.

    Were they equal it might save a copy, and compute the same. Where it needs them equal it says so
    in a guard that is kept; and `ask_ahead` asks for squeeze.
    """
    finds_unequal = hint is not None and isinstance(expression, sympy.Ne if hint else sympy.Eq)
    if not finds_unequal or 0 in expression.args:
        return False
    # C++ calls the symbolic node directly, where Python comes by way of `bool_` or `expect_true`.
    while frame.f_back and frame.f_code.co_filename.endswith(_SYMBOLIC_FILES):
        outermost, frame = frame.f_code, frame.f_back
        if not frame.f_code.co_filename.endswith(_SYMBOLIC_FILES):
            return outermost.co_qualname == "SymNode.guard_bool"
    return False


def ask_ahead(func: Any, args: Any, kwargs: Any) -> Any:
    """Asks what the call's result depends on, and what torch would assume or leave open.

    Returns the arguments to make the call with.
    """
    packet = getattr(func, "overloadpacket", func)
    if packet in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
        for part in args[1] if isinstance(args[1], tuple) else [args[1]]:
            if isinstance(part, slice):
                _ask_signs(part.start, part.stop)
        if packet is torch.Tensor.__getitem__:
            return args[0], _with_numbers(args[1])
    elif packet is aten.slice:
        _ask_signs(*args[2:4])
    elif packet in (torch.squeeze, torch.Tensor.squeeze, aten.squeeze) and args:
        return _with_plain_ones(*args, **kwargs), *args[1:]
    elif packet in (torch.Tensor.squeeze_, aten.squeeze_):
        plain = _with_plain_ones(*args, **kwargs)
        if plain is not args[0]:
            raise UnsupportedError("squeeze_ drops a dynamic axis.", "write x = x.squeeze(...).")
    return args


def settled(func: Any, result: Any) -> Any:
    """torch cannot tell that `x[4:5]` is 1 long where x is long enough, nor broadcast it."""
    if func is not torch.Tensor.__getitem__ or not isinstance(result, torch.Tensor):
        return result
    shape: Any = result.shape
    clipped = [
        axis
        for axis, size in enumerate(shape)
        if _is_from_sizes(size) and size.node.hint == 1 and "Min(" in str(size)
    ]
    return _with_plain_ones(result, clipped)


def _with_numbers(index: Any) -> Any:
    """torch 2.11 needs the value of an index with no axes, as in `x[scores.argmax()]`."""
    entries = index if isinstance(index, tuple) else (index,)
    tensors = [entry for entry in entries if isinstance(entry, torch.Tensor | list | bool)]
    if not tensors or not all(map(_is_traced_index, tensors)):
        return index
    return tuple(entry.item() if isinstance(entry, torch.Tensor) else entry for entry in entries)


def _is_traced_index(entry: Any) -> bool:
    return hasattr(entry, "fake_mode") and not entry.dim() and entry.dtype == torch.int64


def _is_from_sizes(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and not has_free_unbacked_symbols(number)


def _with_plain_ones(
    x: torch.Tensor, dim: Any = None, *more: int, axis: Any = None
) -> torch.Tensor:
    """torch squeezes no dynamic axis, even where it is 1."""
    dims = axis if dim is None else dim
    dims = range(x.dim()) if dims is None else [dims, *more] if isinstance(dims, int) else dims
    for index in dims:
        if -x.dim() <= index < x.dim() and _is_from_sizes(x.shape[index]) and x.shape[index] == 1:
            x = x.select(index, 0).unsqueeze(index)
    return x


def _ask_signs(*bounds: Any) -> None:
    """A slice with a bound of unknown sign gets a size that seems to depend on the data."""
    for bound in filter(_is_from_sizes, bounds):
        bool(bound < 0)
