"""Finds the branches that may only pick numbers, and rewrites them as a `Selection`."""

from __future__ import annotations

import ast
import itertools
from typing import Any

from bridge.export.flow.snippets import HOOKS, ON_SIZES, hook, later, setting, statements, undecided

_ARITHMETIC = frozenset("abs ceil divmod floor int max min round size".split())
_OPERANDS = (ast.Attribute, ast.Constant, ast.Name, ast.Subscript, ast.Tuple)
_OPERATIONS = (ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.UnaryOp)
_STATEMENTS = (ast.Assign, ast.AugAssign, ast.If, ast.Pass)


def is_selection(node: ast.AST) -> bool:
    """Whether both of its sides can run, with no effect but on local variables."""
    return isinstance(node, ast.If | ast.IfExp) and all(map(_is_harmless, ast.walk(node)))


def operands(node: ast.AST) -> set[str]:
    """The variables that it uses themselves, and not for an attribute such as `shape`."""
    if isinstance(node, ast.Name | ast.Attribute):
        return {node.id} if isinstance(node, ast.Name) else set()
    return {name for part in ast.iter_child_nodes(node) for name in operands(part)}


def _is_harmless(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return getattr(node.func, "id", getattr(node.func, "attr", "")) in _ARITHMETIC
    if isinstance(node, ast.Attribute | ast.Subscript):
        return isinstance(node.ctx, ast.Load)
    is_allowed = isinstance(node, (*_OPERANDS, *_OPERATIONS, *_STATEMENTS))
    return is_allowed or not isinstance(node, ast.expr | ast.stmt)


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
        self.generic_visit(node)
        own = f"_bridge_selection_{next(self._numbers)}"
        text = (
            f"{own} = {HOOKS}.Selection(TEST, {names}, locals())\n"
            f"for _bridge_holds in {own}:\n"
            f" with {own}.side():\n"
            "  if _bridge_holds: FIRST\n"
            "  else: SECOND\n"
            " SETTING"
        )
        after = setting(names, f"{own}.after_side(locals())", node)
        test = undecided(node.test, ON_SIZES)
        return statements(text, node, TEST=test, FIRST=node.body, SECOND=node.orelse, SETTING=after)
