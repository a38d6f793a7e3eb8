"""Formulas of sizes, such as "2*seq + 1" or "seq % 8 == 0 and batch > 1", and their values.

A formula is a Python expression, and means what it means to Python. It may call functions by the
names that torch and sympy print. This needs NumPy alone, since a server evaluates formulas too.
"""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

Formula = int | str


def _whole(rounding: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: x if np.asarray(x).dtype.kind != "f" else rounding(x).astype(np.int64)


def _power(base: Any, exponent: Any) -> Any:
    is_whole = np.result_type(base, exponent).kind != "f" and np.all(exponent >= 0)
    return np.power(base, exponent) if is_whole else np.float_power(base, exponent)


def _folding(step: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(step, values)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul neg eq ne lt le gt ge".split()},
    **{name: getattr(np, name) for name in "abs sqrt log2 sin cos tan tanh".split()},
    **{f"bitwise_{name}": getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "floordiv": np.floor_divide,
    "truediv": np.true_divide,
    "mod": np.mod,
    "pow": _power,
    "and": _folding(np.logical_and),
    "or": _folding(np.logical_or),
    "not": np.logical_not,
    "if": np.where,
    "max": _folding(np.maximum),
    "min": _folding(np.minimum),
    "floor": _whole(np.floor),
    "ceil": _whole(np.ceil),
    "int": _whole(np.trunc),
    "round": _whole(np.rint),
    "float": lambda x: x * 1.0,
}
# What torch and sympy call them.
SYNONYMS = {
    "Abs": "abs",
    "CeilToInt": "ceil",
    "ceiling": "ceil",
    "CleanDiv": "floordiv",
    "FloatPow": "pow",
    "FloatTrueDiv": "truediv",
    "FloorDiv": "floordiv",
    "FloorToInt": "floor",
    "IntTrueDiv": "truediv",
    "Max": "max",
    "Min": "min",
    "Mod": "mod",
    "PowByNatural": "pow",
    "PythonMod": "mod",
    "RoundToInt": "round",
    "ToFloat": "float",
    "TruncToInt": "int",
    "Where": "if",
    **{f"BitwiseFn_bitwise_{name}": f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{f"OpaqueUnaryFn_{name}": name for name in "sqrt log2 sin cos tan tanh".split()},
}
_SYNTAX: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.USub: "neg",
    ast.Not: "not",
    ast.And: "and",
    ast.Or: "or",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_NODES = {name: kind for kind, name in _SYNTAX.items()}
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
COMPARISONS = frozenset(_OPPOSITES)
_GIVING_FLOATS = frozenset("truediv float sqrt log2 sin cos tan tanh".split())

# A formula taken apart: a number, a name, or (operation, *operands).
Tree = Any


@functools.lru_cache(maxsize=8192)
def _parse(text: str) -> Tree:
    try:
        return _tree(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, KeyError, RecursionError, MemoryError) as error:
        raise ValueError(f"{text!r} is not a formula") from error


def parse(formula: Formula) -> Tree:
    """Raises ValueError for other text."""
    return _parse(formula) if isinstance(formula, str) else formula


def _tree(node: ast.expr) -> Tree:
    match node:
        case ast.Constant(value=int() | float() as value):
            return value
        case ast.Name(id=name):
            return name
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return -value
        case ast.UnaryOp(op=op, operand=operand):
            return _SYNTAX[type(op)], _tree(operand)
        case ast.BinOp(left=left, op=op, right=right):
            return _SYNTAX[type(op)], _tree(left), _tree(right)
        case ast.Compare(left=left, ops=[op], comparators=[right]):
            return _SYNTAX[type(op)], _tree(left), _tree(right)
        case ast.BoolOp(op=op, values=values):
            return _SYNTAX[type(op)], *map(_tree, values)
        case ast.IfExp(test=test, body=body, orelse=orelse):
            return "if", _tree(test), _tree(body), _tree(orelse)
        case ast.Call(func=ast.Name(id=name), args=[_, *_] as args, keywords=[]):
            if (operation := SYNONYMS.get(name, name)) in _OPERATIONS:
                return operation, *map(_tree, args)
    raise SyntaxError(ast.dump(node))


def spelled(tree: Tree) -> Formula:
    """The inverse of `parse`, with no needless brackets."""
    return tree if isinstance(tree, int) else ast.unparse(_syntax(tree))


def _syntax(tree: Tree) -> ast.expr:
    if isinstance(tree, str):
        return ast.Name(tree)
    if not isinstance(tree, tuple):
        return ast.UnaryOp(ast.USub(), ast.Constant(-tree)) if tree < 0 else ast.Constant(tree)
    operation, parts = tree[0], [_syntax(part) for part in tree[1:]]
    if operation == "if":
        return ast.IfExp(parts[0], parts[1], parts[2])
    if operation not in _NODES:
        return ast.Call(ast.Name(operation), parts, [])
    op = _NODES[operation]()
    if operation in COMPARISONS:
        return ast.Compare(parts[0], [op], parts[1:])
    if operation in ("and", "or"):
        return ast.BoolOp(op, parts)
    return ast.UnaryOp(op, parts[0]) if len(parts) == 1 else ast.BinOp(parts[0], op, parts[1])


def make(operation: str, *parts: Tree) -> Tree:
    """A tree, with numbers folded and with nothing added that changes nothing."""
    if operation in ("and", "or"):
        return _joined(operation, parts)
    if all(isinstance(part, int | float) for part in parts):
        return value_of((operation, *parts), {}).item()
    first, last = parts[0], parts[-1]
    if operation == "not" and isinstance(first, tuple):
        if first[0] in ("and", "or"):
            other = "or" if first[0] == "and" else "and"
            return _joined(other, [make("not", part) for part in first[1:]])
        if first[0] in _OPPOSITES:
            return _OPPOSITES[first[0]], *first[1:]
    if operation == "if" and (isinstance(first, int) or parts[1] == last):
        return parts[1] if first else last
    neutral = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1}.get(operation)
    if type(last) is int and last == neutral:
        return first
    if operation in ("add", "mul") and type(first) is int and first == neutral:
        return last
    if len(parts) == 2 and first == last and operation in ("max", "min", *COMPARISONS):
        return first if operation in ("max", "min") else operation in ("eq", "le", "ge")
    return operation, *parts


def _joined(operation: str, parts: Iterable[Tree]) -> Tree:
    deciding = operation == "or"
    kept: dict[Tree, None] = {}
    for part in parts:
        if isinstance(part, int | float):
            if bool(part) == deciding:
                return deciding
        elif isinstance(part, tuple) and part[0] == operation:
            kept.update(dict.fromkeys(part[1:]))
        else:
            kept[part] = None
    return (operation, *kept) if len(kept) > 1 else next(iter(kept), not deciding)


def names_in(tree: Tree) -> list[str]:
    if not isinstance(tree, tuple):
        return [tree] if isinstance(tree, str) else []
    return list(dict.fromkeys(name for part in tree[1:] for name in names_in(part)))


def substituted(tree: Tree, values: Mapping[str, Tree]) -> Tree:
    if not isinstance(tree, tuple):
        return values.get(tree, tree) if isinstance(tree, str) else tree
    return make(tree[0], *(substituted(part, values) for part in tree[1:]))


def is_float(tree: Tree) -> bool:
    if not isinstance(tree, tuple):
        return isinstance(tree, float)
    if tree[0] in _GIVING_FLOATS:
        return True
    is_whole = tree[0] in ("floor", "ceil", "int", "round", "and", "or", "not", *COMPARISONS)
    return not is_whole and any(map(is_float, tree[1:]))


def has_floats(tree: Tree) -> bool:
    if not isinstance(tree, tuple):
        return isinstance(tree, float)
    return tree[0] in _GIVING_FLOATS or any(map(has_floats, tree[1:]))


def value_of(tree: Tree, sizes: Mapping[str, Any]) -> np.ndarray:
    """`sizes` holds integers, or arrays of them that broadcast. A division by zero gives 0."""

    def value(part: Tree) -> Any:
        if isinstance(part, tuple):
            return _OPERATIONS[part[0]](*map(value, part[1:]))
        return np.asarray(sizes[part] if isinstance(part, str) else part)

    with np.errstate(all="ignore"):
        return np.asarray(value(tree))
