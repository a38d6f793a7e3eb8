"""Keeps indices in range on lines that the graph runs, and the model would not have reached."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_map_only

from bridge.export.flow.steps import axis_of

_ITEMS = ("__getitem__", "__setitem__")
_INDEXING = frozenset(
    "gather index_add index_copy index_fill index_put index_select one_hot scatter scatter_add "
    "scatter_reduce take take_along_dim embedding".split()
)


def takes_indices(name: str) -> bool:
    return name in (*_ITEMS, "topk") or name.removesuffix("_") in _INDEXING


def made_safe(name: str, args: Any, kwargs: Any, conditions: Sequence[Tensor]) -> tuple[Any, Any]:
    """The call's arguments, with indices that are 0 unless all `conditions` hold."""

    def safe(indices: Tensor) -> Tensor:
        for condition in conditions if indices.dtype in (torch.int64, torch.int32) else ():
            indices = torch.where(condition.to(indices.device), indices, 0)
        return indices

    if name == "topk":
        return _with_fitting_k(*args, **kwargs)
    if name not in _ITEMS:
        start = 0 if name in ("embedding", "one_hot") else 1
        own, kwargs = tree_map_only(Tensor, safe, (args[start:], kwargs))
        return (*args[:start], *own), kwargs
    x, index = args[0], tree_map_only(Tensor, safe, args[1])
    entries = list(index) if isinstance(index, tuple) else [index]
    for place, entry in enumerate(entries):
        is_number = isinstance(entry, torch.SymInt) or (type(entry) is int and entry not in (0, -1))
        if is_number and has_free_unbacked_symbols((entry, x.shape[axis_of(entries, place)])):
            entries[place] = safe(torch.scalar_tensor(entry, dtype=torch.int64)).item()
            index = tuple(entries)
    return (x, index, *args[2:]), kwargs


def _with_fitting_k(input: Tensor, k: Any, dim: int = -1, *rest: Any, **named: Any) -> Any:
    length = input.shape[dim] if input.dim() else 1
    if has_free_unbacked_symbols(length) and not statically_known_true(k <= length):
        k = torch.sym_min(k, length)
    return (input, k, dim, *rest), named
