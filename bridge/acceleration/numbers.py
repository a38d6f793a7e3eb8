"""Arguments that are one number, such as a timestep, in whichever type the caller has it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from bridge.errors import CallError
from bridge.runtime import arrays

_WHOLE, _REAL = ("int", "int32", "int64"), ("float", "float32", "float64")
_CARRIERS = {"int": "int64", "float": "float32"}


@dataclass(frozen=True)
class Number:
    """An argument that the engine takes as a tensor with no axes."""

    name: str
    dtype: str
    # The types in which the model was shown to take it alike.
    spellings: tuple[str, ...]

    def carried(self, value: Any, device: torch.device) -> torch.Tensor:
        if spelling(value) not in self.spellings:
            given = spelling(value) or type(value).__name__
            raise CallError(
                f"{self.name} is a {given}, but the engine takes {', '.join(self.spellings)}."
            )
        return spelled(value, self.dtype, device)


def spelling(value: Any) -> str | None:
    """The type of a Python number, or of a tensor with no axes. None for anything else."""
    if isinstance(value, torch.Tensor):
        name = "" if value.dim() else arrays.dtype_name(value.dtype)
    else:
        name = type(value).__name__
        name = name if name in _CARRIERS else ""
    return name if name in _WHOLE + _REAL else None


def kind(spelling: str) -> str:
    return "int" if spelling in _WHOLE else "float"


def carrier(spelling: str) -> str:
    return _CARRIERS.get(spelling, spelling)


def twins(dtype: str) -> tuple[str, ...]:
    """The types whose values a tensor of `dtype` can carry."""
    return _REAL + _WHOLE if dtype in _REAL else _WHOLE if dtype == "int64" else (dtype,)


def spelled(value: Any, spelling: str, device: torch.device) -> Any:
    if spelling in _CARRIERS:
        return int(value) if spelling == "int" else float(value)
    dtype = getattr(torch, spelling)
    if isinstance(value, torch.Tensor):
        return value.to(device, dtype)
    return torch.full((), value, dtype=dtype, device=device)


def summary(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Python's numbers by value, and those in tensors by type."""
    return {
        name: found if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
        if (found := spelling(value))
    }
