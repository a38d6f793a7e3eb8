"""Small tools for working along one axis, whose length may be dynamic."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

# A fixed length, or torch's symbol for a dynamic one.
Size = Any

# TensorRT's own limit on the number of elements.
_LONGEST = 2**31 - 1


def upper_bound(size: Size) -> int:
    """The most that a size can be, by the profiles."""
    if isinstance(size, int):
        return size
    return int(min(size.node.shape_env.bound_sympy(size.node.expr).upper, _LONGEST))


def is_one(size: Size) -> bool:
    return statically_known_true(size == 1)


def may_be_empty(x: Tensor, axes: Iterable[int] | None = None) -> bool:
    sizes = x.shape if axes is None else (x.shape[axis] for axis in axes)
    return not all(statically_known_true(size > 0) for size in sizes)


def positions(count: Size, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def along(values: Tensor, dim: int, rank: int) -> Tensor:
    """`values` with trailing axes of 1, so that its first axis broadcasts at `dim` of `rank`."""
    return values.reshape(*values.shape, *[1] * (rank - dim % rank - values.dim()))


def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Axis `dim` gives way to all the axes of `index`."""
    dim %= x.dim()
    taken = x.index_select(dim, index.flatten())
    return taken.reshape(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])


def per_axis(values: Any, count: int) -> list[Any]:
    """Settings such as a stride come as one number, or as one for each axis."""
    values = list(values) if isinstance(values, list | tuple) else [values]
    return values * count if len(values) == 1 else values


def floating(x: Tensor) -> Tensor:
    """At least float32, for sums and series that half precision would spoil."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def float_type(x: Tensor) -> torch.dtype:
    """The type of a function such as `exp` of `x`."""
    return x.dtype if x.is_floating_point() else torch.get_default_dtype()


def promoted_type(a: Any, b: Any) -> torch.dtype:
    """torch's own would freeze a size that it is given."""
    stand_ins: Any = ({torch.SymInt: 1, torch.SymFloat: 1.0}.get(type(x), x) for x in (a, b))
    return torch.result_type(*stand_ins)


def of_one_type(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    """Two operands as tensors of the type that torch promotes them to. One may be a number."""
    like = a if isinstance(a, Tensor) else b
    dtype = promoted_type(a, b)
    a, b = (
        x.to(dtype) if isinstance(x, Tensor) else like.new_full((), x, dtype=dtype) for x in (a, b)
    )
    return a, b


def packed_tight(x: Tensor) -> Tensor:
    """Contiguous, so that a later `view` works. `contiguous()` would constrain the sizes."""
    return x.clone(memory_format=torch.contiguous_format)
