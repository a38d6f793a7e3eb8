"""What one trace keeps while it runs through rewritten functions."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    has_free_unbacked_symbols,
    statically_known_true,
)
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bridge.export.flow import indices, parts, steps
from bridge.export.operators.rules import UnsupportedError
from bridge.export.unseen import lines
from bridge.signature import Assertion
from graph_fixes import Origin

if TYPE_CHECKING:
    from bridge.export.flow.region import Region

CURRENT: contextvars.ContextVar[Flow | None] = contextvars.ContextVar("flow", default=None)
FAILED = "the checks"

_ASSERTS = frozenset({"_assert", "_assert_async"})
_COMPARISONS: dict[str, Any] = {"equal": torch.eq, "allclose": torch.isclose}
_AUGMENTED = frozenset(
    f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor".split()
)


class Flow(TorchFunctionMode):
    """`assertions` is shared by all traces of a model. With None, checks are dropped."""

    def __init__(
        self, assertions: list[Assertion] | None, shape_env: Any, *, rolls_loops: bool
    ) -> None:
        super().__init__()
        # Values that branches and loops must carry as they do the model's own variables.
        self.carried: dict[str, Tensor] = {FAILED: torch.zeros((), dtype=torch.int64)}
        self.regions: list[Region] = []
        # What holds wherever the current line really runs.
        self.conditions: list[Tensor] = []
        # The step of each loop that is being recorded, with its number of steps.
        self.loops: list[tuple[Any, Any]] = []
        self.is_in_test = False
        self._assertions, self._shape_env, self._rolls_loops = assertions, shape_env, rolls_loops
        self._has_checked = False
        self._undecided: set[sympy.Symbol] = set()
        self._windows: list[Tensor] = []
        self._versions: list[tuple[Tensor, int]] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = CURRENT.set(self)
        try:
            with self:
                yield
        finally:
            CURRENT.reset(token)
        if any(tensor._version != version for tensor, version in self._versions):
            raise UnsupportedError(
                "The model writes into a tensor that is a copy at some sizes alone.",
                "assign a new value.",
            )

    def keep_unwritten(self, tensors: Iterable[Tensor]) -> None:
        """They are one tensor at some sizes, where a write into either would show in both."""
        self._versions += [(tensor, tensor._version) for tensor in tensors]

    def check(self, holds: Tensor, *origins: Origin) -> None:
        if self._assertions is None:
            return
        own = Assertion(tuple((str(origin), origin.text) for origin in dict.fromkeys(origins)))
        if own not in self._assertions:
            self._assertions.append(own)
        failed = self.carried[FAILED].to(holds.device)
        number = self._assertions.index(own) + 1
        self.carried[FAILED] = torch.where(holds | (failed != 0), failed, number)
        self._has_checked = True

    def leave_undecided(self, condition: sympy.Basic) -> None:
        """torch takes what an operator needs of a count for a fact, though only one side has it."""
        if not self._undecided:
            known, record = self._shape_env, self._shape_env.guard_or_defer_runtime_assert

            def record_unless_undecided(expression: Any, *args: Any, **kwargs: Any) -> Any:
                counts = free_unbacked_symbols(known.replace(expression))
                if counts and self._undecided.issuperset(counts):
                    return True
                return record(expression, *args, **kwargs)

            known.guard_or_defer_runtime_assert = record_unless_undecided
        self._undecided.update(free_unbacked_symbols(condition))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if (result := self._intercepted(func, name, args, kwargs)) is not NotImplemented:
            return result
        if indices.takes_indices(name) and (conditions := self._conditions_here()):
            args, kwargs = indices.made_safe(name, args, kwargs, conditions)
        is_window = False
        if self.loops and name in ("__getitem__", "__setitem__"):
            index = steps.with_windows(args[0], args[1], self.loops)
            is_window, args = index is not args[1], (args[0], index, *args[2:])
        if name == "__setitem__":
            args = (*steps.with_rows_selected(args[0], args[1]), args[2])
        for target in _written(name, args, kwargs) if self.regions else ():
            if name not in _AUGMENTED and any(target is window for window in self._windows):
                parts.Lost("This writes into a slice at a loop's step.", "assign to it.").refuse()
            for region in self.regions:
                region.before_write(target)
        result = func(*args, **kwargs)
        if self.loops:
            _require_steady_shapes(result)
        self._windows += [result] if is_window else []
        for region in self.regions:
            region.note(result, (args, kwargs))
        return result

    def _conditions_here(self) -> list[Tensor]:
        """A loop of one step runs its body too, which was recorded for the later ones."""
        counts = (count for _, count in self.loops if not statically_known_true(count > 1))
        has_later_steps = [torch.scalar_tensor(count, dtype=torch.int64) > 1 for count in counts]
        passed = [self.carried[FAILED] == 0] if self._has_checked else []
        return [*self.conditions, *has_later_steps, *passed]

    def _intercepted(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        first = args[0] if args else kwargs.get("tensors")
        if parts.has_parts(first):
            return parts.joined(func, *args, **kwargs)
        if name in _ASSERTS and getattr(first, "fake_mode", None):
            return self.check((first != 0).reshape(()), lines.here())
        if self.is_in_test and name in _COMPARISONS:
            is_alike = name != "equal" or args[0].shape == args[1].shape
            return is_alike and _COMPARISONS[name](*args, **kwargs).all()
        return steps.lazily(name, *args, **kwargs) if self._rolls_loops and args else NotImplemented


def _require_steady_shapes(result: Any) -> None:
    tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
    if any(has_free_unbacked_symbols(tensor.shape) for tensor in tensors):
        raise UnsupportedError(
            "A shape in it depends on the step or on the data.", "keep the shape, and mask."
        )


def _written(name: str, args: Any, kwargs: Any) -> list[Tensor]:
    is_in_place = name.endswith("_") and not name.endswith("__")
    writes_first = is_in_place or name in (*_AUGMENTED, "__setitem__") or kwargs.get("inplace")
    targets = tree_leaves((args[:1] if writes_first else (), kwargs.get("out")))
    return [target for target in targets if isinstance(target, Tensor)]
