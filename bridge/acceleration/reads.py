"""What a method's code reads: which attributes, and what outside the module."""

from __future__ import annotations

import contextlib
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
        snapshot = Snapshot(model, follows_code=True, is_tracing=True, examines=code.is_users)
        self.words = _with_methods(snapshot.words, model)
        # The user's globals, class attributes and closures, each with a title.
        self.outside: list[tuple[str, holders.Names]] = []
        for holder in (each for each in snapshot.holders if isinstance(each, holders.Names)):
            owner = holder.owner
            if isinstance(owner, types.CellType):
                self.outside.append((f"closure {len(self.outside)}'s {holder.path}", holder))
            elif isinstance(owner, type):
                self.outside.append((owner.__name__, holder))
            elif isinstance(owner, dict) and holder.saved:
                self.outside.append((str(owner.get("__name__")), holder))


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


def _with_methods(words: set[str], model: torch.nn.Module) -> set[str]:
    """Adds the words of the libraries' methods that these lead to."""
    kinds = {base for module in model.modules() for base in type(module).__mro__}
    waiting, found = list(words), set(words)
    while waiting:
        word = waiting.pop()
        for member in (vars(kind)[word] for kind in kinds if word in vars(kind)):
            body: Any = member.fget if isinstance(member, property) else member
            body = inspect.unwrap(body) if inspect.isfunction(body) else None
            if inspect.isfunction(body) and word != "__init__":
                new = {*code.mentioned(body.__code__), *code.texts(body.__code__)} - found
                found |= new
                waiting += new
    return found
