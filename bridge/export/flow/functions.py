"""Finds the function around a line, and gives it rewritten code while a trace runs."""

from __future__ import annotations

import ast
import contextlib
import gc
import inspect
import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import Any

from bridge.export.flow import hooks, syntax
from bridge.export.flow.snippets import HOOKS


@dataclass(frozen=True)
class Site:
    """A frame, without its variables."""

    code: CodeType
    line: int
    scope: dict[str, Any]

    @classmethod
    def of(cls, frame: FrameType, line: int) -> Site:
        return cls(frame.f_code, line, frame.f_globals)


@dataclass
class _Rewrite:
    code: CodeType
    tree: syntax.Function
    functions: list[FunctionType]
    test_lines: set[int] = field(default_factory=set)
    loop_lines: set[int] = field(default_factory=set)
    selection_lines: set[int] = field(default_factory=set)


class Rewrites:
    """Each method takes a stack, outermost first, and says whether anything is new."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str, int], _Rewrite | None] = {}
        self._may_roll = self._may_select = True

    @property
    def rolls_loops(self) -> bool:
        return any(own.loop_lines for own in self._all())

    def add_test(self, stack: Sequence[Site]) -> bool:
        own, line = self._around(stack), stack[-1].line
        if own is None or line in own.test_lines or not syntax.has_test_at(own.tree, line):
            return False
        own.test_lines.add(line)
        return True

    def add_loop(self, stack: Sequence[Site]) -> bool:
        own, line = self._around(stack) if self._may_roll else None, stack[-1].line
        if own is None or line in own.loop_lines or not syntax.has_loop_at(own.tree, line):
            return False
        own.loop_lines.add(line)
        return True

    def selects_at(self, stack: Sequence[Site], tensors: set[str]) -> bool:
        own = self._around(stack) if self._may_select else None
        return own is not None and syntax.has_selection_at(own.tree, stack[-1].line, tensors)

    def add_selection(self, stack: Sequence[Site]) -> bool:
        own, line = self._around(stack), stack[-1].line
        if own is None or line in own.selection_lines:
            return False
        own.selection_lines.add(line)
        return True

    def drop_selections(self) -> bool:
        """Whether there were any."""
        self._may_select = False
        had_any = any(own.selection_lines for own in self._all())
        for own in self._all():
            own.selection_lines.clear()
        return had_any

    def drop_loops(self) -> None:
        self._may_roll = False
        for own in self._all():
            own.loop_lines.clear()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for own in self._all():
                is_changed = own.test_lines or own.loop_lines or own.selection_lines
                if not is_changed or not (code := _compiled(own)):
                    continue
                for function in own.functions:
                    undo.callback(setattr, function, "__code__", function.__code__)
                    undo.callback(function.__globals__.pop, HOOKS, None)
                    function.__globals__[HOOKS], function.__code__ = hooks, code
            yield

    def _all(self) -> list[_Rewrite]:
        return [own for own in self._known.values() if own]

    def _around(self, stack: Sequence[Site]) -> _Rewrite | None:
        """The outermost function that holds the last line, since those inside it are made anew."""
        last = stack[-1]
        for site in stack:
            key = site.code.co_filename, site.code.co_qualname, site.code.co_firstlineno
            if key[0] != last.code.co_filename or not _holds(site.code, last.line):
                continue
            if key not in self._known:
                tree = _source_of(site)
                self._known[key] = _Rewrite(site.code, tree, _functions_of(site)) if tree else None
            return self._known[key]
        return None


def _functions_of(site: Site) -> list[FunctionType]:
    """After `gc.freeze()`, which servers call before they fork, only its name leads to one."""
    owner, *path = site.code.co_qualname.split(".")
    named: Any = site.scope.get(owner)
    for name in path:
        named = inspect.getattr_static(named, name, None)
    named = inspect.unwrap(getattr(named, "fget", named))
    found = [each for each in (*gc.get_referrers(site.code), named) if type(each) is FunctionType]
    return [function for function in dict.fromkeys(found) if function.__code__ is site.code]


def _holds(code: CodeType, line: int) -> bool:
    inner = (part for part in code.co_consts if isinstance(part, CodeType))
    return any(own == line for *_, own in code.co_lines()) or any(_holds(c, line) for c in inner)


def _source_of(site: Site) -> syntax.Function | None:
    code = site.code
    try:
        module = ast.parse("".join(linecache.getlines(code.co_filename, site.scope)))
    except SyntaxError:  # Such as a notebook's cell with a magic in it.
        return None
    found = [
        node
        for node in ast.walk(module)
        if isinstance(node, syntax.Function)
        and getattr(node, "name", "<lambda>") == code.co_name
        and (getattr(node, "decorator_list", None) or [node])[0].lineno == code.co_firstlineno
    ]
    return found[0] if len(found) == 1 else None


def _compiled(own: _Rewrite) -> CodeType | None:
    """Inside a function and a class like its own, which decide what its names mean."""
    code, lines = own.code, own.test_lines | own.loop_lines
    tree = syntax.rewritten(own.tree, lines, own.selection_lines, rolls_loops=bool(own.loop_lines))
    outer = ["Class", *code.co_qualname.split(".")[:-1]]
    title = next(
        n for n, after in zip(outer[::-1], ["", *outer[::-1]], strict=False) if "<" not in n + after
    )
    free = [name for name in code.co_freevars if name != "__class__"]
    scope = "" if title in free else f"global {title}"
    module: Any = ast.parse(f"def outer({', '.join(free)}):\n {scope}\n class {title}: pass")
    statement = tree if isinstance(tree, ast.stmt) else ast.copy_location(ast.Expr(tree), tree)
    module.body[0].body[-1].body = [statement]
    made = compile(module, code.co_filename, "exec", dont_inherit=True)
    for name in ("outer", title, code.co_name):
        made = [c for c in made.co_consts if isinstance(c, CodeType) and c.co_name == name][-1]
    return (
        made.replace(co_qualname=code.co_qualname) if made.co_freevars == code.co_freevars else None
    )
