"""torch's symbolic sizes as formulas of the user's sizes."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import re
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from bridge.export.named_sizes import NAMING, symbols_in
from graph_fixes import formulas
from graph_fixes.formulas import Tree, make

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_SYMBOL = re.compile(r"\bs\d+\b")
_SYMPY = {
    **formulas.SYNONYMS,
    "And": "and",
    "Or": "or",
    "Not": "not",
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "StrictGreaterThan": "gt",
    "GreaterThan": "ge",
    "floor": "floor",
}
_PYTHON: dict[Any, str] = {
    **{getattr(operator, name): name for name in "add sub mul neg truediv floordiv mod".split()},
    operator.pow: "pow",
    math.floor: "floor",
    math.ceil: "ceil",
    math.trunc: "int",
    torch.sym_int: "int",
    torch.sym_float: "float",
    torch.sym_max: "max",
    torch.sym_min: "min",
}


class NoFormulaError(Exception):
    """The value depends on the data, or on a function that formulas lack."""


def in_user_sizes(expression: str, size_names: Mapping[str, str]) -> str:
    if expression in size_names:
        return size_names[expression]

    def substitute(match: re.Match[str]) -> str:
        name = size_names.get(match[0], match[0])
        return name if name.isidentifier() else f"({name})"

    return _SYMBOL.sub(substitute, expression)


class Symbols:
    def __init__(self, names: Mapping[str, str], graph: torch.fx.Graph | None = None) -> None:
        """`names` maps torch's symbols to the user's sizes."""
        self.names = dict(names)
        # sympy regroups floats, so that n * 0.1 * 3 becomes n * 0.3, which rounds otherwise.
        self._as_written: dict[sympy.Basic, Tree] = {}
        # What Python would raise on, were it 0.
        self.divisors: list[Tree] = []
        for node in graph.nodes if graph else ():
            if node.target is NAMING and (tree := self.of_node(node.args[0])) is not None:
                self.names.setdefault(str(node.meta["val"].node._expr), str(formulas.spelled(tree)))
            if node.target in (operator.floordiv, operator.mod, operator.truediv):
                self.divisors += filter(None, [self.of_node(node.args[1])])
            if isinstance(value := node.meta.get("val"), SYMBOLIC):
                tree = self.of_node(node)
                if tree is not None and formulas.has_floats(tree):
                    self._as_written.setdefault(value.node.expr, tree)

    def add_named(self, shape_env: Any) -> None:
        """Those that the graph has not told of: a trace may have failed, or been decomposed."""
        for expression, symbol in symbols_in(shape_env).items():
            if str(symbol) not in self.names:
                with contextlib.suppress(NoFormulaError):
                    self.names[str(symbol)] = str(formulas.spelled(self.formula(expression)))

    def of_node(self, node: Any) -> Tree | None:
        """The formula of a number in a traced graph."""
        value = node.meta.get("val") if isinstance(node, torch.fx.Node) else node
        if not isinstance(value, SYMBOLIC):
            return value if isinstance(value, int | float) else None
        if value.node.expr in self._as_written:
            return self._as_written[value.node.expr]
        if node.target in _PYTHON and has_float_operand(node):
            parts = [self.of_node(argument) for argument in node.args]
            if None not in parts:
                return make(_PYTHON[node.target], *parts)
        try:
            return self.formula(value.node.expr)
        except NoFormulaError:
            return None

    def formula(self, expression: sympy.Basic) -> Tree:
        if expression in self._as_written:
            return self._as_written[expression]
        if expression.is_Symbol and str(expression) in self.names:
            return formulas.parse(self.names[str(expression)])
        if expression is sympy.true or expression is sympy.false:
            return bool(expression)
        if expression.is_Integer or expression.is_Float:
            return int(expression) if expression.is_Integer else float(expression)
        if expression.is_Add:
            return self._sum(expression)
        if expression.is_Mul or expression.is_Pow or expression.is_Rational:
            return self._product(expression)
        if isinstance(expression, sympy.Piecewise):
            pairs = [(self.formula(when), self.formula(value)) for value, when in expression.args]
            return functools.reduce(
                lambda rest, p: make("if", *p, rest), pairs[-2::-1], pairs[-1][1]
            )
        if (kind := type(expression).__name__) not in _SYMPY:
            raise NoFormulaError(str(expression))
        return make(_SYMPY[kind], *map(self.formula, expression.args))

    def dim(self, text: str, expression: sympy.Basic | None) -> str:
        """The name of a dimension in the graph. torch prints too few digits of a float."""
        try:
            if expression is not None and formulas.has_floats(tree := self.formula(expression)):
                return str(formulas.spelled(tree))
        except NoFormulaError:
            pass
        return in_user_sizes(text, self.names)

    def _sum(self, expression: sympy.Expr) -> Tree:
        total: Tree = 0
        for term in sorted(expression.as_ordered_terms(), key=_is_subtracted):
            is_taken = _is_subtracted(term) and total != 0
            total = make(
                "sub" if is_taken else "add", total, self.formula(-term if is_taken else term)
            )
        return total

    def _product(self, expression: sympy.Expr) -> Tree:
        top, bottom = sympy.fraction(expression)
        if bottom != 1:
            return make("truediv", self.formula(top), self.formula(bottom))
        if expression.is_Pow:
            return make("pow", *map(self.formula, expression.args))
        return functools.reduce(functools.partial(make, "mul"), map(self.formula, expression.args))


def _is_subtracted(term: sympy.Expr) -> bool:
    return bool(term.as_coeff_Mul()[0].is_negative)


def has_float_operand(node: torch.fx.Node) -> bool:
    values = (a.meta.get("val") if isinstance(a, torch.fx.Node) else a for a in node.args)
    return any(isinstance(value, float | torch.SymFloat) for value in values)
