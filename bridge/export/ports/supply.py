"""Puts those inputs where the model looks for them, and reads its new state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from bridge.errors import ExportError
from bridge.export import holders
from bridge.export.ports.draws import Draws
from bridge.export.snapshot import Snapshot
from bridge.signature import State

ADVICE = "Pass the state in as an argument, and return the new state."

# An object's path, and which of its dicts: a module has one for buffers, one for the rest.
Home = tuple[str, int]


def homes(model: torch.nn.Module) -> dict[Home, holders.Holder]:
    found: dict[Home, holders.Holder] = {}
    for holder in Snapshot(model, is_tracing=True).holders:
        if type(holder) is holders.Attributes:
            number = next(n for n in range(len(found) + 1) if (holder.path, n) not in found)
            found[holder.path, number] = holder
    return found


@dataclass(frozen=True)
class Held:
    """An attribute that holds state: a tensor, or tuples, lists and dicts of them."""

    home: Home
    key: str
    # As a call leaves it. Each tensor is its `State`.
    form: pytree.TreeSpec
    leaves: tuple[Any, ...]
    # Whether the first call finds something else there, such as None.
    is_late: bool

    @property
    def title(self) -> str:
        return f"{self.home[0]}.{self.key}"

    @property
    def states(self) -> list[State]:
        return [leaf for leaf in self.leaves if isinstance(leaf, State)]

    def tensors_of(self, value: Any) -> list[Tensor]:
        leaves, form = pytree.tree_flatten(value)
        if form != self.form or not all(
            isinstance(new, Tensor) if isinstance(old, State) else holders.is_same(old, new)
            for old, new in zip(self.leaves, leaves, strict=True)
        ):
            raise ExportError(f"{self.title} holds something else after some calls.", ADVICE)
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


@dataclass(frozen=True)
class Ports:
    # Of the inputs, which follow the call's own in this order.
    names: tuple[str, ...] = ()
    held: tuple[Held, ...] = ()
    seed: str | None = None
    call_number: str | None = None

    @property
    def states(self) -> tuple[State, ...]:
        return tuple(state for held in self.held for state in held.states)

    @contextlib.contextmanager
    def supplied(
        self,
        model: torch.nn.Module,
        tensors: Sequence[Tensor],
        carried: dict[str, Tensor] | None = None,
    ) -> Iterator[Callable[[], dict[str, Tensor]]]:
        """Around a call on `tensors`. The function gives the new state, by output name."""
        given = dict(zip(reversed(self.names), reversed(tensors), strict=False))
        found = homes(model) if self.held else {}
        is_first = self.call_number is not None and bool(given[self.call_number].shape[0] == 1)

        def new_state() -> dict[str, Tensor]:
            values = (h.tensors_of(found[h.home].owner.get(h.key)) for h in self.held)
            names = (state.output for state in self.states)
            return dict(zip(names, (tensor for own in values for tensor in own), strict=True))

        with contextlib.ExitStack() as undo:
            for held in self.held:
                owner = found[held.home].owner
                undo.callback(_put, owner, held.key, old := owner.get(held.key, holders.ABSENT))
                if held.is_late and is_first:
                    _put(owner, held.key, pytree.tree_map_only(Tensor, torch.clone, old))
                else:
                    leaves = [given[v.input] if isinstance(v, State) else v for v in held.leaves]
                    _put(owner, held.key, pytree.tree_unflatten(leaves, held.form))
            if self.seed is not None:
                undo.enter_context(Draws(given[self.seed], carried).drawing())
            yield new_state


def _put(owner: dict[str, Any], key: str, value: Any) -> None:
    if value is holders.ABSENT:
        owner.pop(key, None)
    else:
        owner[key] = value
