"""What a method's code reads: which attributes, and what outside the module."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch

from bridge.export import code, holders
from bridge.export.snapshot import Snapshot


class Mentions:
    """From the text of the code, and so of every branch."""

    def __init__(self, model: torch.nn.Module) -> None:
        snapshot = Snapshot(model, follows_code=True, is_tracing=True)
        self.words = set(snapshot.words)
        for kind in {base for module in model.modules() for base in type(module).__mro__}:
            self.words |= _unfollowed_words(kind)
        # The user's globals, class attributes and closures, each with a title.
        self.outside: list[tuple[str, holders.Names]] = []
        for holder in (each for each in snapshot.holders if isinstance(each, holders.Names)):
            owner = holder.owner
            if isinstance(owner, types.CellType):
                self.outside.append((f"closure {len(self.outside)}'s {holder.path}", holder))
            elif isinstance(owner, type) and not code.is_library(owner):
                self.outside.append((owner.__name__, holder))
            elif isinstance(owner, dict) and code.is_users(owner.get("__file__") or "<string>"):
                self.outside += [(str(owner.get("__name__")), holder)] if holder.saved else []


@contextlib.contextmanager
def noting_attributes(names: set[str]) -> Iterator[None]:
    """Gathers the names that are asked of any module, also those that the code puts together."""

    def look_up(module: torch.nn.Module, name: str) -> Any:
        names.add(name)
        return object.__getattribute__(module, name)

    torch.nn.Module.__getattribute__ = look_up  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        del torch.nn.Module.__getattribute__


@functools.lru_cache(maxsize=1024)
def _unfollowed_words(kind: type) -> frozenset[str]:
    """A snapshot does not follow the code of torch and transformers, so all their methods count."""
    if kind is torch.nn.Module or code.is_examined(code.file_of(kind)):
        return frozenset()
    members = (m.fget if isinstance(m, property) else m for m in vars(kind).values())
    bodies = [inspect.unwrap(m) for m in members if inspect.isfunction(m)]
    return frozenset(
        word
        for body in bodies
        if inspect.isfunction(body) and body.__name__ != "__init__"
        for word in (*code.mentioned(body.__code__), *code.texts(body.__code__))
    )
