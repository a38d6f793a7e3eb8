"""The test of an `if` or an `assert`, where tracing cannot tell whether it holds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from bridge.export.flow import parts
from bridge.export.flow.tracer import CURRENT
from bridge.export.symbols import SYMBOLIC

_COUNTING = frozenset(
    {"all", "any", "count_nonzero", "sym_numel", "sym_size", "_symbolic_multi_out"}
)
_MAKING = ("new_", "_like")


@dataclass(frozen=True)
class Condition:
    tensor: Tensor
    # In torch's symbols, with a free one for what only a tensor tells.
    expression: sympy.Basic
    # For the error of a statement that cannot be followed after all.
    asked: Any

    @property
    def is_on_counts(self) -> bool:
        """Whether it reads only sizes, and how many entries of a mask are set."""
        pending, seen = [node_of(self.tensor)], set()
        while pending:
            node = pending.pop()
            if node.op == "placeholder":
                return False
            if node not in seen and not _counts(node):
                seen.add(node)
                pending += node.all_input_nodes
        return True

    def holds_unless_empty(self, tensor: Tensor) -> bool:
        """Whether that tensor has no elements wherever this fails."""
        shape: Any = tensor.shape
        sizes = (size.node.expr for size in shape if isinstance(size, torch.SymInt))
        some = sympy.Dummy(integer=True, positive=True)
        return any(self.expression.xreplace({size: some}) is sympy.true for size in sizes)


def node_of(tensor: Tensor) -> torch.fx.Node:
    mode: Any = get_proxy_mode()
    return get_proxy_slot(tensor, mode.tracer).proxy.node


def _counts(node: torch.fx.Node) -> bool:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    if name != "sum":
        return name in _COUNTING or name.startswith(_MAKING) or name.endswith(_MAKING)
    return node.all_input_nodes[0].meta["val"].dtype == torch.bool


def truth(test: Callable[[], Any]) -> bool | Condition:
    if (flow := CURRENT.get()) is None:
        return bool(test())
    was_in_test, flow.is_in_test = flow.is_in_test, True
    try:
        value = test()
    finally:
        flow.is_in_test = was_in_test
    value = parts.length(value) if parts.has_parts(value) else value
    if isinstance(value, Condition):
        return value
    if isinstance(value, SYMBOLIC) and has_free_unbacked_symbols(value):
        holds: Any = value if isinstance(value, torch.SymBool) else value != 0
        if not statically_known_true(holds) and not statically_known_true(torch.sym_not(holds)):
            flow.leave_undecided(holds.node.expr)
            return Condition(torch.scalar_tensor(holds, dtype=torch.bool), holds.node.expr, holds)
    if getattr(value, "fake_mode", None) and value.constant is None and value.numel() == 1:
        return Condition(value.reshape(()).bool(), sympy.Dummy(), value)
    return bool(value)


def negated(test: Callable[[], Any]) -> bool | Condition:
    own = truth(test)
    return not own if isinstance(own, bool) else opposite(own)


def opposite(own: Condition) -> Condition:
    return Condition(~own.tensor, sympy.Not(own.expression), own.asked)


def every(*tests: Callable[[], Any]) -> bool | Condition:
    """`a and b`."""
    found: Condition | None = None
    for own in map(truth, tests):
        if own is False:
            return False
        if isinstance(own, Condition) and found:
            both = sympy.And(found.expression, own.expression)
            own = Condition(found.tensor & own.tensor, both, own.asked)
        found = own if isinstance(own, Condition) else found
    return found or True


def either(*tests: Callable[[], Any]) -> bool | Condition:
    """`a or b`."""
    return negated(lambda: every(*(lambda test=test: negated(test) for test in tests)))
