"""Follows size arithmetic through tensors with no axes, so that it stays size arithmetic.

    length = torch.ceil(torch.as_tensor(n * 160 / 441)).long();  x[..., :length]

To torch, that length is data. Here each such tensor has its number beside it, in integers that give
what float32 gives, and Python gets that number wherever it asks for one.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.overrides import TorchFunctionMode
from torch.utils._sympy.functions import IntTrueDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils.weak import WeakIdKeyDictionary

from bridge.export.named_sizes import named
from bridge.export.symbols import SYMBOLIC

# float32 holds every integer below 2 to this power.
_BITS = 24
# Far more than float32 can move a logarithm.
_MARGIN = 1e-4
_WHOLE = (int, torch.SymInt)
_INTEGERS = {torch.int32: 2**31, torch.int64: 2**63}

_FROM_NUMBER = (torch.tensor, torch.as_tensor, torch.asarray, torch.scalar_tensor)
_CASTS = frozenset("clone cpu cuda detach float int long to type".split())
_READS: dict[str, Callable[[Any], Any]] = {"__bool__": bool, "__index__": int, "__int__": int}
_READS |= dict.fromkeys(("item", "tolist"), lambda number: number)
_FACTORIES = frozenset("arange empty eye ones zeros".split())
_TAKES_SIZES = frozenset(
    "expand narrow new_empty new_full new_ones new_zeros pad repeat reshape split topk "
    "unfold view".split()
)
_EXACT: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul neg lt le gt ge eq ne".split()},
    "maximum": torch.sym_max,
    "minimum": torch.sym_min,
}
_DIVISIONS = {"floordiv": operator.floordiv, "floor_divide": operator.floordiv}
_DIVISIONS |= {"mod": operator.mod, "remainder": operator.mod}


@dataclass(frozen=True)
class _Ratio:
    """A float32 that stands for `top / bottom`."""

    top: Any
    bottom: int
    # The sum of the greatest tops that were rounded on the way, and how many those are.
    weight: float
    roundings: int = 1

    def plus(self, whole: Any) -> _Ratio:
        top = self.top + whole * self.bottom
        return _Ratio(top, self.bottom, self.weight + _most(top), self.roundings + 1)

    def rounded(self, *, is_up: bool) -> Any:
        if (lost := self._lost()) is None:
            return None
        return (self.top + (self.bottom - 1 - lost if is_up else lost)) // self.bottom

    def _lost(self) -> Any:
        """The greatest remainder that float32 rounds away. It doubles as the quotient does."""
        if self.weight < 2**_BITS:
            return 0
        most = self.weight / self.bottom
        if self.roundings > 1 or most >= 2 ** (_BITS - 2) or not _is_natural(self.top):
            return None
        lost: Any = 0
        for power in range(int(most).bit_length()):
            if more := (self.bottom << power >> _BITS) - (self.bottom << power >> _BITS + 1):
                lost += more * torch.sym_min(1, self.top // (self.bottom << power))
        return lost


@dataclass(frozen=True)
class _Real:
    """A float32 that is any other float of sizes, or its `log2`."""

    value: Any
    is_logarithm: bool = False

    def nearest_exponent(self) -> int | None:
        """As for the stride of a feature map. The trace is true of the sizes that give the same."""
        if not self.is_logarithm or (hint := self.value.node.hint) <= 0:
            return None
        exponent = round(math.log2(hint))
        low, high = (2.0 ** (exponent + way * (0.5 - _MARGIN)) for way in (-1, 1))
        return exponent if self.value > low and self.value < high else None


def whole_buffers(model: torch.nn.Module) -> dict[str, int]:
    """Read before tracing, in which a buffer has no value."""
    return {
        name: int(buffer)
        for name, buffer in model.named_buffers()
        if not buffer.dim() and buffer.dtype in _INTEGERS and not buffer.is_meta
    }


class SizeTensors(TorchFunctionMode):
    """`sizes` are those of the inputs, and `buffers` is what `whole_buffers` gave."""

    def __init__(
        self, model: torch.nn.Module, buffers: Mapping[str, int], sizes: Sequence[Any]
    ) -> None:
        super().__init__()
        self._sizes = [size for size in sizes if isinstance(size, torch.SymInt)]
        self._known = WeakIdKeyDictionary()
        for name, buffer in model.named_buffers():
            self._note(buffer, buffers.get(name))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or not args:
            return func(*args, **kwargs)
        if func in _FROM_NUMBER and isinstance(args[0], (int, *SYMBOLIC)):
            return self._made(func, *args, **kwargs)
        name, first = getattr(func, "__name__", ""), self._number(args[0])
        if name in _READS and isinstance(first, (*_WHOLE, torch.SymBool)):
            return _READS[name](first)
        name = name[2:-2] if name.startswith("__") else name
        is_exponent = name == "round" and isinstance(first, _Real) and not kwargs and not args[1:]
        if is_exponent and (exponent := first.nearest_exponent()) is not None:
            return torch.tensor(float(exponent), device=args[0].device)
        if name in _FACTORIES:
            args = self._as_sizes(args)
        elif name in _TAKES_SIZES:
            args = (args[0], *self._as_sizes(args[1:]))
        elif name in ("getitem", "setitem"):
            args = (args[0], self._as_sizes(args[1]), *args[2:])
        result = func(*args, **kwargs)
        if first is not None and isinstance(result, Tensor) and not result.dim():
            if name in _CASTS:
                self._note(result, _cast(first, result.dtype))
            elif not _is_by_reciprocal(name, args):
                self._note(result, _computed(name, list(map(self._number, args)), kwargs))
        return result

    def _made(self, func: Any, number: Any, *args: Any, **kwargs: Any) -> Tensor:
        if func is not torch.scalar_tensor and isinstance(number, SYMBOLIC):
            # The others would freeze the size.
            kwargs = dict(zip(("dtype", "device"), args, strict=False)) | kwargs
            func, args, kwargs = torch.tensor, (), {k: v for k, v in kwargs.items() if k != "copy"}
        result = func(number, *args, **kwargs)
        if not has_free_unbacked_symbols(number):
            if not isinstance(number, torch.SymFloat):
                self._note(result, _cast(number, result.dtype))
            elif result.dtype == torch.float32:
                self._note(result, self._ratio(number.node.expr) or _Real(number))
        return result

    def _ratio(self, expression: Any) -> _Ratio | None:
        sizes = {size.node.expr: size for size in self._sizes}
        if not isinstance(expression, IntTrueDiv) or not expression.free_symbols <= sizes.keys():
            return None
        top, bottom = (sympy_interp(PythonReferenceAnalysis, sizes, e) for e in expression.args)
        return _Ratio(top, bottom, _most(top)) if _is_divisor(bottom) else None

    def _note(self, tensor: Tensor, number: Any) -> None:
        if number is None or tensor.is_inference():
            return
        if isinstance(number, _Ratio | _Real):
            fits = tensor.dtype == torch.float32
        else:
            is_truth = isinstance(number, bool | torch.SymBool)
            limit = _INTEGERS.get(tensor.dtype, 0)
            fits = tensor.dtype == torch.bool if is_truth else _most(number) < limit
        if fits:
            self._known[tensor] = number, tensor._version

    def _number(self, value: Any) -> Any:
        """None for anything else, and for a tensor that has been written into since."""
        if not isinstance(value, Tensor):
            return (
                value
                if isinstance(value, _WHOLE) and not has_free_unbacked_symbols(value)
                else None
            )
        number, version = self._known.get(value, (None, None))
        return number if number is not None and version == value._version else None

    def _as_sizes(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._as_sizes, value))
        if isinstance(value, slice):
            return slice(*self._as_sizes((value.start, value.stop, value.step)))
        number = self._number(value) if isinstance(value, Tensor) else None
        return named(number if _is_whole(number) else value)


def _is_by_reciprocal(name: str, args: Sequence[Any]) -> bool:
    """So a GPU divides by a number from the host, and a whole quotient may not come out whole."""
    on_gpu = [getattr(value, "is_cuda", False) for value in args]
    return name in ("div", "truediv") and on_gpu == [True, False]


def _computed(name: str, numbers: list[Any], kwargs: Mapping[str, Any]) -> Any:
    if name in ("radd", "rsub", "rmul", "rfloordiv", "rmod"):
        name, numbers = name[1:], numbers[::-1]
    if name == "div" and kwargs == {"rounding_mode": "floor"}:
        name, kwargs = "floordiv", {}
    if kwargs:
        return None
    first, last = numbers[0], numbers[-1]
    if isinstance(first, _Real):
        return _Real(first.value, True) if name == "log2" and not first.is_logarithm else None
    if isinstance(first, _Ratio):
        if name in ("ceil", "floor") and (whole := first.rounded(is_up=name == "ceil")) is not None:
            return _Ratio(whole, 1, _most(whole))
        if name in ("add", "sub") and _is_whole(last):
            return first.plus(last if name == "add" else -last)
    elif name in ("div", "truediv") and _is_divisor(last) and _is_whole(first):
        return _Ratio(first, last, _most(first)) if _most(first) < 2**_BITS else None
    elif all(map(_is_whole, numbers)):
        if name in _EXACT:
            return _EXACT[name](*numbers)
        if name in _DIVISIONS and _is_divisor(last):
            return _DIVISIONS[name](*numbers)
    return None


def _cast(number: Any, dtype: torch.dtype) -> Any:
    if isinstance(number, _Ratio) and dtype in _INTEGERS:
        is_floor = number.bottom == 1 or _is_natural(number.top)
        return number.rounded(is_up=False) if is_floor else None
    if _is_whole(number) and dtype == torch.float32:
        return _Ratio(number, 1, _most(number))
    return number


def _is_whole(number: Any) -> bool:
    return isinstance(number, _WHOLE) and not isinstance(number, bool)


def _is_divisor(number: Any) -> bool:
    return type(number) is int and 0 < number < 2**_BITS


def _is_natural(number: Any) -> bool:
    return statically_known_true(number >= 0)


def _most(number: Any) -> float:
    """Of its magnitude, over the ranges."""
    if not isinstance(number, torch.SymInt):
        return abs(number)
    bounds = number.node.shape_env.bound_sympy(number.node.expr)
    return max(abs(float(bounds.lower)), abs(float(bounds.upper)))
