"""Follows eager calls operator by operator, and gives each tensor the formula that it came from.

Two results with one formula are equal for all inputs of those shapes. Formulas belong to memory and
not to tensors, so that views and writes in place need no rules.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bridge.export.snapshot import is_dense
from bridge.export.unseen import lines
from graph_fixes import Origin

_OVERWRITES = ("copy_", "fill_", "zero_")
Memory = torch.UntypedStorage


@dataclass(frozen=True)
class Formula:
    digest: int
    uses_input: bool = False
    # The memory that it reads and that an earlier call wrote.
    left_over: frozenset[int] = frozenset()


def combined(title: object, parts: Iterable[Formula]) -> Formula:
    parts = list(parts)
    return Formula(
        hash((repr(title), *(part.digest for part in parts))),
        any(part.uses_input for part in parts),
        frozenset().union(*(part.left_over for part in parts)),
    )


def memory_of(tensor: torch.Tensor) -> Memory | None:
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return tensor.untyped_storage() if is_plain and is_dense(tensor) else None


class Recording(TorchDispatchMode):
    """`held` are the model's own tensors, which `undo` gives their values back."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, held: Iterable[torch.Tensor]) -> None:
        super().__init__()
        # Of this call: the values that Python read, and by memory, the line that wrote in place.
        self.decisions: list[Formula] = []
        self.writes: dict[int, Origin] = {}
        # The memory that holds something of an earlier call's inputs.
        self.remembers_input: set[int] = set()
        memories = (memory for memory in map(memory_of, held) if memory is not None)
        self._held = {memory._cdata: memory for memory in memories}
        self._formulas: weakref.WeakKeyDictionary[Memory, Formula] = weakref.WeakKeyDictionary()
        self._written: weakref.WeakSet[Memory] = weakref.WeakSet()
        self._left_over: weakref.WeakSet[Memory] = weakref.WeakSet()
        self._originals: dict[int, Memory] = {}

    def begin(self, inputs: Iterable[torch.Tensor]) -> None:
        """Before each call. What earlier calls left counts by its values from here on."""
        untouched = {memory._cdata for memory in self._left_over - self._written}
        self.remembers_input = (self.remembers_input & untouched) | {
            memory._cdata
            for memory, formula in self._formulas.items()
            if formula.uses_input or formula.left_over & self.remembers_input
        }
        self._left_over |= self._written
        self._formulas.clear()
        self._written.clear()
        self.decisions, self.writes = [], {}
        for index, tensor in enumerate(inputs):
            self._set(tensor, Formula(index, uses_input=True))

    def undo(self) -> None:
        for key, original in self._originals.items():
            if self._held[key].nbytes() != original.nbytes():
                self._held[key].resize_(original.nbytes())
            self._held[key].copy_(original)

    def formula(self, value: Any) -> Formula:
        if not isinstance(value, torch.Tensor):
            # Where 2.0 and 2 differ, so does the type of the result.
            is_whole = isinstance(value, int | float) and abs(value) < 2**24 and value % 1 == 0
            is_whole = is_whole and repr(value) != "-0.0"
            return combined(int(value) if is_whole else "code" if callable(value) else value, ())
        if (memory := memory_of(value)) is None:
            return combined((value.shape, value.dtype), ())
        if memory not in self._formulas:
            self._formulas[memory] = self._as_found(memory)
        layout = value.shape, value.stride(), value.storage_offset(), value.dtype, value.is_conj()
        return combined(layout, [self._formulas[memory]])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__name__.partition(".")[0]
        targets = _targets(func, args, kwargs)
        operands = tree_leaves((args, kwargs))
        read = operands
        if name.startswith("new_") or name.endswith("_like"):
            read = operands[1:]
        elif targets and (name in _OVERWRITES or "out" in kwargs):
            read = [
                value for value in operands if not any(value is t for t in targets if _is_whole(t))
            ]
        formula = combined((name, func, *kwargs), map(self.formula, read))
        for memory in (memory for memory in map(memory_of, targets) if memory is not None):
            if memory._cdata in self._held or memory in self._left_over:
                self.writes.setdefault(memory._cdata, lines.here())
            if memory._cdata in self._held and memory._cdata not in self._originals:
                self._originals[memory._cdata] = memory.clone()
        result = func(*args, **kwargs)
        known = [memory_of(value) for value in operands if isinstance(value, torch.Tensor)]
        made = [value for value in tree_leaves(result) if isinstance(value, torch.Tensor)]
        fresh = [value for value in made if not any(memory_of(value) is old for old in known)]
        for index, tensor in enumerate((*targets, *fresh)):
            self._set(tensor, combined((index, tensor.dtype), [formula]))
        if name == "lift_fresh" and (literal := memory_of(result)) is not None:
            self._written.add(literal)
        if not made and not targets and result is not None:
            self.decisions.append(formula)
        return result

    def _set(self, tensor: torch.Tensor, formula: Formula) -> None:
        if (memory := memory_of(tensor)) is not None:
            self._formulas[memory] = formula
            self._written.add(memory)

    def _as_found(self, memory: Memory) -> Formula:
        is_left_over = memory in self._left_over
        if memory._cdata in self._held and not is_left_over:
            return Formula(memory._cdata)
        values = torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)
        # Of a copy, since memory that NumPy has seen can no longer be resized.
        digest = hash(hashlib.sha256(values.to("cpu", copy=True).numpy().data).digest())
        return Formula(digest, left_over=frozenset([memory._cdata] if is_left_over else ()))


def _targets(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors whose values the operator writes."""
    if not isinstance(func, torch._ops.OpOverload) or torch.Tag.inplace_view in func.tags:
        return []
    parameters = func._schema.arguments
    given = {**dict(zip((p.name for p in parameters), args, strict=False)), **kwargs}
    written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return [value for value in tree_leaves(written) if isinstance(value, torch.Tensor)]


def _is_whole(tensor: torch.Tensor) -> bool:
    memory = memory_of(tensor)
    return memory is not None and tensor.is_contiguous() and tensor.nbytes == memory.nbytes()
