"""Entries of a list that stand for no one tensor, and the few things that can be done with them."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bridge.export.operators.rules import UnsupportedError

_CONCATENATIONS = (torch.cat, torch.concat, torch.concatenate)
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or".split()
_OTHER_USES = "bool len iter getitem setitem call index int float neg lt le gt ge eq ne".split()


class Part:
    """Any use but those that this module knows is refused."""

    why = "Such a list has no fixed length."
    advice = "pass it to torch.cat or torch.stack."
    __hash__ = object.__hash__

    def refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError(self.why, self.advice)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Part)).refuse()


for _name in (*_OPERATORS, *(f"r{name}" for name in _OPERATORS), *_OTHER_USES):
    setattr(Part, f"__{_name}__", Part.refuse)


class Lost(Part):
    """A value that could not be carried on. That is a fault only if something reads it."""

    def __init__(self, why: str, advice: str) -> None:
        self.why, self.advice = why, advice


@dataclass(eq=False)
class Block(Part):
    """As many entries as `rows` has along its first axis."""

    rows: Tensor


@dataclass(eq=False)
class Optional(Part):
    """An entry that one side of a branch appended."""

    tensor: Tensor
    is_present: Tensor


def has_parts(value: Any) -> bool:
    return type(value) in (list, tuple) and any(isinstance(item, Part) for item in value)


def length(entries: Sequence[Any]) -> Any:
    total: Any = 0
    for entry in entries:
        if isinstance(entry, Optional):
            total += entry.is_present.long().item()
        elif isinstance(entry, Lost):
            entry.refuse()
        else:
            total += entry.rows.shape[0] if isinstance(entry, Block) else 1
    return total


def item(entries: Any, index: Any) -> Any:
    """`entries[index]`."""
    if not has_parts(entries):
        return entries[index]
    if isinstance(index, int):
        passed = entries[: index + 1] if index >= 0 else entries[index:]
        if not has_parts(passed):
            return entries[index]
    if isinstance(index, slice) and index == slice(None, None, -1):
        return flipped(entries)
    rows = stacked(entries)[index]
    return [Block(rows)] if isinstance(index, slice) else rows


def flipped(entries: Sequence[Any]) -> list[Any]:
    return [Block(e.rows.flip(0)) if isinstance(e, Block) else e for e in reversed(entries)]


def reverse(entries: Any) -> Any:
    """`entries.reverse()`."""
    if not has_parts(entries):
        return entries.reverse()
    entries[:] = flipped(entries)
    return None


def total(entries: Any, start: Any = 0) -> Any:
    """`sum(entries)`."""
    return start + stacked(entries).sum(0) if has_parts(entries) else builtins.sum(entries, start)


def joined(func: Any, tensors: Sequence[Any], dim: int = 0, axis: int | None = None) -> Any:
    """A call of `torch.stack` or `torch.cat`; NotImplemented for another function."""
    dim = dim if axis is None else axis
    if func is torch.stack:
        return stacked(tensors).movedim(0, dim)
    if func not in _CONCATENATIONS:
        return NotImplemented

    def merged(rows: Tensor) -> Tensor:
        own = dim % (rows.dim() - 1)
        return rows.movedim(0, own).flatten(own, own + 1)

    pieces = [merged(e.rows) if isinstance(e, Block) else _tensor_of(e) for e in tensors]
    return _present(tensors, pieces, dim)


def stacked(entries: Sequence[Any]) -> Tensor:
    pieces = [e.rows if isinstance(e, Block) else _tensor_of(e).unsqueeze(0) for e in entries]
    return _present(entries, pieces, 0)


def _tensor_of(entry: Any) -> Tensor:
    return entry.tensor if isinstance(entry, Optional) else entry


def _present(entries: Sequence[Any], pieces: list[Tensor], dim: int) -> Tensor:
    whole = torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]
    if not any(isinstance(entry, Optional) for entry in entries):
        return whole
    always = whole.new_ones((), dtype=torch.bool)
    flags = (e.is_present.to(whole.device) if isinstance(e, Optional) else always for e in entries)
    masks = [flag.expand(piece.shape[dim]) for flag, piece in zip(flags, pieces, strict=True)]
    return whole.index_select(dim, torch.cat(masks).nonzero().squeeze(1))
