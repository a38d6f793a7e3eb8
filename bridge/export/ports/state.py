"""Finds, by eager calls, which attributes hold a model's state, and which of its axes vary."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from bridge import shapes
from bridge.export import holders
from bridge.export.ports.source import Source
from bridge.export.ports.supply import Held, Home, homes
from bridge.export.unseen.rehearsal import Rehearsal
from bridge.runtime import arrays
from bridge.shapes import Dim, Profile, Range, Sizes
from bridge.signature import Output, State
from graph_fixes import spans

Address = tuple[Home, str]
# What each attribute holds.
Values = dict[Address, Any]


@dataclass(frozen=True)
class _Trial:
    sizes: Sizes
    values: Values


def with_state(source: Source, names: Collection[str], sizes: Sizes, most: int) -> Source | None:
    """`names` are tensors seen to be state at `sizes`. None if no input can stand for them."""
    own = shapes.names_in(dim for name in _own_inputs(source) for dim in source.axes.dims[name])
    ranges = shapes.overall_ranges(source.profiles)
    # A size of 1 would broadcast against any other.
    base = sizes | {name: min(max(sizes[name], 2), ranges[name][1]) for name in own}
    start, *first = _calls(source, [base, base])
    if len(first) < 2 or not (addresses := _addresses(source, names, start, first[0])):
        return None
    trials, free = [_Trial(base, values) for values in first], set()
    for name in own:
        other = base | {name: base[name] + (1 if base[name] < ranges[name][1] else -1)}
        if other[name] >= ranges[name][0]:
            trials += [_Trial(other, values) for values in _calls(source, [other, other])[1:]]
            free |= {name} if len(_calls(source, [base, other])) == 3 else set()
    tied = [d for d in source.axes.all_dims() if isinstance(d, str) and d in own and d not in free]
    example = source.axes.solve([tensor.shape for tensor in source.call.tensors.values()])
    last = [*first, *_calls(source, [example, example])[1:]][-1]
    for address in addresses:
        seen = [pytree.tree_flatten(trial.values.get(address)) for trial in trials]
        if any(_outline(own) != _outline(seen[0]) for own in seen):
            return None
        source = _holding(source, address, start, last, trials, tied, most)
    if source.call.ports.call_number is None and any(h.is_late for h in source.call.ports.held):
        name, size = source.free_name("state_call"), source.free_name("call_number")
        marker = source.beside_inputs(torch.zeros(2))
        source = source.with_input(name, marker, [size], {size: (1, 2, 2)})
        source = source.with_ports(call_number=name)
    return source


def reached_ranges(
    source: Source, outputs: Sequence[Output], profiles: Sequence[Profile]
) -> dict[str, Range]:
    """Of the sizes that only state has: as far as the calls can take them, and no further."""
    ranges, by_name = shapes.overall_ranges(profiles), {output.name: output for output in outputs}
    found = {}
    for state in source.call.ports.states:
        dims, initial = source.axes.dims[state.input], source.initial.get(state.input)
        for axis, (name, new) in enumerate(
            zip(dims, by_name[state.output].shape or (), strict=False)
        ):
            if isinstance(name, str) and name in source.state_sizes:
                low, high = spans.span(new, ranges) or (0, ranges[name][1])
                start = low if initial is None else initial.shape[axis]
                low, high = (
                    max(min(low, start, ranges[name][0]), 0),
                    min(max(high, start), ranges[name][1]),
                )
                found[name] = low, min(profiles[0].opt[name], high), high
    return found


def _own_inputs(source: Source) -> list[str]:
    return [name for name in source.call.tensors if name not in source.call.ports.names]


def _calls(source: Source, sizes: Sequence[Sizes]) -> list[Values]:
    """What the model holds at the start, and after each call up to one that fails."""
    rehearsal = Rehearsal(source.module, source.call, source.axes, sizes[0]).off_gpu()
    with rehearsal.session() as session:
        found = homes(session.model)

        def values() -> Values:
            held = {(at, key): v for at, home in found.items() for key, v in home.owner.items()}
            return {at: _copied(v) for at, v in held.items() if not isinstance(v, torch.nn.Module)}

        seen = [values()]
        with contextlib.suppress(Exception):
            for own in sizes:
                session.call([tensor.cpu() for tensor in rehearsal.inputs_at(own)])
                seen.append(values())
    return seen


def _copied(value: Any) -> Any:
    """Weights are too large to copy, and are no state."""
    is_weights = any(isinstance(leaf, torch.nn.Parameter) for leaf in pytree.tree_leaves(value))
    return None if is_weights else pytree.tree_map_only(Tensor, torch.clone, value)


def _addresses(
    source: Source, names: Collection[str], start: Values, after: Values
) -> list[Address]:
    """With the flags beside the state that the first call sets, such as `self.started`."""
    known = {(held.home, held.key) for held in source.call.ports.held}
    found: dict[Address, None] = {}
    for name in names:
        own = [a for a in after if f"{name}[".startswith(f"{a[0][0]}.{a[1]}[") and a not in known]
        if not own or not any(isinstance(v, Tensor) for v in pytree.tree_leaves(after[own[0]])):
            return []
        found[own[0]] = None
    owners = {home[0] for home, _ in found}
    flags = (a for a, value in after.items() if isinstance(value, bool) and a[0][0] in owners)
    return [*found, *(a for a in flags if after[a] is not start.get(a))]


def _outline(flat: tuple[list[Any], pytree.TreeSpec]) -> object:
    leaves, form = flat
    return form, [(v.dtype, v.dim()) if isinstance(v, Tensor) else repr(v) for v in leaves]


def _holding(
    source: Source,
    address: Address,
    start: Values,
    last: Values,
    trials: Sequence[_Trial],
    tied: Sequence[str],
    most: int,
) -> Source:
    leaves, form = pytree.tree_flatten(last[address])
    firsts = pytree.tree_flatten(start.get(address, holders.ABSENT))
    is_late = _outline(firsts) != _outline((leaves, form))
    initial = {}
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor):
            continue
        title = f"state.{address[0][0]}.{address[1]}".replace(".self.", ".", 1)
        name = source.free_name(title if form.is_leaf() else f"{title}.{index}")
        seen = [(t.sizes, pytree.tree_leaves(t.values[address])[index].shape) for t in trials]
        dims = list(_dims(name, seen, tied))
        own = {
            dim: axis for axis, dim in enumerate(dims) if isinstance(dim, str) and dim not in tied
        }
        ranges = {}
        for size, axis in own.items():
            lengths = [leaf.shape[axis], *([] if is_late else [firsts[0][index].shape[axis]])]
            ranges[size] = min(1, *lengths), max(lengths[0], 1), max(most, *lengths)
        if not is_late:
            initial[name] = np.array(arrays.to_numpy(firsts[0][index]))
            fixed = (
                pair for pair in zip(dims, initial[name].shape, strict=True) if pair[0] not in own
            )
            is_late = any(dim != length for dim, length in fixed)
        source = source.with_input(name, source.beside_inputs(leaf), dims, ranges)
        source = replace(source, state_sizes=(*source.state_sizes, *own))
        leaves[index] = State(name, f"next_{name}")
    held = Held(*address, form, tuple(leaves), is_late)
    source = replace(source, initial={**source.initial, **({} if is_late else initial)})
    return source.with_ports(held=(*source.call.ports.held, held))


def _dims(
    name: str, seen: Sequence[tuple[Sizes, Sequence[int]]], tied: Sequence[str]
) -> Iterator[Dim]:
    """A number; a size that must stay the same from call to call; or a size of its own."""
    for axis, length in enumerate(seen[0][1]):
        known: list[Dim] = [length, *tied]
        fitting = (
            dim
            for dim in known
            if all(shapes.evaluate(dim, sizes) == shape[axis] for sizes, shape in seen)
        )
        yield next(fitting, f"{name}_{axis}")
