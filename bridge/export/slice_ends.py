"""Keeps `x[:n]` a matter of sizes where torch cannot tell whether x is that long.

torch 2.11 gives such a slice a length that seems to depend on the data. Later releases clamp `n`.
"""

from __future__ import annotations

import contextlib
from typing import Any
from unittest import mock

import torch
from torch._subclasses import fake_impls
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

_NAME = "_compute_slice_index"


def clamping_slices() -> contextlib.AbstractContextManager[Any]:
    if (own := getattr(fake_impls, _NAME, None)) is None:
        return contextlib.nullcontext()

    def clamped(size: Any, index: Any) -> Any:
        if (found := own(size, index)) is not None or not isinstance(index, torch.SymInt):
            return found
        is_plain = not has_free_unbacked_symbols((size, index)) and statically_known_true(
            index >= 0
        )
        return torch.sym_min(index, size) if is_plain else None

    return mock.patch.object(fake_impls, _NAME, clamped)
