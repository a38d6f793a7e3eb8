"""What dynamo knows of a node's result, as plain data that outlives its fake tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[sympy.Expr, ...]
    strides: tuple[sympy.Expr, ...]
    offset: sympy.Expr
    dtype: torch.dtype
    device: torch.device
    # Equal for tensors that share memory.
    storage: int
    # The axes from outermost to innermost in memory, if the tensor has no gaps or overlaps.
    order: tuple[int, ...] | None
    is_view: bool
    requires_grad: bool

    @property
    def permutation(self) -> tuple[int, ...]:
        return self.order or tuple(range(len(self.shape)))

    def to_memory_order(self, tensor: torch.Tensor) -> torch.Tensor:
        """Engines see contiguous tensors, while the code around them may rely on the strides."""
        order = self.permutation
        return tensor if order == tuple(sorted(order)) else tensor.permute(order)

    def from_memory_order(self, tensor: torch.Tensor) -> torch.Tensor:
        order = self.permutation
        inverse = sorted(range(len(order)), key=order.__getitem__)
        return tensor if order == tuple(sorted(order)) else tensor.permute(inverse)


# An expression stands for an integer, and None for anything else that is not a tensor.
Info: TypeAlias = TensorInfo | sympy.Expr | None


def describe(node: torch.fx.Node) -> Info:
    value = node.meta.get("example_value")
    if isinstance(value, torch.SymInt) or type(value) is int:
        return _expression(value)
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return None
    return TensorInfo(
        tuple(map(_expression, value.shape)),
        tuple(map(_expression, value.stride())),
        _expression(value.storage_offset()),
        value.dtype,
        value.device,
        value.untyped_storage()._cdata,
        _order(value),
        value._is_view(),
        value.requires_grad,
    )


def _expression(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _order(fake: torch.Tensor) -> tuple[int, ...] | None:
    """By the example's numbers: comparing symbols would add guards to dynamo's graph."""
    if free_unbacked_symbols(fake):
        return None
    shape, strides = (
        [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]
        for sizes in (fake.shape, fake.stride())
    )
    example = torch.empty_strided(shape, strides, device="meta")
    if example.is_contiguous():
        return tuple(range(len(shape)))
    order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    return order if example.permute(order).is_contiguous() else None
