"""Nodes that compute a formula from the inputs' shapes, with exactly Python's result.

TensorRT has no float64, and ONNX divides integers towards zero. So a formula with floats becomes
one of integers that is shown to equal it at every size, or else a table.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import onnx_graphsurgeon as gs

from bridge.export.operators.rules import UnsupportedError
from bridge.export.scaled_sizes import scaled
from bridge.shapes import Dim
from graph_fixes import Model, formulas, spans
from graph_fixes.build import Builder
from graph_fixes.formulas import Tree, make

LARGEST_TABLE = 2**22
# Each adds 20 ms to the build, and 2 KB to the plan.
MOST_STEPS = 2**10
# TensorRT takes a size that is computed from a longer tensor for one that depends on the data.
_LONGEST_SHAPE = 64
_FINEST_FRACTION = 10**6
_OPERATORS = {
    "abs": "Abs",
    "add": "Add",
    "and": "And",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "not": "Not",
    "or": "Or",
    "sub": "Sub",
}
_FLOAT_OPERATORS = {"truediv": "Div", "pow": "Pow", "sqrt": "Sqrt", "sin": "Sin", "cos": "Cos"}


class SizeNodes:
    """The nodes gather in `edit.nodes`. They read the graph's inputs alone, and so may go first."""

    def __init__(self, model: Model, dims: Sequence[Sequence[Dim]], ranges: spans.Ranges) -> None:
        self.edit = Builder(model, None)
        # By tensor name: the formula of each scalar that was made here.
        self.formulas: dict[str, Tree] = {}
        self._ranges = ranges
        self._axes = [
            (formulas.parse(dim), tensor, axis)
            for tensor, shape in zip(model.graph.inputs, dims, strict=True)
            for axis, dim in enumerate(shape)
        ]
        self._made: dict[str, gs.Tensor] = {}

    def scalar(self, tree: Tree) -> gs.Tensor:
        """Of type int64, bool or float32."""
        if (key := repr(tree)) not in self._made:
            is_float = formulas.is_float(tree)
            made = (
                self._float(tree) if is_float else self._whole(spans.simplified(tree, self._ranges))
            )
            self._made[key] = made
            if not is_float:
                self.formulas[made.name] = tree
        return self._made[key]

    def vector(self, trees: Sequence[Tree], dtype: np.typing.DTypeLike = np.int64) -> gs.Tensor:
        parts = [
            int(tree) if isinstance(tree, int) else self.edit.unsqueeze(self._integer(tree), 0)
            for tree in trees
        ]
        return self.edit.cast(self.edit.vector(*parts), dtype)

    def _integer(self, tree: Tree) -> gs.Tensor:
        return self.edit.cast(self.scalar(tree), np.int64)

    def _whole(self, tree: Tree) -> gs.Tensor:
        edit = self.edit
        if not isinstance(tree, tuple | str):
            return edit.const(tree, np.bool_ if isinstance(tree, bool) else np.int64)
        for dim, tensor, axis in self._axes:
            if dim == tree:
                return edit.squeeze(edit.op("Shape", tensor, start=axis, end=axis + 1), 0)
        if isinstance(tree, str):
            return self._solved(tree)
        operation, *parts = tree
        if any(map(formulas.is_float, parts)):
            if len(formulas.names_in(tree)) > 1 and (exact := self._scaled(tree)) is not None:
                return exact
            same = _in_integers(tree)
            is_same = same is not None and spans.never(make("ne", same, tree), self._ranges)
            if is_same or same is None or operation in formulas.COMPARISONS:
                return self.scalar(same) if is_same else self._looked_up(tree)
            # What floats add to the fraction changes far less often than the result does.
            return edit.op("Add", self.scalar(same), self._looked_up(make("sub", tree, same)))
        if operation in ("floordiv", "mod"):
            return self._divided(operation, *parts)
        if operation in ("floor", "ceil", "int", "round"):
            return self.scalar(parts[0])
        if operation == "ne":
            return edit.op("Not", self.scalar(("eq", *parts)))
        if operation == "if":
            return edit.op("Where", self._truth(parts[0]), *map(self._integer, parts[1:]))
        if operation == "pow" and isinstance(parts[1], int) and parts[1] > 0:
            operation, parts = "mul", [parts[0]] * parts[1]
        if operation not in _OPERATORS:
            return self._looked_up(tree)
        operands = map(self._truth if operation in ("and", "or", "not") else self._integer, parts)
        if operation in ("abs", "neg", "not"):
            return edit.op(_OPERATORS[operation], *operands)
        return functools.reduce(functools.partial(edit.op, _OPERATORS[operation]), operands)

    def _scaled(self, tree: Tree) -> gs.Tensor | None:
        """A table over several sizes would be too large."""
        same = scaled(tree, self._ranges)
        if same is None or not spans.never(make("ne", same, tree), self._ranges):
            return None
        # TensorRT reserves memory by the bounds that it can see.
        return self.edit.clamp(self.scalar(same), *self._span(tree))

    def _truth(self, tree: Tree) -> gs.Tensor:
        return self.edit.cast(self.scalar(tree), np.bool_)

    def _solved(self, name: str) -> gs.Tensor:
        """A size that stands alone on no axis, as `past` in "past+seq"."""
        holding = [dim for dim, _, _ in self._axes if name in formulas.names_in(dim)]
        alone = {dim for dim, _, _ in self._axes}
        dim = min(holding, key=lambda dim: len(set(formulas.names_in(dim)) - alone))
        at_zero, at_one = (formulas.substituted(dim, {name: size}) for size in (0, 1))
        rest = self.edit.op("Sub", self.scalar(dim), self.scalar(at_zero))
        return self.edit.op("Div", rest, self.scalar(make("sub", at_one, at_zero)))

    def _divided(self, operation: str, top: Tree, bottom: Tree) -> gs.Tensor:
        """By 0 it gives 0, as in `formulas`: a side's condition may be proved on that."""
        least, most = self._span(bottom)
        found = self._of_naturals(operation, top, bottom, least)
        is_zero = self.scalar(make("eq", bottom, 0)) if least <= 0 <= most else None
        return found if is_zero is None else self.edit.op("Where", is_zero, self.scalar(0), found)

    def _of_naturals(self, operation: str, top: Tree, bottom: Tree, least: int) -> gs.Tensor:
        """With operands that are never negative, on which all runtimes agree."""
        edit, (low, _) = self.edit, self._span(top)
        if least < 0:
            flipped = make("if", make("lt", bottom, 0), make("neg", top), top)
            quotient = make("floordiv", flipped, make("abs", bottom))
            rest = make("sub", top, make("mul", quotient, bottom))
            return self.scalar(rest if operation == "mod" else quotient)
        divisor = self._integer(bottom if least else make("max", bottom, 1))
        lift = -(min(low, 0) // max(least, 1))
        lifted = self._integer(top)
        if lift:
            lifted = edit.op("Add", lifted, edit.op("Mul", divisor, lift))
        if operation == "mod":
            return edit.op("Mod", lifted, divisor)
        quotient = edit.op("Div", lifted, divisor)
        return edit.op("Sub", quotient, lift) if lift else quotient

    def _span(self, tree: Tree) -> tuple[int, int]:
        if (span := spans.span_of(tree, self._ranges)) is None:
            raise _too_wide(tree)
        return span

    def _looked_up(self, tree: Tree) -> gs.Tensor:
        by_names = {name: name for name in formulas.names_in(tree)}
        by_parts: dict[Tree, str] = {}
        outer = (tree[0], *(_without_whole_parts(part, by_parts) for part in tree[1:]))
        tables = [
            (formula, keys, {name: self._span(key) for key, name in keys.items()})
            for formula, keys in ((tree, by_names), (outer, by_parts))
        ]
        formula, keys, box = min(tables, key=lambda table: spans.volume(table[2]))
        if spans.volume(box) > LARGEST_TABLE:
            raise _too_wide(tree)
        place: Tree = 0
        for key, name in keys.items():
            low, high = box[name]
            place = make("add", make("mul", place, high - low + 1), make("sub", key, low))
        table = formulas.value_of(formula, spans.grid(box)).reshape(-1)
        # Where Python would raise, the entry is never used.
        numbers = np.where(table == np.iinfo(np.int64).min, 0, table).astype(np.int64)
        if np.count_nonzero(np.diff(numbers)) > MOST_STEPS:
            raise _too_wide(tree)
        found = self._stepped(numbers, self._integer(place))
        # TensorRT reserves memory by the bounds that it can see.
        bounded = self.edit.clamp(found, int(numbers.min()), int(numbers.max()))
        return self.edit.cast(bounded, table.dtype)

    def _stepped(self, table: np.ndarray, place: gs.Tensor) -> gs.Tensor:
        """`table[place]`, as its first entry plus each step up to there."""
        edit, steps = self.edit, np.diff(table)
        found, places = edit.const(table[0]), np.flatnonzero(steps)
        for start in range(0, len(places), _LONGEST_SHAPE):
            part = places[start : start + _LONGEST_SHAPE]
            taken = edit.op("Where", edit.op("Greater", place, part), edit.const(steps[part]), 0)
            found = edit.op("Add", found, edit.reduce("ReduceSum", taken, [0]))
        return found

    def _float(self, tree: Tree) -> gs.Tensor:
        if not isinstance(tree, tuple):
            return self.edit.const(tree, np.float32)
        operation, edit = tree[0], self.edit
        parts = [edit.cast(self.scalar(part), np.float32) for part in tree[1:]]
        if operation == "float":
            return parts[0]
        if operation == "if":
            return edit.op("Where", self._truth(tree[1]), *parts[1:])
        if operation == "log2":
            return edit.op("Div", edit.op("Log", *parts), math.log(2))
        if operation not in (known := _OPERATORS | _FLOAT_OPERATORS):
            raise UnsupportedError(
                f"{formulas.spelled(tree)} has no translation.", "compute it on a tensor."
            )
        return edit.op(known[operation], *parts)


def _too_wide(tree: Tree) -> UnsupportedError:
    return UnsupportedError(
        f"{formulas.spelled(tree)} takes a table to be exact, "
        f"and over these ranges that has more than {LARGEST_TABLE} entries "
        f"or {MOST_STEPS} changes of value.",
        "compute it in integers, as n * 7 // 10, or narrow the profiles.",
    )


def _without_whole_parts(tree: Tree, names: dict[Tree, str]) -> Tree:
    """With a name in place of each largest part that is an integer."""
    if not formulas.names_in(tree):
        return tree
    if not formulas.is_float(tree):
        return names.setdefault(tree, f"part {len(names)}")
    return tree[0], *(_without_whole_parts(part, names) for part in tree[1:])


def _in_integers(tree: Tree) -> Tree | None:
    """What a rounding or a comparison of floats would be if floats were exact fractions."""
    operation, *parts = tree
    fractions = [found for found in map(_fraction, parts) if found is not None]
    if len(fractions) != len(parts):
        return None
    top, bottom = fractions[0]
    if operation in formulas.COMPARISONS:
        other_top, other_bottom = fractions[1]
        return make(operation, make("mul", top, other_bottom), make("mul", other_top, bottom))
    if operation in ("floor", "int"):
        return make("floordiv", top, bottom)
    if operation == "ceil":
        return make("floordiv", make("add", top, make("sub", bottom, 1)), bottom)
    if operation != "round":
        return None
    top, bottom = make("add", make("mul", top, 2), bottom), make("mul", bottom, 2)
    # A half goes to the even number.
    is_odd_half = make("eq", make("mod", top, make("mul", bottom, 2)), bottom)
    return make("sub", make("floordiv", top, bottom), make("if", is_odd_half, 1, 0))


def _fraction(tree: Tree) -> tuple[Tree, Tree] | None:
    if not formulas.is_float(tree):
        return tree, 1
    if isinstance(tree, float):
        if not math.isfinite(tree):
            return None
        return Fraction(tree).limit_denominator(_FINEST_FRACTION).as_integer_ratio()
    parts = [found for found in map(_fraction, tree[1:]) if found is not None]
    if len(parts) != len(tree) - 1:
        return None
    (a, b), (c, d) = parts[0], parts[-1]
    if tree[0] in ("float", "neg"):
        return (a if tree[0] == "float" else make("neg", a)), b
    if tree[0] in ("add", "sub"):
        return make(tree[0], make("mul", a, d), make("mul", c, b)), make("mul", b, d)
    if tree[0] in ("mul", "truediv"):
        c, d = (c, d) if tree[0] == "mul" else (d, c)
        return make("mul", a, c), make("mul", b, d)
    return None
