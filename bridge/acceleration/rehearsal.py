"""What a call does besides returning a result, since an engine does nothing else."""

from __future__ import annotations

import contextlib
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from bridge import nesting
from bridge.acceleration import results
from bridge.acceleration.application import Draws
from bridge.acceleration.contents import Contents, is_same, spelled
from bridge.acceleration.guard import changed
from bridge.acceleration.reads import noting_attributes
from bridge.acceleration.site import Site
from bridge.acceleration.watch import Call, named
from bridge.errors import ExportError
from bridge.export import failures
from bridge.export.call import ExampleCall
from bridge.export.scope import borrowed
from bridge.verify.metrics import GRAPH_TOLERANCE


@dataclass(frozen=True)
class Rehearsal:
    result: Any
    # The argument, a dict, that the method fills and returns.
    filled: str | None
    # Attributes in which it keeps counts, or caches that do not depend on the data.
    written: frozenset[str]
    # The names that it asks of modules.
    read: frozenset[str]


def rehearse(site: Site, example: Call) -> Rehearsal:
    """Raises ExportError where the application could miss something that the call does."""
    call = ExampleCall(site.model, example.args, example.kwargs)
    draws = Draws()
    read: set[str] = set()
    try:
        with borrowed(site.model):
            start = Contents(site)
            versions = {key: _version(tensor) for key, tensor in start.tensors.items()}
            with noting_attributes(read):
                result, filled = _call(site, call, [t.clone() for t in call.tensors.values()])
            # A draw that eval mode ignores, as for dropping layers, changes no result.
            if draws.has_torch_drawn() and _is_random(site, call, result):
                raise ExportError("It draws random numbers, and an engine would draw others.")
            kept = [key for key, t in start.tensors.items() if _version(t) != versions[key]]
            first = last = Contents(site)
            if changed(start.values, first.values):
                # After a call on other values a cache is the same, and a kept result is not.
                _call(site, call, list(map(_other_values, call.tensors.values())))
                last = Contents(site)
                kept += [k for k, t in last.tensors.items() if _differs(first.values.get(k), t)]
            if kept:
                raise ExportError(
                    f"It keeps a tensor in {spelled(kept[0])} from call to call, "
                    "which an engine would leave as it is."
                )
    finally:
        draws.restore()
    written = frozenset(name for name, _ in changed(start.values, last.values))
    return Rehearsal(result, filled, written, frozenset(read))


def refuse_notes(site: Site, call: ExampleCall, others: Sequence[torch.Tensor]) -> None:
    """Of an attribute that follows the latest call, as `self.size = x.shape` does.

    It is there for other code to read. A count, or a cache that only grows, never turns back.
    """
    own = list(call.tensors.values())
    seen = []
    with borrowed(site.model):
        for tensors in (own, list(map(_other_values, others)), own):
            with contextlib.suppress(ExportError):  # The other values may not suit the model.
                _call(site, call, [tensor.clone() for tensor in tensors])
            seen.append(Contents(site).values)
    first, other, last = seen
    for key in changed(first, other):
        if _differs(first.get(key), other.get(key)) and not _differs(first.get(key), last.get(key)):
            raise ExportError(
                f"It keeps something of its latest call in {spelled(key)}, "
                "which an engine would leave as it is."
            )


def _call(site: Site, call: ExampleCall, tensors: list[torch.Tensor]) -> tuple[Any, str | None]:
    args, kwargs = call.with_tensors(tensors)
    given = named(call, args, kwargs)
    before = {name: _outline(value) for name, value in given.items()}
    try:
        result = site.model(*args, **kwargs)
    except Exception as error:
        raise failures.example_error(error, site.module) from error
    for name, tensor in zip(call.tensors, tensors, strict=True):
        if tensor._version:
            raise ExportError(f"It writes into its argument {name}.")
    filled = next(
        (n for n, v in given.items() if v is result and isinstance(v, MutableMapping)), None
    )
    for name, value in given.items():
        if name != filled and _outline(value) != before[name]:
            raise ExportError(f"It changes its argument {name}.")
    return result, filled


def _is_random(site: Site, call: ExampleCall, first: Any) -> bool:
    second, _ = _call(site, call, [tensor.clone() for tensor in call.tensors.values()])
    return bool(results.difference(results.frozen(second), results.frozen(first), GRAPH_TOLERANCE))


def _outline(value: Any) -> Any:
    if opened := nesting.open_container(value):
        return [(key, _outline(item)) for key, item in opened[1].items()]
    return repr(value) if nesting.is_constant(value) else id(value)


def _other_values(tensor: torch.Tensor) -> torch.Tensor:
    """The same integers in other places, so that ids stay valid."""
    if tensor.is_floating_point():
        return tensor * 0.75
    if not tensor.dim() and tensor.dtype != torch.bool:
        return (tensor - 1).abs()
    return tensor.flip(-1) if tensor.dim() > 1 else tensor.clone()


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _differs(old: Any, new: Any) -> bool:
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return old is not new and not torch.equal(old, new)
    return not is_same(old, new)
