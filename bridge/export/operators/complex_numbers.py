"""Complex operators on real and imaginary parts. In ONNX a complex tensor ends in an axis of 2."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from bridge.export.operators.axes import floating
from bridge.export.operators.rules import Rule, Rules, UnsupportedError, aten, named, prims

RULES = Rules()

# These only move or add elements, so they apply to each part alone.
_LINEAR = """
    alias clone contiguous copy detach lift_fresh_copy view view_copy _unsafe_view reshape expand
    expand_as broadcast_to permute transpose.int t mT squeeze squeeze.dim squeeze.dims unsqueeze
    flatten.using_ints unflatten.int view_as select.int slice.Tensor narrow unbind.int chunk
    split.Tensor split_with_sizes cat concat concatenate stack repeat tile flip roll tril triu
    diagonal diagonal_copy unfold index.Tensor index_select gather index_put select_scatter
    slice_scatter scatter.src scatter_add neg sum sum.dim_IntList mean mean.dim cumsum
"""
_BILINEAR = "mul.Tensor mul.Scalar matmul mm bmm mv dot"


def _operators(names: str) -> list[Any]:
    pairs = (name.partition(".") for name in names.split())
    return [getattr(getattr(aten, name), overload or "default") for name, _, overload in pairs]


def _is_complex(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_complex()
    return value.is_complex if isinstance(value, torch.dtype) else isinstance(value, complex)


def parts(z: Any) -> tuple[Any, Any]:
    if not isinstance(z, Tensor):
        return (z.real, z.imag) if isinstance(z, complex) else (z, 0)
    if not z.is_complex():
        return z, torch.zeros_like(z)
    pair = torch.view_as_real(z)
    return pair[..., 0], pair[..., 1]


@RULES.decomposes(aten.complex.default)
def joined(real: Tensor, imaginary: Tensor) -> Tensor:
    dtype = torch.promote_types(floating(real).dtype, imaginary.dtype)
    pair = torch.broadcast_tensors(real.to(dtype), imaginary.to(dtype))
    return torch.view_as_complex(torch.stack(pair, -1))


def _on_complex(names: str, *more: Any) -> Callable[[Rule], Rule]:
    """Registers a rule for the calls with a complex argument. It gets the operator first."""

    def register(rule: Rule) -> Rule:
        def decompose(operator: Any, *args: Any, **kwargs: Any) -> Any:
            if not any(map(_is_complex, pytree.tree_leaves((args, kwargs)))):
                return NotImplemented
            return rule(operator, *args, **kwargs)

        for operator in (*_operators(names), *more):
            RULES.decomposes(operator)(functools.partial(decompose, operator))
        return rule

    return register


def _real_type(value: Any) -> Any:
    return value.to_real() if isinstance(value, torch.dtype) else value


def _partwise(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Integer and boolean tensors are indices and masks, and go to both calls."""

    def part(which: int, value: Any) -> Any:
        is_data = _is_complex(value) or (isinstance(value, Tensor) and value.is_floating_point())
        return parts(value)[which] if is_data and not isinstance(value, torch.dtype) else value

    calls = (pytree.tree_map(functools.partial(part, which), (args, kwargs)) for which in (0, 1))
    results = [function(*own, **pytree.tree_map(_real_type, keys)) for own, keys in calls]
    return pytree.tree_map(joined, *results)


_on_complex(_LINEAR, prims.broadcast_in_dim.default, prims.transpose.default)(_partwise)


@_on_complex("add.Tensor add.Scalar sub.Tensor sub.Scalar")
def _add(operator: Any, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    pairs = zip(parts(a), parts(b if alpha == 1 else b * alpha), strict=True)
    return joined(*(x + y if "add" in operator.name() else x - y for x, y in pairs))


@_on_complex("rsub.Tensor rsub.Scalar")
def _subtract_from(_: Any, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return a * -alpha + b


@_on_complex(_BILINEAR, prims.mul.default)
def _multiply(operator: Any, x: Any, y: Any) -> Tensor:
    is_elementwise = operator.overloadpacket.__name__ == "mul"
    return _bilinear(torch.mul if is_elementwise else torch.matmul, x, y)


def _bilinear(times: Callable[[Any, Any], Tensor], x: Any, y: Any) -> Tensor:
    if not _is_complex(y):
        return joined(*(times(part, y) for part in parts(x)))
    if not _is_complex(x):
        return joined(*(times(x, part) for part in parts(y)))
    (a, b), (c, d) = parts(x), parts(y)
    return joined(times(a, c) - times(b, d), times(a, d) + times(b, c))


@_on_complex("linear conv1d conv2d conv3d")
def _layer(operator: Any, x: Tensor, weight: Tensor, bias: Any = None, *settings: Any) -> Tensor:
    y = _bilinear(lambda a, b: operator(a, b, None, *settings), x, weight)
    return y if bias is None else y + bias.reshape(-1, *[1] * (weight.dim() - 2))


@_on_complex("reciprocal")
def _reciprocal(_: Any, z: Tensor) -> Tensor:
    a, b = parts(z)
    return joined(a / (a * a + b * b), -b / (a * a + b * b))


@_on_complex("div.Tensor div.Scalar")
def _divide(_: Any, x: Tensor, y: Any) -> Tensor:
    return x * (1 / y) if _is_complex(y) else joined(*(part / y for part in parts(x)))


@RULES.intercepts("torch.conj", "Tensor.conj", aten.conj.default, aten._conj.default)
def conjugate(input: Tensor) -> Tensor:
    """torch's own only sets a flag, which the exporter does not see."""
    return input.conj_physical() if input.is_complex() else NotImplemented


@RULES.intercepts("torch.adjoint", "Tensor.adjoint", "Tensor.mH.__get__", "Tensor.H.__get__")
def adjoint(input: Tensor) -> Tensor:
    return input.mT.conj_physical() if input.is_complex() else NotImplemented


@_on_complex("conj_physical _conj_physical", prims.conj_physical.default)
def _conjugate(_: Any, z: Tensor) -> Tensor:
    a, b = parts(z)
    return joined(a, -b)


@_on_complex("abs")
def _modulus(_: Any, z: Tensor) -> Tensor:
    a, b = parts(z)
    return (a * a + b * b).sqrt()


@_on_complex("angle")
def _argument(_: Any, z: Tensor) -> Tensor:
    return torch.atan2(*reversed(parts(z)))


@_on_complex("linalg_vector_norm")
def _norm(operator: Any, z: Tensor, *args: Any, dtype: Any = None) -> Tensor:
    return operator(z.abs(), *args, dtype=_real_type(dtype))


@RULES.decomposes(aten.polar.default)
def polar(length: Tensor, angle: Tensor) -> Tensor:
    return joined(length * angle.cos(), length * angle.sin())


@_on_complex("exp")
def _exp(_: Any, z: Tensor) -> Tensor:
    a, b = parts(z)
    return polar(a.exp(), b)


@_on_complex("log")
def _log(_: Any, z: Tensor) -> Tensor:
    return joined(z.abs().log(), z.angle())


@_on_complex("sin cos sinh cosh")
def _wave(operator: Any, z: Tensor) -> Tensor:
    up, down = ((z * sign * (1 if "h" in operator.name() else 1j)).exp() for sign in (1, -1))
    if "cos" in operator.name():
        return (up + down) / 2
    return (up - down) / (2 if "h" in operator.name() else 2j)


@_on_complex("sgn")
def _direction(_: Any, z: Tensor) -> Tensor:
    return z / torch.where(z.abs() == 0, 1, z.abs())


@_on_complex("sqrt pow.Tensor_Scalar pow.Tensor_Tensor")
def _power(_: Any, z: Tensor, exponent: Any = 0.5) -> Tensor:
    if _is_complex(exponent):
        return (joined(*parts(z)).log() * exponent).exp()
    if isinstance(exponent, int) and exponent == 2:
        return z * z
    return polar(z.abs() ** exponent, z.angle() * exponent)


@_on_complex("eq.Tensor eq.Scalar ne.Tensor ne.Scalar")
def _compare(operator: Any, x: Tensor, y: Any) -> Tensor:
    (a, b), (c, d) = parts(x), parts(y)
    return (a == c) & (b == d) if "eq" in operator.name() else (a != c) | (b != d)


@_on_complex("where.self where.ScalarOther where.ScalarSelf")
def _where(_: Any, condition: Tensor, x: Any, y: Any) -> Tensor:
    return joined(*(torch.where(condition, *pair) for pair in zip(parts(x), parts(y), strict=True)))


@_on_complex("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(_: Any, z: Tensor, mask: Tensor, value: Any) -> Tensor:
    return _where(_, mask, value, z)


@_on_complex("pad")
def _pad(
    operator: Any, z: Tensor, widths: Any, mode: str = "constant", value: Any = None
) -> Tensor:
    a, b = parts(z)
    return joined(operator(a, widths, mode, value), operator(b, widths, mode))


@_on_complex("constant_pad_nd")
def _constant_pad(operator: Any, z: Tensor, widths: Any, value: Any = 0) -> Tensor:
    return joined(*(operator(x, widths, v) for x, v in zip(parts(z), parts(value), strict=True)))


@_on_complex("_to_copy", prims.convert_element_type.default)
def _convert(_: Any, z: Tensor, dtype: torch.dtype | None = None, **__: Any) -> Tensor:
    dtype = dtype or z.dtype
    if dtype == torch.complex32:
        raise UnsupportedError("complex32 has no form in an engine.", "use complex64.")
    if dtype.is_complex:
        return joined(*(part.to(dtype.to_real()) for part in parts(z)))
    return z != 0 if dtype == torch.bool else parts(z)[0].to(dtype)


def _filled(size: Any, value: Any, dtype: torch.dtype, device: Any) -> Tensor:
    planes = (torch.full(size, part, dtype=dtype.to_real(), device=device) for part in parts(value))
    return joined(*planes) if dtype.is_complex else next(planes)


@_on_complex("zeros ones empty.memory_format full")
def _new(operator: Any, size: Any, *value: Any, dtype: Any = None, **settings: Any) -> Tensor:
    fill = value[0] if value else int("ones" in operator.name())
    return _filled(size, fill, dtype or torch.complex64, settings.get("device"))


@_on_complex("new_zeros new_ones new_empty new_full")
def _new_beside(operator: Any, z: Tensor, *args: Any, dtype: Any = None, **_: Any) -> Tensor:
    return _new(operator, *args, dtype=dtype or z.dtype, device=z.device)


@_on_complex("zeros_like ones_like empty_like full_like fill.Scalar")
def _new_like(operator: Any, z: Tensor, *value: Any, **settings: Any) -> Tensor:
    return _new_beside(operator, z, z.shape, *value, **settings)


@_on_complex("scalar_tensor")
def _scalar(operator: Any, value: Any, **settings: Any) -> Tensor:
    return _new(operator, (), value, **settings)


def _with_sizes(function: Any) -> None:
    @RULES.intercepts(function)
    def apply(*args: Any, **kwargs: Any) -> Tensor:
        """Tracing turns a size into a complex number here, which freezes it."""
        has_size = any(isinstance(x, torch.SymInt | torch.SymFloat) for x in args)
        if not (args and _is_complex(args[0]) and (has_size or function.__name__ == "mean")):
            return NotImplemented
        return _partwise(function, *args, **kwargs)


for _name in ("mean", "mul", "div"):
    _with_sizes(named(f"torch.{_name}"))
    _with_sizes(named(f"Tensor.{_name}"))
