"""The user's example call, taken apart into named tensors and put together again."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from bridge import nesting
from bridge.errors import UsageError
from bridge.export.ports.supply import Ports
from bridge.runtime import arrays

_Kind = inspect.Parameter


class ExampleCall:
    def __init__(self, model: torch.nn.Module, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        self._args = tuple(args) if type(args) in (tuple, list) else () if args is None else (args,)
        self._kwargs = dict(kwargs or {})
        signature = inspect.signature(model.forward)
        if _is_keywords(args, signature):
            self._args, self._kwargs = (), {**args, **self._kwargs}
        try:
            signature.bind(*self._args, **self._kwargs)
        except TypeError as error:
            raise UsageError(
                f"The example does not fit {type(model).__name__}.forward: {error}.",
                "Pass one example call, as args=(...) and kwargs={...}.",
            ) from None
        parameters = signature.parameters.values()
        positional = [
            p.name
            for p in parameters
            if p.kind in (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD)
        ]
        # The name of *args or **kwargs -> the arguments that it gathers.
        self.groups: dict[str, list[str]] = {}
        for p in parameters:
            if p.kind == _Kind.VAR_POSITIONAL:
                self.groups[p.name] = [
                    f"{p.name}_{i}" for i in range(len(self._args) - len(positional))
                ]
                positional += self.groups[p.name]
            elif p.kind == _Kind.VAR_KEYWORD:
                self.groups[p.name] = [
                    name for name in self._kwargs if name not in signature.parameters
                ]
        self.positional = tuple(positional)
        self.default_values = {
            p.name: p.default for p in parameters if nesting.is_constant(p.default)
        }
        self.defaults = {name: nesting.as_constant(v) for name, v in self.default_values.items()}
        self._values = {**dict(zip(positional, self._args, strict=False)), **self._kwargs}
        flattener = nesting.Flattener(
            lambda v: "tensor" if isinstance(v, torch.Tensor | np.ndarray) else None
        )
        self.arguments = {name: flattener.tree(value, name) for name, value in self._values.items()}
        self.tensors: dict[str, torch.Tensor] = {
            name: arrays.to_torch(value) if isinstance(value, np.ndarray) else value
            for name, value in flattener.leaves.items()
        }
        # Their tensors join `tensors` once the model has shown that it needs them.
        self.ports = Ports()
        for name, tensor in self.tensors.items():
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
                kind = str(tensor.layout).removeprefix("torch.")
                kind = (
                    "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else kind
                )
                raise UsageError(
                    f"The example's {name} is a {kind} tensor, and an engine takes dense ones.",
                    "Pass it as a dense tensor, or pass its indices and values as two.",
                )

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """The example's args and kwargs, holding `tensors` in place of its own."""
        remaining = iter(tensors)
        values = [
            nesting.with_tensors(self.arguments[name], value, remaining)
            for name, value in self._values.items()
        ]
        count = len(self._args)
        return values[:count], dict(zip(self._kwargs, values[count:], strict=True))

    def flatten_result(self, result: Any) -> tuple[nesting.Tree, dict[str, Any]]:
        flattener = nesting.Flattener(_result_kind, frozenset(self.tensors))
        return flattener.tree(result, ""), flattener.leaves


def _is_keywords(args: Any, signature: inspect.Signature) -> bool:
    """A tokenizer's result in place of `args`, unlike a dict that is the model's one argument."""
    if not isinstance(args, Mapping):
        return False
    named = [key in signature.parameters for key in args]
    takes_any = any(p.kind == _Kind.VAR_KEYWORD for p in signature.parameters.values())
    return any(named) and (all(named) or takes_any)


def _result_kind(value: Any) -> str | None:
    if isinstance(value, torch.Tensor):
        return "tensor"
    return "number" if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else None
