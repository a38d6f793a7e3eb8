"""Pieces of rewritten code."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable
from typing import Any

HOOKS = "_onnx_bridge_flow"
# The hooks for `and`, `or` and `not`.
ON_VALUES = "every", "either", "negated"
ON_SIZES = "open_and", "open_or", "open_not"
_OF_SHAPES: dict[type, str] = {ast.Eq: "open_equal", ast.NotEq: "open_unequal"}


def hook(name: str, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(HOOKS, ast.Load()), name, ast.Load())
    return ast.Call(function, list(arguments), [])


def later(value: ast.expr, *parameters: str) -> ast.expr:
    arguments = ast.arguments([], [ast.arg(name) for name in parameters], None, [], [], None, [])
    return ast.copy_location(ast.Lambda(arguments, value), value)


def undecided(test: ast.expr, hooks: tuple[str, str, str] = ON_VALUES) -> ast.expr:
    """As a function, with `and`, `or` and `not` left to the hooks."""
    (every, either, negated), made = hooks, test
    if isinstance(test, ast.BoolOp):
        parts = (undecided(part, hooks) for part in test.values)
        made = hook(every if isinstance(test.op, ast.And) else either, *parts)
    elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        made = hook(negated, undecided(test.operand, hooks))
    elif isinstance(test, ast.Compare) and len(test.ops) > 1:
        pairs = zip(test.ops, itertools.pairwise([test.left, *test.comparators]), strict=True)
        links = (ast.copy_location(ast.Compare(a, [op], [b]), test) for op, (a, b) in pairs)
        made = hook(every, *(undecided(link, hooks) for link in links))
    elif isinstance(test, ast.Compare) and hooks is ON_SIZES and type(test.ops[0]) in _OF_SHAPES:
        made = hook(_OF_SHAPES[type(test.ops[0])], test.left, *test.comparators)
    return later(ast.copy_location(made, test))


def statements(text: str, like: ast.AST, **holes: Any) -> list[ast.stmt]:
    """`text`, at the first line of `like`. A name in `holes` stands for an expression or block."""

    class Filler(ast.NodeTransformer):
        def visit_Expr(self, node: ast.Expr) -> Any:
            hole = holes.get(getattr(node.value, "id", ""))
            return (hole or [ast.Pass()]) if isinstance(hole, list) else self.generic_visit(node)

        def visit_Name(self, node: ast.Name) -> Any:
            return holes.get(node.id, node)

    module = ast.parse(text)
    for node in ast.walk(module):
        if hasattr(node, "lineno"):
            ast.copy_location(node, like)
            node.end_lineno, node.end_col_offset = node.lineno, node.col_offset  # type: ignore[attr-defined]
    return Filler().visit(module).body


def setting(names: Iterable[str], values: str, like: ast.AST) -> list[ast.stmt]:
    block = statements(f"_bridge_values = {values}", like)
    for name in names:
        text = f"if {name!r} in _bridge_values: NAME = _bridge_values[{name!r}]"
        block += statements(text, like, NAME=ast.Name(name, ast.Store()))
    return block
