"""A branch that only pads, crops or resizes a tensor always runs, by nothing where it is not taken.

    if x.shape != skip.shape:
        x = F.interpolate(x, size=skip.shape[2:])

With one on each level of a U-Net, the sides would be hundreds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bridge.export.flow.open_tests import Test, is_at_least_unless, is_whole, opened, picked
from bridge.export.flow.tracer import CURRENT


class Fitting(TorchFunctionMode):
    """Used as a `Selection` is. It tries the side, and runs it again plainly if it did more."""

    def __init__(self, test: Test, names: Collection[str], variables: Mapping[str, Any]) -> None:
        super().__init__()
        self._test = opened(test)
        self._is_trying, self._has_failed = isinstance(self._test, torch.SymBool), False
        self._before = {name: variables[name] for name in names if name in variables}
        # Each result, and what it is where the side is not taken.
        self._sources: list[tuple[Tensor, Tensor]] = []

    def __iter__(self) -> Iterator[bool]:
        if self._is_trying:
            yield True
            if not self._has_failed:
                return
        self._is_trying = False
        yield bool(self._test)

    @contextlib.contextmanager
    def side(self) -> Iterator[None]:
        try:
            with self if self._is_trying else contextlib.nullcontext():
                yield
        except Exception:
            if not self._is_trying:
                raise
            self._has_failed = True

    def after_side(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """The variables that the function must set."""
        if not self._is_trying:
            return {}
        pairs = {name: (variables[name], old) for name, old in self._before.items()}
        numbers = {name: pair for name, pair in pairs.items() if not torch.is_tensor(pair[1])}
        self._has_failed |= not all(
            _are_numbers(new, old) if name in numbers else self._source(new) is old
            for name, (new, old) in pairs.items()
        )
        if self._has_failed:
            return self._before
        flow = CURRENT.get()
        assert flow is not None
        flow.keep_unwritten(tensor for pair in self._sources for tensor in pair)
        return {name: picked(self._test, *pair) for name, pair in numbers.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _RULES:
            result = func(*args, **kwargs)
            self._has_failed |= any(map(torch.is_tensor, tree_leaves(result)))
            return result
        result = _RULES[func](self._test, *args, **kwargs)
        self._sources.append((result, self._source(args[0])))
        return result

    def _source(self, value: Any) -> Any:
        return next((source for result, source in self._sources if result is value), value)


def _are_numbers(*values: Any) -> bool:
    return all(is_whole(value) and not isinstance(value, tuple) for value in values)


def _pad(holds: Any, x: Tensor, pad: Sequence[Any], *args: Any, **kwargs: Any) -> Tensor:
    return F.pad(x, _each(holds, pad, [0] * len(pad)), *args, **kwargs)


def _resize(holds: Any, x: Tensor, size: Any, **kwargs: Any) -> Tensor:
    sizes = size if isinstance(size, Sequence) else [size] * (x.dim() - 2)
    return F.interpolate(x, _each(holds, sizes, x.shape[2:]), **kwargs)


def _crop(holds: Any, x: Tensor, index: Any) -> Tensor:
    parts = list(index) if isinstance(index, tuple) else [index]
    rest = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    parts[rest : rest + 1] = [slice(None)] * (x.dim() - len(parts) + (rest < len(parts)))
    return x[tuple(_cropped(holds, *pair) for pair in zip(parts, x.shape, strict=True))]


def _cropped(holds: Any, part: Any, length: Any) -> slice:
    if not isinstance(part, slice) or part.step is not None:
        raise TypeError("more than a crop")

    def bound(given: Any, whole: Any) -> Any:
        if given is None:
            return None
        place = picked(opened(lambda: given < 0), given + length, given)
        return _each(holds, [torch.sym_min(torch.sym_max(place, 0), length)], [whole])[0]

    is_idle = part.stop is not None and is_at_least_unless(holds, part.stop, length)
    return slice(bound(part.start, 0), part.stop if is_idle else bound(part.stop, length))


def _each(holds: Any, firsts: Sequence[Any], seconds: Sequence[Any]) -> list[Any]:
    if not _are_numbers(*firsts):
        raise TypeError("no whole numbers")
    return [picked(holds, *pair) for pair in zip(firsts, seconds, strict=True)]


_RULES: dict[Any, Any] = {
    F.pad: _pad,
    F.interpolate: _resize,
    Tensor.__getitem__: _crop,
    Tensor.contiguous: lambda _, x, **kwargs: x.contiguous(**kwargs),
}
