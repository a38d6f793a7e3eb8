"""Finds the calls that look like the example to an engine, and mean something else to the model.

`2.0` equals `2`, and a dict equals itself in another order. Each such form is tried on the model.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from bridge import nesting
from bridge.export.call import ExampleCall
from bridge.export.dynamic import Axes
from bridge.export.unseen import stress
from bridge.export.unseen.rehearsal import Rehearsal, rehearse
from bridge.nesting import ORDER, RefusedForm, form_of
from bridge.shapes import Sizes

Path = tuple[tuple[Any, int], ...]


@dataclass(frozen=True)
class _Twin:
    form: RefusedForm
    # A constant, a type of sequence, or keys in another order.
    other: Any
    # Twins of one kind are tried in one call, and one by one only if that differs.
    kind: str


def refused_forms(
    model: torch.nn.Module, call: ExampleCall, axes: Axes, sides: Sequence[Sequence[Sizes]]
) -> tuple[RefusedForm, ...]:
    """`sides` has sizes for each way that the model takes through its branches on them."""
    given = _named(call, *call.with_tensors(list(call.tensors.values())))
    twins = [
        twin
        for name, value in {**call.default_values, **given}.items()
        for twin in _twins(value, ((name, 0),))
    ]
    for names in call.groups.values():
        twins += _orders([name for name in names if name not in call.positional], ())
    refused: dict[RefusedForm, None] = {}
    for tries in sides if twins else ():
        rehearsal = rehearse(model, call, axes, tries)
        if rehearsal is None:
            continue
        for kind in dict.fromkeys(twin.kind for twin in twins):
            alike = [twin for twin in twins if twin.kind == kind and twin.form not in refused]
            if len(alike) > 1 and _has_same_formula(rehearsal, alike):
                continue
            refused |= {twin.form: None for twin in alike if _means_otherwise(rehearsal, twin)}
    return tuple(refused)


def _twins(value: Any, path: Path) -> Iterator[_Twin]:
    if nesting.is_constant(value):
        for other in _equals(nesting.as_constant(value)):
            if form_of(other) != form_of(value):
                yield _Twin(RefusedForm(path, form_of(other)), other, form_of(other))
    elif opened := nesting.open_container(value):
        kind, items = opened
        if type(value) in (tuple, list):
            sequence = list if kind == "tuple" else tuple
            yield _Twin(RefusedForm(path, sequence.__name__), sequence, "sequence")
        elif kind == "dict":
            yield from _orders(list(items), path)
        for index, (key, item) in enumerate(items.items()):
            yield from _twins(item, (*path, (key, index)))


def _equals(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [str.__str__(value)]
    if not isinstance(value, int | float) or not abs(value) < 2**63:
        return []
    zero = [] if isinstance(value, bool) else [-0.0]
    numbers = [int(value), float(value) + 0.0, bool(value), *zero]
    return [other for other in numbers if other == value]


def _orders(keys: list[Any], path: Path) -> Iterator[_Twin]:
    """Between them, these move every key, and swap every two."""
    orders = {"reversed": keys[::-1], "rotated": keys[1:] + keys[:1]}
    for kind, order in list(orders.items())[: max(len(keys) - 1, 0)]:
        yield _Twin(RefusedForm(path, ORDER, tuple(keys)), order, kind)


def _has_same_formula(rehearsal: Rehearsal, twins: Sequence[_Twin]) -> bool:
    result = rehearsal.once(
        rehearsal.inputs, edit=functools.partial(_edit, rehearsal.example, twins)
    )
    return bool(result and rehearsal.plain and result.formula == rehearsal.plain.formula)


def _means_otherwise(rehearsal: Rehearsal, twin: _Twin) -> bool:
    edit = functools.partial(_edit, rehearsal.example, [twin])
    result = rehearsal.once(rehearsal.inputs, edit=edit)
    if result is None:
        # A sequence that the model cannot take has no other meaning to mistake it for.
        return twin.kind != "sequence"
    if rehearsal.plain and result.formula == rehearsal.plain.formula:
        return False
    if rehearsal.plain and not stress.are_close(rehearsal.plain, result):
        return True
    safe = rehearsal.off_gpu()
    return stress.ever_differ(safe.once, functools.partial(safe.once, edit=edit), safe.inputs)


def _named(call: ExampleCall, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip(call.positional, args, strict=False)), **kwargs}


def _edit(
    call: ExampleCall, twins: Sequence[_Twin], args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    named = _named(call, args, kwargs)
    for twin in twins:
        named = _replaced(named, twin.form.path, twin)
    return [named.pop(name) for name in call.positional[: len(args)]], named


def _replaced(value: Any, path: Path, twin: _Twin) -> Any:
    if not path and twin.form.form != ORDER:
        return twin.other(value) if twin.kind == "sequence" else twin.other
    _, items = nesting.open_container(value) or ("", {})
    if path:
        key = path[0][0]
        return nesting.with_items(value, {**items, key: _replaced(items.get(key), path[1:], twin)})
    result = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
    for key in twin.other:
        result[key] = result.pop(key)
    return result
