"""Follows a tensor through NumPy, with the NumPy of tensors that torch.compile uses too."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch._numpy as traced_numpy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from bridge.export.operators.rules import UnsupportedError

TracedArray = traced_numpy.ndarray

_OUTSIDE = "do the same with torch's operators, or outside the model."
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
_OF_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "prod": operator.mul,
    "sum": operator.add,
    "max": torch.sym_max,
    "min": torch.sym_min,
}


@contextlib.contextmanager
def following_numpy() -> Iterator[None]:
    real, make_type = torch.from_numpy, traced_numpy._dtypes.DType.__init__

    def from_numpy(array: Any) -> torch.Tensor:
        return array.tensor if isinstance(array, TracedArray) else real(array)

    def make_any_type(self: Any, given: Any) -> None:
        make_type(self, _converted(given))

    protocols: Any = {
        "__array_ufunc__": _ufunc,
        "__array_function__": _function,
        "__array__": _leaves,
    }
    with (
        mock.patch.multiple(TracedArray, create=True, **protocols),
        mock.patch.object(torch, "from_numpy", from_numpy),
        mock.patch.object(traced_numpy._dtypes.DType, "__init__", make_any_type),
        _Crossing(),
    ):
        yield


class _Crossing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.numpy and hasattr(args[0], "fake_mode"):
            return TracedArray(args[0])
        if func in _FROM_DATA and args and isinstance(args[0], TracedArray):
            settings = {name: kwargs[name] for name in ("dtype", "device") if name in kwargs}
            return args[0].tensor.to(*args[1:2], **settings, copy=func is torch.tensor)
        return func(*args, **kwargs)


class TracedNumPy(types.ModuleType):
    """Stands for `np` in a file: `np.asarray` and `np.zeros` ask no argument what to do."""

    def __getattr__(self, name: str) -> Any:
        real = getattr(np, name)
        if real is np.sqrt:
            return functools.partial(root, real)
        if not callable(real) or isinstance(real, type | np.ufunc):
            return real

        def call(*args: Any, **kwargs: Any) -> Any:
            if name in _OF_SIZES and len(args) == 1 and not kwargs and _are_sizes(args[0]):
                return functools.reduce(_OF_SIZES[name], args[0])
            if not any(map(_is_traced, tree_leaves((args, kwargs)))):
                return real(*args, **kwargs)
            return _call("numpy", name, args, kwargs)

        return functools.wraps(real)(call)


def root(plain: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands for the square root `plain`, which takes no size."""
    is_size = isinstance(value, torch.SymInt | torch.SymFloat)
    return torch.sym_sqrt(torch.sym_float(value)) if is_size else plain(value, *args, **kwargs)


def _are_sizes(value: Any) -> bool:
    """As in `np.prod(x.shape[1:])`, which stays a size."""
    kinds = set(map(type, value)) if isinstance(value, tuple | list) else set()
    return kinds - {int} == {torch.SymInt}


def _is_traced(value: Any) -> bool:
    is_tensor = isinstance(value, torch.Tensor) and hasattr(value, "fake_mode")
    return is_tensor or isinstance(value, TracedArray | torch.SymInt)


def _ufunc(_: Any, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    if "out" in kwargs:
        (kwargs["out"],) = kwargs["out"]
    return _call("numpy", name, args, kwargs)


def _function(_: Any, function: Callable[..., Any], __: Any, args: Any, kwargs: Any) -> Any:
    return _call(function.__module__, function.__name__, args, kwargs)


def _leaves(*_: Any, **__: Any) -> Any:
    raise UnsupportedError("The array goes to code that tracing cannot follow.", _OUTSIDE)


def _call(module: str, name: str, args: Any, kwargs: Any) -> Any:
    try:
        function = getattr(importlib.import_module(f"torch._{module}"), name)
    except (AttributeError, ImportError):
        raise UnsupportedError(f"{module}.{name} has no form in torch.", _OUTSIDE) from None
    args, kwargs = tree_map(_converted, (args, kwargs))
    if name == "arange" and all(isinstance(bound, int | torch.SymInt) for bound in args):
        # torch's would make tensors of the bounds, and so freeze a size.
        return traced_numpy.asarray(torch.arange(*args), **kwargs)
    return function(*args, **kwargs)


def _converted(value: Any) -> Any:
    is_type = isinstance(value, type) and issubclass(value, np.generic)
    if is_type or isinstance(value, np.dtype):
        return np.dtype(value).name
    return TracedArray(torch.tensor(value)) if isinstance(value, np.ndarray) else value
