"""PyTorch's OpInfo samples, as modules whose every tensor is an input."""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from opinfo_sweep.records import Key, Settings

# Their results are random, sparse or not initialised.
LEFT_OUT = re.compile(
    r"sparse|empty|jiterator|^rand|_lowrank|rrelu|fractional_max_pool|\.(alpha_)?dropout|with_train"
    r"|^(cauchy|exponential|geometric|log_normal|normal|uniform|multinomial|bernoulli|resize_)"
)
OPERATORS = {op.full_name: op for op in op_db if not LEFT_OUT.search(op.full_name)}

# Lines of this file that each sample of a model has to itself.
_LINES = 1000


def units(dtypes: Sequence[str]) -> list[tuple[str, str]]:
    return [
        (name, dtype)
        for dtype in dtypes
        for name, op in OPERATORS.items()
        if getattr(torch, dtype) in op.supported_dtypes("cpu")
    ]


class Sample:
    def __init__(self, key: Key, given: Any) -> None:
        self.key, self.op = key, OPERATORS[key.operator]
        self._leaves, self._nesting = pytree.tree_flatten((given.input, given.args, given.kwargs))
        self._own = [leaf for leaf in self._leaves if torch.is_tensor(leaf)]
        # The tensors of `input` come first.
        self.input_count = sum(map(torch.is_tensor, pytree.tree_leaves(given.input)))

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return [x.detach().clone(memory_format=torch.contiguous_format) for x in self._own]

    @property
    def has_several_elements(self) -> bool:
        return min((x.numel() for x in self._own[: self.input_count]), default=0) > 1

    def arguments(self, tensors: Sequence[Any]) -> tuple[Any, Any, Any]:
        given = iter(tensors)
        filled = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(filled, self._nesting)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Any]:
        first, args, kwargs = self.arguments(tensors)
        return pytree.tree_leaves(self.op(first, *args, **kwargs))

    def eager(self, tensors: Sequence[Tensor]) -> list[Any] | None:
        """None where PyTorch itself raises."""
        try:
            return self([tensor.clone() for tensor in tensors])
        except Exception:
            return None


def samples_of(name: str, dtype: str, settings: Settings) -> Iterator[Sample]:
    given = OPERATORS[name].sample_inputs("cpu", getattr(torch, dtype))
    every = [Sample(Key(name, dtype, index), sample) for index, sample in enumerate(given)]
    if settings.first:
        # The very first are often scalars or empty, which would show little.
        larger = [sample for sample in every if sample.has_several_elements]
        every = list(dict.fromkeys(every[: settings.first] + larger[: settings.first]))
    if settings.spread and len(every) > settings.spread:
        order = torch.randperm(len(every), generator=torch.Generator().manual_seed(0))
        every = [every[index] for index in sorted(order[: settings.spread].tolist())]
    return iter(every)


class Together(torch.nn.Module):
    """Many samples in one model, since each conversion has a fixed cost."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        super().__init__()
        self.calls = [_on_own_lines(sample, index) for index, sample in enumerate(samples)]

    def forward(self, *groups: Sequence[Tensor]) -> list[list[Any]]:
        return [call(tensors) for call, tensors in zip(self.calls, groups, strict=True)]


def _on_own_lines(sample: Sample, index: int) -> Any:
    """A refusal names lines, and so tells which samples are at fault with no further export."""
    code = Sample.__call__.__code__.replace(co_firstlineno=(index + 1) * _LINES)
    return types.MethodType(types.FunctionType(code, globals()), sample)


def index_at(origin: Any) -> int | None:
    """The place in its model of the sample that an origin points to."""
    is_ours = origin is not None and __file__.endswith(origin.file) and origin.line >= _LINES
    return origin.line // _LINES - 1 if is_ours else None
