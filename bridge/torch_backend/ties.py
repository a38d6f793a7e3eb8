"""Sizes that dynamo names apart, though the model needs them to move together.

An engine's profile is a box, and every corner of it must be a call that the model can run.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence

import sympy

from bridge.shapes import Sizes
from bridge.torch_backend.values import TensorInfo

# A size -> what it equals, in sizes that are not tied themselves.
Ties = dict[sympy.Symbol, sympy.Expr]


def required(guards: Collection[sympy.Expr]) -> list[sympy.Expr]:
    """What the guards hold at zero: a mask no shorter and no longer than past + seq, say."""
    at_most_zero = {g.lts - g.gts for g in guards if isinstance(g, sympy.Le | sympy.Ge)}
    equalities = {g.lhs - g.rhs for g in guards if isinstance(g, sympy.Eq)}
    return sorted(equalities | {d for d in at_most_zero if -d in at_most_zero}, key=str)


def likely(tensors: Iterable[TensorInfo], calls: Sequence[Sizes]) -> list[sympy.Expr]:
    """One axis of tensors that are otherwise alike, and equal in every call so far.

    Fake tensors do not check that there are as many values as keys, so no guard says it.
    """
    alike: dict[object, dict[sympy.Symbol, None]] = {}
    for info in tensors:
        fixed = tuple(size if size.is_Integer else None for size in info.shape)
        for axis, size in enumerate(info.shape):
            if size.is_Symbol and size.name in calls[0]:
                history = tuple(call[size.name] for call in calls)
                alike.setdefault((fixed, axis, history), {})[size] = None
    return [b - a for sizes in alike.values() for a, b in itertools.pairwise(sizes)]


def solve(zeros: Iterable[sympy.Expr], sizes: Sizes) -> Ties:
    """Each is solved for its largest size, which is then a sum of the others."""
    ties: Ties = {}
    for given in zeros:
        zero = sympy.expand(given.xreplace(ties))
        for symbol in sorted(zero.free_symbols, key=lambda s: (-sizes[s.name], s.name)):
            value = sympy.expand(symbol - zero * zero.coeff(symbol))
            if abs(zero.coeff(symbol)) == 1 and symbol not in value.free_symbols:
                ties = {name: tie.xreplace({symbol: value}) for name, tie in ties.items()}
                ties[symbol] = value
                break
    return ties
