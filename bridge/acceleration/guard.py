"""Whether a module is still what its engines were built from."""

from __future__ import annotations

import threading
from typing import Any

from bridge import nesting
from bridge.acceleration.contents import Contents, Key, is_same, spelled
from bridge.acceleration.site import Site
from bridge.acceleration.weights import Weights

_ABSENT = object()


class Guard:
    def __init__(self, site: Site) -> None:
        # Attributes that the module's own calls write, and that are so no settings.
        self.written: set[str] = set()
        self._site = site
        self._weights = Weights()
        self._lock = threading.RLock()
        self.accept()

    def accept(self) -> None:
        """Takes the module as it is now for what was built."""
        self._values, self._checksums = self._read()
        self._objection = self.contents.obstacle

    def objection(self) -> str:
        """Why an engine would now be wrong; empty if it would not."""
        with self._lock:
            contents = self.contents
            # Weights change at every step of training, and need no checksum there.
            is_settled = contents.obstacle or self._weights.are_untouched()
            if not (is_settled and contents.are_unchanged()):
                self._objection = self._judge()
            return self._objection

    def excuse_writes(self, before: Contents) -> None:
        """After a call of the original, which may have filled a cache among its attributes."""
        if not before.are_unchanged():
            with self._lock:
                after = Contents(self._site).values
                self.written |= {name for name, _ in changed(before.values, after)}

    def description(self) -> list[object]:
        """The same in another process, where the module is the same."""
        return [
            (key, self._checksums.get(key) or _described(value))
            for key, value in self._values.items()
            if key[0] not in self.written
        ]

    def release(self) -> None:
        self._weights.release()

    def _read(self) -> tuple[dict[Key, Any], dict[Key, str]]:
        self.contents = Contents(self._site)
        tensors = self.contents.tensors
        by_id = self._weights.read(tensors.values())
        # Without the tensors, so that one which is replaced is freed.
        values = {**self.contents.values, **dict.fromkeys(tensors)}
        return values, {key: by_id[id(tensor)] for key, tensor in tensors.items()}

    def _judge(self) -> str:
        self.contents = Contents(self._site)
        if self.contents.obstacle:
            return self.contents.obstacle
        values, checksums = self._read()
        for key in [*changed(self._checksums, checksums), *changed(self._values, values)]:
            # Libraries keep their books in private attributes, which they add as they go.
            is_new_note = key not in self._values and key[0].rpartition(".")[2].startswith("_")
            if key[0] not in self.written and not (is_new_note and not key[1]):
                return f"Its {spelled(key)} has changed since the engine was built."
        return ""


def changed(before: dict[Key, Any], after: dict[Key, Any]) -> list[Key]:
    keys = {**before, **after}
    return [key for key in keys if not is_same(before.get(key, _ABSENT), after.get(key, _ABSENT))]


def _described(value: Any) -> str:
    if isinstance(value, frozenset):
        return repr(sorted(map(_described, value)))
    if nesting.is_constant(value):
        return repr(value)
    return getattr(value, "__qualname__", None) or type(value).__qualname__
