"""Rewrites a function's statements as calls of `hooks`. Every line keeps its number."""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from bridge.export.flow.fork import RESULT
from bridge.export.flow.selection_syntax import Branch, Selecting, may_need_no_sides
from bridge.export.flow.snippets import HOOKS, hook, later, setting, statements, undecided

Function = ast.FunctionDef | ast.Lambda

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp)
_LOOPS = (ast.For, ast.While)
_ITERATORS = ("enumerate", "list", "range", "reversed", "zip")
_SPLITS = ("chunk", "split", "unbind")


def rewritten(
    function: Function, lines: Collection[int], selections: Collection[int], *, rolls_loops: bool
) -> Function:
    """Every assert, and the branches whose tests hold one of `lines` or of `selections`."""
    rewriter = _Rewriter(lines, selections, rolls_loops)
    return ast.fix_missing_locations(rewriter.visit(copy.deepcopy(function)))


def has_selection_at(function: Function, line: int, tensors: set[str]) -> bool:
    return any(_selects_at(node, [line], tensors) for node in ast.walk(function))


def _selects_at(node: ast.AST, lines: Collection[int], tensors: Collection[str] = ()) -> bool:
    return isinstance(node, Branch) and _tests_at(node, lines) and may_need_no_sides(node, tensors)


def has_test_at(function: Function, line: int) -> bool:
    tested = (ast.If, ast.IfExp, ast.Assert)
    return any(isinstance(n, tested) and _tests_at(n, [line]) for n in ast.walk(function))


def has_loop_at(function: Function, line: int) -> bool:
    """Whether the line makes what a loop runs over."""
    nodes = list(ast.walk(function))
    made = [node.iter for node in nodes if isinstance(node, ast.For | ast.comprehension)]
    made += [n for n in nodes if isinstance(n, ast.Call) and getattr(n.func, "attr", "") in _SPLITS]
    return any(_spans(node, line) for node in made)


def _spans(node: ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _tests_at(node: ast.If | ast.IfExp | ast.Assert, lines: Iterable[int]) -> bool:
    return any(line == node.lineno or _spans(node.test, line) for line in lines)


def _within(nodes: Iterable[ast.AST], skipped: tuple[type, ...] = _SCOPES) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if not isinstance(node, skipped):
            yield from _within(ast.iter_child_nodes(node), skipped)


def _has(nodes: Iterable[ast.AST], kinds: Any, skipped: tuple[type, ...] = _SCOPES) -> bool:
    return any(isinstance(node, kinds) for node in _within(nodes, skipped))


def _jumps(block: Iterable[ast.AST], kinds: Any = ast.Continue | ast.Break) -> bool:
    """Whether it leaves a step of the loop around it."""
    return _has(block, kinds, (*_SCOPES, *_LOOPS))


def _advances(node: ast.AST) -> bool:
    """Whether it takes from an iterator that was made elsewhere, which cannot be put back."""
    calls = (n for n in ast.walk(node) if isinstance(n, ast.Call) and n.args)
    return any(getattr(n.func, "id", "") == "next" and _is_held(n.args[0]) for n in calls)


def _is_held(value: ast.expr) -> bool:
    return isinstance(value, ast.Name | ast.Attribute)


def _assigned(nodes: Iterable[ast.AST]) -> list[str]:
    names = (n for n in _within(nodes, (*_SCOPES, *_COMPREHENSIONS)) if isinstance(n, ast.Name))
    return list(dict.fromkeys(name.id for name in names if isinstance(name.ctx, ast.Store)))


def _assigned_first(block: list[ast.stmt]) -> list[str]:
    """The names that the block is sure to assign before it reads them, or never reads."""
    fresh: list[str] = []
    read: set[str] = set()
    for statement in block:
        inner = [*ast.walk(statement)]
        names = [node.target for node in inner if isinstance(node, ast.AugAssign)]
        names += [n for n in inner if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
        read |= {name.id for name in names if isinstance(name, ast.Name)}
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            fresh += [name for name in _assigned([statement]) if name not in read]
        if isinstance(statement, ast.For):
            fresh += _assigned([statement.target])
    return [*fresh, *(name for name in _assigned(block) if name not in read)]


def _ends(block: list[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _ends(last.body) and _ends(last.orelse)
    return isinstance(last, ast.Return | ast.Continue | ast.Raise)


def _without_jumps(block: list[ast.stmt], kind: type[ast.stmt]) -> list[ast.stmt]:
    """With what follows an `if` moved into its sides, so that each jump comes last and can go."""
    skipped = _SCOPES if kind is ast.Return else (*_SCOPES, *_LOOPS)
    for index, statement in enumerate(block):
        if isinstance(statement, ast.Return) and kind is ast.Return:
            value = statement.value or ast.Constant(None)
            result = ast.Assign([ast.Name(RESULT, ast.Store())], value)
            return [*block[:index], ast.copy_location(result, statement)]
        if isinstance(statement, kind):
            return block[:index] or [ast.Pass()]
        if isinstance(statement, ast.If) and _has([statement], kind, skipped):
            for side in ("body", "orelse"):
                own = getattr(statement, side)
                rest = [] if _ends(own) else copy.deepcopy(block[index + 1 :])
                setattr(statement, side, _without_jumps([*own, *rest], kind))
            return block[: index + 1]
    return block


class _Rewriter(ast.NodeTransformer):
    def __init__(
        self, lines: Collection[int], selections: Collection[int], rolls_loops: bool
    ) -> None:
        self._lines, self._selections, self._rolls_loops = lines, selections, rolls_loops
        self._numbers = itertools.count()

    def visit(self, node: ast.AST) -> Any:
        if _selects_at(node, self._selections):
            return Selecting().visit(node)
        return super().visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        if any(_has([fork], ast.Return) for fork in self._forks(node.body)):
            whole = [*node.body, *statements("return None", node.body[-1])]
            result = statements("return NAME", node.body[-1], NAME=ast.Name(RESULT, ast.Load()))
            node.body = [*_without_jumps(whole, ast.Return), *result]
        return self.generic_visit(node)

    def visit_Try(self, node: ast.Try) -> Any:
        """An error that the model catches itself is no error of the call."""
        return node if node.handlers else self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> Any:
        self.generic_visit(node)
        if not _has([node.test], ast.NamedExpr):
            node.test = hook("passes", undecided(node.test), ast.Constant(node.lineno))
        return node

    def visit_If(self, node: ast.If) -> Any:
        is_fork = bool(self._forks([node], nested=False)) and not _advances(node)
        names = _assigned([node])
        raising = self._raising(node)
        self.generic_visit(node)
        if raising is not None and not _has([node.test], ast.NamedExpr):
            is_first = raising is node.body[-1]
            wanted = ast.UnaryOp(ast.Not(), node.test) if is_first else node.test
            test = undecided(ast.copy_location(wanted, node.test))
            passes = hook("passes", test, ast.Constant(raising.lineno))
            made = ast.UnaryOp(ast.Not(), passes) if is_first else passes
            node.test = ast.copy_location(made, node.test)
            return node
        if not is_fork or _jumps([node]) or _has([node], ast.Return | ast.Yield | ast.NamedExpr):
            return node
        fork = f"_bridge_fork_{next(self._numbers)}"
        block = statements(f"{fork} = {HOOKS}.Fork(TEST, {names})", node, TEST=undecided(node.test))
        for holds, side in ((True, node.body), (False, node.orelse)):
            text = f"with {fork}.side({holds}, locals()) as _bridge_runs:\n if _bridge_runs: SIDE"
            block += statements(text, node, SIDE=side)
            block += setting(names, f"{fork}.after_side(locals())", node)
        return block

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        self.generic_visit(node)
        if not _tests_at(node, self._lines) or _has([node], ast.NamedExpr):
            return node
        made = hook("choice", undecided(node.test), later(node.body), later(node.orelse))
        return ast.copy_location(made, node)

    def visit_While(self, node: ast.For | ast.While) -> Any:
        if any(_jumps([fork], ast.Continue) for fork in self._forks(node.body)):
            node.body = _without_jumps(node.body, ast.Continue)
        return self.generic_visit(node)

    def visit_For(self, node: ast.For) -> Any:
        first = statements("TARGET = None", node, TARGET=node.target)
        names, fresh = _assigned([node]), _assigned_first([*first, *node.body])
        self.visit_While(node)
        is_odd = node.orelse or _has([node], ast.Return | ast.Yield) or _advances(node)
        if is_odd or not self._rolls_loops:
            return node
        loop = f"_bridge_loop_{next(self._numbers)}"
        text = (
            f"{loop} = {HOOKS}.Loop(ITERABLE, {names}, {fresh})\nfor _bridge_step in {loop}: BODY"
        )
        body = setting(names, f"{loop}.before_step(locals())", node)
        body += statements(f"TARGET = {loop}.item", node, TARGET=node.target)
        block = statements(text, node, ITERABLE=_iterable(node.iter), BODY=[*body, *node.body])
        return [*block, *setting(names, f"{loop}.end(locals())", node)]

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        self.generic_visit(node)
        (source, *others) = node.generators
        is_chosen = self._rolls_loops and any(_spans(node, line) for line in self._lines)
        if not is_chosen or others or source.ifs or _advances(node):
            return node
        alone = ast.List([ast.Name("_bridge_item", ast.Load())], ast.Load())
        entries = ast.ListComp(node.elt, [ast.comprehension(source.target, alone, [], 0)])
        value = ast.copy_location(ast.Subscript(entries, ast.Constant(0), ast.Load()), node)
        made = hook("comprehension", later(value, "_bridge_item"), _iterable(source.iter))
        return ast.copy_location(made, node)

    visit_GeneratorExp = visit_ListComp

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        function = node.func
        if isinstance(function, ast.Attribute) and function.attr == "reverse":
            is_bare = not node.args and not node.keywords
            return ast.copy_location(hook("reverse", function.value), node) if is_bare else node
        is_reversal = self._rolls_loops and getattr(function, "id", "") == "reversed"
        return _iterable(node) if is_reversal else node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load) or isinstance(node.slice, ast.Tuple):
            return node
        index = node.slice
        if isinstance(index, ast.Slice):
            bounds = (b or ast.Constant(None) for b in (index.lower, index.upper, index.step))
            index = ast.Call(ast.Name("slice", ast.Load()), list(bounds), [])
        return ast.copy_location(hook("item", node.value, index), node)

    def _forks(self, block: list[Any], *, nested: bool = True) -> list[ast.If]:
        branches = (n for n in (_within(block) if nested else block) if isinstance(n, ast.If))
        return [n for n in branches if _tests_at(n, self._lines) and self._raising(n) is None]

    @staticmethod
    def _raising(node: ast.If) -> ast.stmt | None:
        """The `raise` that one side is sure to reach."""
        for side in filter(None, (node.body, node.orelse)):
            if isinstance(side[-1], ast.Raise) and not _jumps(side) and not _has(side, ast.Return):
                return side[-1]
        return None


def _iterable(node: ast.expr) -> ast.expr:
    if not isinstance(node, ast.Call) or getattr(node.func, "id", "") not in _ITERATORS:
        return node
    made = hook("call", node.func, *map(_iterable, node.args))
    made.keywords = node.keywords  # type: ignore[attr-defined]
    return ast.copy_location(made, node)
