"""Finds the branches on sizes that may need no sides, and rewrites them."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Collection
from typing import Any

from bridge.export.flow.snippets import HOOKS, ON_SIZES, hook, later, setting, statements, undecided

_ARITHMETIC = frozenset("abs ceil divmod floor int max min round size".split())
_FITTING = frozenset("contiguous interpolate pad".split())
_OPERANDS = (ast.Attribute, ast.Constant, ast.List, ast.Name, ast.Slice, ast.Subscript, ast.Tuple)
_OPERATIONS = (ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.UnaryOp)
_STATEMENTS = (ast.Assign, ast.AugAssign, ast.If, ast.Pass)

Branch = ast.If | ast.IfExp


def may_need_no_sides(node: Branch, tensors: Collection[str] = ()) -> bool:
    """Both sides must be able to run with no effect but on local variables.

    `tensors` are variables that are known to be no numbers.
    """
    return _fits(node) or (_has_only(node, _ARITHMETIC) and _operands(node).isdisjoint(tensors))


def _fits(node: Branch) -> bool:
    """Whether it has one side, of plain assignments, which pads, crops or resizes."""
    if not isinstance(node, ast.If) or node.orelse or not _has_only(node, _ARITHMETIC | _FITTING):
        return False
    values = [part.value for part in node.body if isinstance(part, ast.Assign)]
    return len(values) == len(node.body) and any(
        _called(value) in _FITTING or _has_slice(value) for value in values
    )


def _has_slice(value: ast.expr) -> bool:
    is_item = isinstance(value, ast.Subscript) and isinstance(value.value, ast.Name)
    return is_item and any(isinstance(part, ast.Slice) for part in ast.walk(value))


def _called(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", getattr(function, "attr", ""))


def _operands(node: ast.AST) -> set[str]:
    """The variables that it uses themselves, and not for an attribute such as `shape`."""
    if isinstance(node, ast.Name | ast.Attribute):
        return {node.id} if isinstance(node, ast.Name) else set()
    return {name for part in ast.iter_child_nodes(node) for name in _operands(part)}


def _has_only(branch: Branch, functions: Collection[str]) -> bool:
    def is_harmless(node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            return _called(node) in functions
        if isinstance(node, ast.Attribute | ast.Subscript):
            return isinstance(node.ctx, ast.Load)
        is_allowed = isinstance(node, (*_OPERANDS, *_OPERATIONS, *_STATEMENTS))
        return is_allowed or not isinstance(node, ast.expr | ast.stmt)

    return all(map(is_harmless, ast.walk(branch)))


class Selecting(ast.NodeTransformer):
    """Of one such branch, and those inside it."""

    _numbers = itertools.count()

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        self.generic_visit(node)
        made = hook(
            "selected", undecided(node.test, ON_SIZES), later(node.body), later(node.orelse)
        )
        return ast.copy_location(made, node)

    def visit_If(self, node: ast.If) -> Any:
        found = (part for part in ast.walk(node) if isinstance(part, ast.Name))
        names = sorted({name.id for name in found if isinstance(name.ctx, ast.Store)})
        kind = "Fitting" if _fits(node) else "Selection"
        self.generic_visit(node)
        own = f"_bridge_selection_{next(self._numbers)}"
        text = (
            f"{own} = {HOOKS}.{kind}(TEST, {names}, locals())\n"
            f"for _bridge_holds in {own}:\n"
            f" with {own}.side():\n"
            "  if _bridge_holds: FIRST\n"
            "  else: SECOND\n"
            " SETTING"
        )
        after = setting(names, f"{own}.after_side(locals())", node)
        test = undecided(node.test, ON_SIZES)
        return statements(text, node, TEST=test, FIRST=node.body, SECOND=node.orelse, SETTING=after)
