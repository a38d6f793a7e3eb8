"""All that a side of a branch, or a step of a loop, changes."""

from __future__ import annotations

import operator
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from types import CellType
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from bridge.export import holders
from bridge.export.flow.tracer import Flow
from bridge.export.holders import ABSENT, Holder
from bridge.export.operators.rules import UnsupportedError
from bridge.export.snapshot import Slot, Snapshot
from bridge.export.unseen.state import is_torchs


@dataclass(frozen=True)
class Place:
    """A local variable, which has no holder; or an attribute, or an item of a dict or list."""

    owner: int
    key: Hashable
    holder: Holder | None = field(default=None, compare=False)
    before: Any = field(default=ABSENT, compare=False)

    def put(self, value: Any, variables: dict[str, Any]) -> None:
        if self.holder is not None:
            self.holder.put(self.key, value)
        elif value is not ABSENT:
            variables[str(self.key)] = value


@dataclass
class Changes:
    values: dict[Place, Any] = field(default_factory=dict)
    # By the id of a list: it, and what was appended.
    appended: dict[int, tuple[list[Any], list[Any]]] = field(default_factory=dict)
    # By the id of a tensor that was written in place: it, and a copy of what it then held.
    written: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)


class Region:
    """From construction to `end`. `names` are the variables that its statements assign."""

    def __init__(self, flow: Flow, variables: Mapping[str, Any], names: Collection[str]) -> None:
        self._flow, self._variables, self._names = flow, dict(variables), names
        self._held = Snapshot((self._variables, flow.carried), follows_code=True, is_tracing=True)
        # By id. Holding them keeps their ids from being used again.
        self._made: dict[int, Tensor] = {}
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}
        flow.regions.append(self)

    def note(self, result: Any, operands: Any) -> None:
        if made := [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]:
            read = set(map(id, tree_leaves(operands)))
            self._made |= {id(tensor): tensor for tensor in made if id(tensor) not in read}

    def before_write(self, target: Tensor) -> None:
        whole = whole_of(target)
        if id(whole) not in self._made and id(whole) not in self._originals:
            self._originals[id(whole)] = whole, whole.clone()

    def abandon(self) -> None:
        self._flow.regions.remove(self)

    def end(self, variables: Mapping[str, Any]) -> Changes:
        self.abandon()
        changes = Changes()
        for name in self._names:
            old, new = (each.get(name, ABSENT) for each in (self._variables, variables))
            if old is not new:
                changes.values[Place(0, name, None, old)] = new
        for slot in self._held.changes():
            if not is_torchs(slot) and not self._is_idle(slot.holder):
                self._add(slot, changes)
        changes.written = {key: (t, t.clone()) for key, (t, _) in self._originals.items()}
        return changes

    def undo(self) -> None:
        """All but the variables, which only their function can set."""
        self._held.restore()
        for tensor, original in self._originals.values():
            tensor.copy_(original)

    def _is_idle(self, holder: Holder) -> bool:
        """A cache of results, or the cell of a variable that `end` has compared by name."""
        is_own = isinstance(holder.owner, CellType) and holder.path in self._names
        return is_own or isinstance(holder, holders.Memo)

    def _add(self, slot: Slot, changes: Changes) -> None:
        holder, owner = slot.holder, slot.holder.owner
        if isinstance(holder, holders.Items):
            place = Place(id(owner), slot.key, holder, holder.saved.get(slot.key, ABSENT))
            changes.values[place] = holder.read().get(slot.key, ABSENT)
        elif type(owner) is list and len(owner) == len(holder.saved):
            for index, (old, new) in enumerate(zip(holder.saved, owner, strict=True)):
                if old is not new:
                    changes.values[Place(id(owner), index, holder, old)] = new
        elif type(owner) is list and _begins_with(owner, holder.saved):
            changes.appended[id(owner)] = owner, owner[len(holder.saved) :]
        elif not isinstance(owner, Tensor) or id(whole_of(owner)) not in self._originals:
            raise UnsupportedError(
                f"These lines change a {type(owner).__name__} in a way that no graph can follow.",
                "assign a new value, or append to a list.",
            )


def whole_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _begins_with(items: list[Any], start: list[Any]) -> bool:
    return len(items) > len(start) and all(map(operator.is_, items, start))
