"""Tells the user, once, what stays in PyTorch."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence

from torch.fx import Node

from bridge.errors import BridgeError, Place
from bridge.torch_backend.segment import origin_of
from bridge.torch_backend.settings import Settings

_warned: set[Hashable] = set()


class FallbackWarning(UserWarning):
    """Part of a compiled or accelerated model runs in PyTorch, and not in an engine."""


def name_of(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def kind_of(node: Node) -> Hashable:
    """The same for one operator on one line, in every layer."""
    return node.target, origin_of(node)


def announce(nodes: Sequence[Node], error: BridgeError, settings: Settings) -> None:
    """Warn that `nodes` stay in PyTorch because of `error`; in strict mode, raise it."""
    origins = list(dict.fromkeys(map(origin_of, nodes)))
    lines = {(origin.file, origin.line) for origin in origins if origin}
    located = [p for p in error.places if p.origin and (p.origin.file, p.origin.line) in lines]
    why = next((place.why for place in error.places if place.why), "")
    error.places = located or [Place(origins[-1], why)]
    if settings.strict:
        raise error
    key = tuple(map(kind_of, nodes)), repr(settings)
    if key not in _warned:
        _warned.add(key)
        names = list(dict.fromkeys(map(name_of, nodes)))
        what = ", ".join(names) if len(names) <= 3 else f"A run of {len(nodes)} operators"
        warnings.warn(
            f"onnx_bridge: {what} stays in PyTorch. "
            f"{BridgeError(error.cause, places=error.places)}\n"
            'options={"strict": True} makes this an error.',
            FallbackWarning,
            stacklevel=2,
        )


def forget_warnings() -> None:
    _warned.clear()
