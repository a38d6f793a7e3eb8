"""Between the caller's tensors and the graph's: kinds of array, and types that differ."""

from __future__ import annotations

import sys
from typing import Any

import ml_dtypes
import numpy as np

from bridge.signature import Input, Output


def numpy_dtype(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def dtype_name(dtype: Any) -> str:
    """The same for NumPy's and torch's types."""
    return str(dtype).removeprefix("torch.")


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_numpy(value: Any) -> np.ndarray:
    if not is_torch(value):
        return np.asarray(value)
    torch = sys.modules["torch"]
    if value.dtype == torch.bfloat16:
        return value.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
    return value.numpy(force=True)


def to_torch(array: np.ndarray, device: Any = "cpu") -> Any:
    """On the CPU the result shares the array's memory."""
    import torch

    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def to_graph(value: Any, spec: Input) -> Any:
    """A torch tensor or an array, in the graph's type."""
    if spec.dtype.startswith("complex"):
        stack = sys.modules["torch"].stack if is_torch(value) else np.stack
        value = stack([value.real, value.imag], -1)
    return _cast(value, spec.graph_dtype)


def from_graph(value: Any, spec: Output) -> Any:
    if not spec.dtype.startswith("complex"):
        return _cast(value, spec.dtype)
    parts = _cast(value, "float64" if spec.dtype == "complex128" else "float32")
    if is_torch(parts):
        return sys.modules["torch"].complex(parts[..., 0], parts[..., 1])
    return np.ascontiguousarray(parts).view(spec.dtype)[..., 0]


def _cast(value: Any, dtype: str) -> Any:
    if is_torch(value):
        return value.to(getattr(sys.modules["torch"], dtype))
    return value.astype(numpy_dtype(dtype), copy=False)
