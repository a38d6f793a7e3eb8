"""The user's own rules for operators, from `Options(decompositions=...)`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bridge.errors import ExportError, Place, UsageError, summary
from bridge.export.operators.rules import Rule
from bridge.export.unseen import lines

# Of the largest result, by the bytes of its type. The two may round in other places.
_CLOSE = {2: 2e-2, 4: 1e-3, 8: 1e-3}


def by_overload(given: Mapping[Any, Rule] | None) -> dict[OpOverload, Rule]:
    """A key may also be all overloads of an operator, or what `torch.library.custom_op` gives."""
    rules: dict[OpOverload, Rule] = {}
    for key, rule in (given or {}).items():
        operator = getattr(key, "_opoverload", key)
        if isinstance(operator, OpOverloadPacket):
            rules |= {getattr(operator, name): rule for name in operator.overloads()}
        elif isinstance(operator, OpOverload):
            rules[operator] = rule
        else:
            raise UsageError(
                f"decompositions has the key {key!r}, which is no operator.",
                "Name it as in torch.ops.mylib.scale.default.",
            )
    return rules


def example_for(operator: Any) -> str:
    names = (argument.name for argument in getattr(operator, "_schema", _NoSchema).arguments)
    return f"{{torch.ops.{operator}: lambda {', '.join(names)}: ...}}"


class _NoSchema:
    arguments: tuple[Any, ...] = ()


def substituting(rules: Mapping[OpOverload, Rule]) -> contextlib.AbstractContextManager[Any]:
    """While tracing, so that the operator needs no fake implementation."""
    return _Substituting(rules) if rules else contextlib.nullcontext()


class _Substituting(TorchFunctionMode):
    def __init__(self, rules: Mapping[OpOverload, Rule]) -> None:
        super().__init__()
        self._rules = rules

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, overload = kwargs or {}, func
        if isinstance(func, OpOverloadPacket) and len(func.overloads()) == 1:
            overload = getattr(func, func.overloads()[0])
        if overload not in self._rules:
            return func(*args, **kwargs)
        with self:
            return _called(self._rules[overload], overload, args, kwargs)


def _called(rule: Rule, operator: OpOverload, args: Any, kwargs: Any) -> Any:
    """With every argument, by position where the schema allows, however the model spelled it."""
    args, kwargs = list(args), dict(kwargs)
    for argument in operator._schema.arguments[len(args) :]:
        if argument.kwarg_only:
            kwargs.setdefault(argument.name, argument.default_value)
        else:
            args.append(kwargs.pop(argument.name, argument.default_value))
    return rule(*args, **kwargs)


class Comparing(TorchDispatchMode):
    """In an eager call: runs each rule beside its operator, and keeps the first difference."""

    def __init__(self, rules: Mapping[OpOverload, Rule]) -> None:
        super().__init__()
        self._rules = rules
        self.error: ExportError | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in self._rules or self.error:
            return func(*args, **kwargs)
        copies = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        result = func(*args, **kwargs)
        try:
            # With the arguments, which the operator may write into.
            ours = tree_leaves((_called(self._rules[func], func, *copies), copies))
            for actual, expected in zip(ours, tree_leaves((result, (args, kwargs))), strict=True):
                _require_close(actual, expected)
        except Exception as error:
            why = (
                " ".join(str(error).split())
                if isinstance(error, AssertionError)
                else summary(error)
            )
            self.error = ExportError(
                f"The decomposition of {func} does not compute what that operator does.",
                "It gets the operator's arguments, and must return the same shapes and types.",
                [Place(lines.here(), why)],
            )
            self.error.__cause__ = error
        return result


def _require_close(actual: Any, expected: Any) -> None:
    if isinstance(expected, torch.Tensor):
        is_rounded = expected.numel() and (expected.is_floating_point() or expected.is_complex())
        largest = expected.abs().nan_to_num(0, 0, 0).max().item() if is_rounded else 0
        limit = largest * _CLOSE.get(expected.element_size(), _CLOSE[4])
        torch.testing.assert_close(actual, expected, rtol=0, atol=limit, equal_nan=True)
