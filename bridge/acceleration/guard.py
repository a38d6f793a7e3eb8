"""Whether a module is still what its engines were built from."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from bridge.acceleration.contents import Contents, Key, is_same, spelled
from bridge.acceleration.identity import described
from bridge.acceleration.site import Site
from bridge.acceleration.weights import Weights

_ABSENT = object()


class Guard:
    def __init__(self, site: Site) -> None:
        # Attributes that the module's own calls write, and that are so no settings.
        self.written: set[str] = set()
        # The names that its calls were seen to ask for.
        self.read: set[str] = set()
        self._site = site
        self._weights = Weights()
        self._lock = threading.RLock()
        self.accept()

    def accept(self) -> None:
        """Takes the module as it is now for what was built."""
        self.contents = Contents(self._site)
        self._values, self._checksums = self._read()
        self._attributes = self.contents.attributes
        self._objection = self.contents.obstacle

    @property
    def has_objected(self) -> bool:
        """When it was last asked."""
        return bool(self._objection)

    def objection(self) -> str:
        """Why an engine would now be wrong; empty if it would not."""
        with self._lock:
            contents = self.contents
            # Weights change at every step of training, and need no checksum there.
            is_settled = contents.obstacle or self._weights.are_untouched()
            if not (is_settled and contents.are_unchanged()):
                self._objection = self._judge()
            return self._objection

    @contextlib.contextmanager
    def excusing(self, *, has_engines_form: bool) -> Iterator[None]:
        """Around a call of the original, which may fill a cache among its attributes.

        The export has shown that no result depends on what calls in an engine's form write. Of any
        other call, only the private notes that it adds are excused.
        """
        with self._lock:
            before = None if self.objection() else self.contents
        try:
            yield
        finally:
            if before is not None and not before.are_unchanged():
                with self._lock:
                    after = Contents(self._site)
                    names = {name for name, _ in changed(before.values, after.values)}
                    notes = {n for n in after.attributes - before.attributes if _last(n)[0] == "_"}
                    notes -= {name for name in notes if _last(name) in self.read}
                    self.written |= names & after.attributes if has_engines_form else notes

    def description(self) -> list[object]:
        """The same in another process, where the module is the same."""
        return [
            (key, self._checksums.get(key) or described(value))
            for key, value in self._values.items()
            if self._matters(key[0])
        ]

    def release(self) -> None:
        self._weights.release()

    def _matters(self, name: str) -> bool:
        if name in self.written:
            return False
        is_plain = name in self._attributes or name in self.contents.attributes
        return not is_plain or _last(name) in self.read or _last(name) in self._site.mentions.words

    def _read(self) -> tuple[dict[Key, Any], dict[Key, str]]:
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
            if self._matters(key[0]):
                return f"{spelled(key) or 'Its class'} has changed since the engine was built."
        return ""


def changed(before: dict[Key, Any], after: dict[Key, Any]) -> list[Key]:
    keys = {**before, **after}
    return [key for key in keys if not is_same(before.get(key, _ABSENT), after.get(key, _ABSENT))]


def _last(name: str) -> str:
    return name.rpartition(".")[2]
