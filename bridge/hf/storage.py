"""The memory that a decoder's steps read and write. It never moves, so they can be replayed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bridge.errors import RunError
from bridge.runtime import Engine
from bridge.signature import Input

# In elements, and so at least the 256 bytes to which TensorRT wants each address aligned.
ALIGNMENT = 256


def device_of(engine: Engine) -> torch.device:
    # An engine that is built for a GPU which is not there raises its own error when called.
    has_gpu = getattr(engine.backend, "gpu", None) is not None
    if has_gpu and not torch.cuda.is_available():
        raise RunError(
            "The key-value cache lives in torch's GPU memory, but this torch has no CUDA.",
            'Install a CUDA build of torch, or pass backend="onnxruntime".',
        )
    return torch.device(f"cuda:{engine.backend.device}" if has_gpu else "cpu")


def memory(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """What it holds is arbitrary, and on the host it takes no room until it is written."""
    try:
        # A tensor made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            return torch.empty(size, dtype=dtype, device=device)
    except RuntimeError as error:
        raise RunError(
            f"There is no room on {device} for a buffer of {size * dtype.itemsize >> 20} MiB.",
            "Free some memory, or export again with a smaller max_batch or max_length.",
        ) from error


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def front(flat: Tensor, *shape: int) -> Tensor:
    return flat[: math.prod(shape)].view(shape)


class KeyValues:
    """Every layer's keys and values, each a dense [batch, heads, length, size] at a fixed address.

    Layers of one shape lie at even steps, so that one kernel writes a token into them all.
    """

    def __init__(
        self, specs: Sequence[Input], max_batch: int, max_length: int, device: torch.device
    ) -> None:
        kinds = [(int(spec.shape[1]), int(spec.shape[3]), spec.dtype) for spec in specs]
        self._runs = []
        for (heads, size, dtype), alike in itertools.groupby(kinds):
            count, each = len(list(alike)), aligned(max_batch * heads * max_length * size)
            flat = memory(count * each, getattr(torch, dtype), device)
            self._runs.append((flat.view(count, each), heads, size))
        self.width = sum(heads * size for heads, size, _ in kinds)
        # Each [layers, batch, heads, length, size], as they now lie.
        self._stacks: list[Tensor] = []

    def tensors(self, batch: int, length: int) -> list[Tensor]:
        return [tensor for stack in self._laid_out(batch, length) for tensor in stack]

    def clear(self, batch: int, length: int) -> None:
        """A key that is masked must still be finite."""
        self._stacks = [stack.zero_() for stack in self._laid_out(batch, length)]

    def widen(self, length: int, kept: int) -> None:
        """Make room for `length` tokens, of which the first `kept` stay."""
        before, self._stacks = self._stacks, self._laid_out(self._stacks[0].shape[1], length)
        # One at a time, since the two layouts overlap and a copy of the whole may not fit.
        for old, new in zip(itertools.chain(*before), itertools.chain(*self._stacks), strict=True):
            new[:, :, :kept] = old[:, :, :kept].clone()
        for stack in self._stacks:
            stack[:, :, :, kept:] = 0

    def split(self, entries: Tensor) -> list[Tensor]:
        """Views of [batch, tokens, width] for `write`."""
        shapes = [(len(flat), heads, size) for flat, heads, size in self._runs]
        parts = entries.split(list(map(math.prod, shapes)), dim=2)
        pairs = zip(parts, shapes, strict=True)
        return [part.unflatten(2, shape).permute(2, 0, 3, 1, 4) for part, shape in pairs]

    def write(self, parts: Sequence[Tensor], start: int) -> None:
        for stack, part in zip(self._stacks, parts, strict=True):
            stack[:, : part.shape[1], :, start : start + part.shape[3]] = part

    def reorder(self, rows: Tensor, length: int) -> None:
        for stack in self._stacks:
            stack[:, : len(rows), :, :length] = stack[:, :, :, :length].index_select(1, rows)

    def _laid_out(self, batch: int, length: int) -> list[Tensor]:
        return [
            flat[:, : batch * heads * length * size].unflatten(1, (batch, heads, length, size))
            for flat, heads, size in self._runs
        ]
