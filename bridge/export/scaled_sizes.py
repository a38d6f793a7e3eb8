"""`int(n * (a / b))` of sizes, in integers that give exactly what float64 gives.

That is `n * a // b`, except where the division leaves nothing: `int(49 * (1 / 49))` is 0. Then the
result is one less if `a / b` was rounded down by so much that the product's rounding leaves it so.
"""

from __future__ import annotations

import functools

from graph_fixes import formulas, spans
from graph_fixes.formulas import Tree, make

_MANTISSA = 52
# Of sizes. It keeps every product below 2^62.
_MOST_BITS = 15


def scaled(tree: Tree, ranges: spans.Ranges) -> Tree | None:
    """The same value with no floats. The factor may be the least or greatest of such ratios."""
    if tree[0] not in ("int", "floor") or not isinstance(tree[1], tuple) or tree[1][0] != "mul":
        return None
    size, factor = sorted(map(_bare, tree[1][1:]), key=formulas.is_float)
    if formulas.is_float(size) or not isinstance(factor, tuple):
        return None
    if factor[0] in ("min", "max"):  # Rounding keeps the order.
        each = [scaled(("int", ("mul", size, part)), ranges) for part in factor[1:]]
        return None if None in each else functools.reduce(functools.partial(make, factor[0]), each)
    if factor[0] != "truediv":
        return None
    top, bottom = map(_bare, factor[1:])
    limits = [spans.span_of(part, ranges) for part in (size, top, bottom)]
    known = [own for own in limits if own and own[0] >= 1 and own[1] < 2**_MOST_BITS]
    if len(known) < len(limits) or any(map(formulas.is_float, (top, bottom))):
        return None
    product = make("mul", size, top)
    whole = make("floordiv", product, bottom)
    is_even = make("eq", make("mod", product, bottom), 0)
    is_short = _falls_short(size, top, bottom, whole, ranges)
    return make("sub", whole, make("if", make("and", is_even, is_short), 1, 0))


def _bare(tree: Tree) -> Tree:
    if isinstance(tree, float) and tree.is_integer():
        return int(tree)
    return tree[1] if isinstance(tree, tuple) and tree[0] == "float" else tree


def _falls_short(size: Tree, top: Tree, bottom: Tree, whole: Tree, ranges: spans.Ranges) -> Tree:
    # With top lifted, the ratio is 1 or more, and lies between `unit` and twice that.
    lift = 2 ** (spans.span_of(bottom, ranges) or (1, 1))[1].bit_length()
    lifted = make("mul", top, lift)
    unit = _power_up_to(make("floordiv", lifted, bottom), ranges)
    # What the division leaves after the last bit of its result: lifted * 2^52 / unit % bottom.
    first = 2 * _MOST_BITS
    rest = make("mod", make("mul", lifted, make("floordiv", 2**first, unit)), bottom)
    rest = make("mod", make("mul", rest, 2 ** (_MANTISSA - first)), bottom)
    is_rounded_down = make("lt", make("mul", rest, 2), bottom)
    # The product lacks size * rest / bottom of the ratio's last places. Just below `whole`, half
    # the distance between floats is `below` * 2^-54. A tie goes to `whole`, which is even.
    below = _power_up_to(make("mul", make("sub", whole, 1), 2), ranges)
    lack = make("mul", make("mul", make("mul", size, rest), unit), 4)
    return make(
        "and", is_rounded_down, make("gt", lack, make("mul", make("mul", below, lift), bottom))
    )


def _power_up_to(number: Tree, ranges: spans.Ranges) -> Tree:
    """The greatest power of two that is no more than it."""
    low, high = spans.span_of(number, ranges) or (1, 2 ** (2 * _MOST_BITS))
    found: Tree = 2 ** (max(low, 1).bit_length() - 1)
    for bits in range(max(low, 1).bit_length(), high.bit_length()):
        found = make("if", make("ge", number, 2**bits), 2**bits, found)
    return found
