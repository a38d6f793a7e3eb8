"""The things that Python keeps values in, each able to say what changed and to change back."""

from __future__ import annotations

import collections
import contextlib
import enum
import operator
import random
import types
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch

PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, np.generic)
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
ABSENT: Any = object()
# Of a larger tensor or array no copy is kept.
_COPIED_BYTES = 1 << 18


def is_same(first: Any, second: Any) -> bool:
    is_plain = type(first) is type(second) and isinstance(first, PLAIN)
    return first is second or (is_plain and bool(first == second))


class Holder:
    """`path` is how the model's code would name it, as in `self.encoder.cache`."""

    def __init__(self, owner: Any, path: str) -> None:
        self.owner, self.path = owner, path
        self.saved = self.read()

    def read(self) -> Any:
        raise NotImplementedError

    def items(self) -> Iterable[tuple[Any, Any]]:
        """What it held when it was saved."""
        return ()

    def put(self, key: Any, value: Any) -> None:
        self.owner[key] = value

    def name(self, key: Any) -> str:
        return self.path if key is ABSENT else f"{self.path}[{key!r}]"

    def changed(self) -> list[Any]:
        """The keys whose values changed; ABSENT stands for the whole."""
        return [] if self.read() == self.saved else [ABSENT]

    def restore(self) -> None:
        raise NotImplementedError


class Items(Holder):
    """A dict."""

    def read(self) -> dict[Any, Any]:
        return dict(self.owner.items())

    def items(self) -> Iterable[tuple[Any, Any]]:
        return self.saved.items()

    def changed(self) -> list[Any]:
        old, new = self.saved, self.read()
        if (
            len(old) == len(new)
            and all(map(operator.is_, old.values(), new.values()))
            and old.keys() == new.keys()
        ):
            return []
        keys = {**old, **new}
        return [key for key in keys if not is_same(old.get(key, ABSENT), new.get(key, ABSENT))]

    def restore(self) -> None:
        for key in self.changed():
            self.put(key, self.saved.get(key, ABSENT))

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            del self.owner[key]
        else:
            self.owner[key] = value


class Attributes(Items):
    """An object's `__dict__`."""

    def name(self, key: Any) -> str:
        return f"{self.path}.{key}" if self.path else str(key)


class Names(Attributes):
    """Some of a module's globals."""

    def __init__(self, owner: Any, path: str, names: Collection[str]) -> None:
        self._names = names
        super().__init__(owner, path)

    def read(self) -> dict[Any, Any]:
        return {name: self.owner[name] for name in self._names if name in self.owner}


class Members(Names):
    """What only `setattr` can write: a class's attributes, slots, a closure's cell."""

    def read(self) -> dict[Any, Any]:
        if isinstance(self.owner, type):
            return {name: v for name, v in vars(self.owner).items() if not name.startswith("__")}
        found = {}
        for name in self._names:
            with contextlib.suppress(AttributeError, ValueError):
                found[name] = object.__getattribute__(self.owner, name)
        return found

    def name(self, key: Any) -> str:
        return self.path if isinstance(self.owner, types.CellType) else super().name(key)

    def put(self, key: Any, value: Any) -> None:
        base: Any = type if isinstance(self.owner, type) else object
        if value is ABSENT:
            base.__delattr__(self.owner, key)
        else:
            base.__setattr__(self.owner, key, value)


class Elements(Holder):
    """A list, deque or set."""

    def read(self) -> list[Any]:
        return list(self.owner)

    def items(self) -> Iterable[tuple[Any, Any]]:
        return () if isinstance(self.owner, set) else enumerate(self.saved)

    def changed(self) -> list[Any]:
        if len(self.owner) != len(self.saved):
            return [ABSENT]
        is_kept = all(map(operator.is_, self.owner, self.saved))
        return [] if is_kept or all(map(is_same, self.owner, self.saved)) else [ABSENT]

    def restore(self) -> None:
        if self.changed():
            self.owner.clear()
            (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(self.saved)


class Array(Holder):
    def read(self) -> bytes | None:
        is_copied = self.owner.flags.writeable and self.owner.nbytes <= 64 * _COPIED_BYTES
        return self.owner.tobytes() if is_copied and not self.owner.dtype.hasobject else None

    def restore(self) -> None:
        if self.changed():
            self.owner[...] = np.frombuffer(self.saved, self.owner.dtype).reshape(self.owner.shape)


class TensorVersion(Holder):
    """Sees a write and runs no operator, as suits a trace, in which no write is real."""

    def read(self) -> int:
        with torch._C.DisableTorchFunction():
            return 0 if self.owner.is_inference() else int(self.owner._version)

    def restore(self) -> None:
        pass


class TensorValues(Holder):
    def read(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        data = self.owner.detach()
        return data, data.clone() if data.nbytes <= _COPIED_BYTES else None

    def changed(self) -> list[Any]:
        return [ABSENT] if self._is_moved() or self._is_written() else []

    def restore(self) -> None:
        data, copy = self.saved
        if self._is_moved():
            self.owner.data = data
        if self._is_written():
            data.data.copy_(copy)

    def _is_moved(self) -> bool:
        data = self.saved[0]
        return bool((self.owner.data_ptr(), self.owner.shape) != (data.data_ptr(), data.shape))

    def _is_written(self) -> bool:
        data, copy = self.saved
        if copy is None or torch.equal(data, copy):
            return False
        return not ((data == copy) | (data.isnan() & copy.isnan())).all()


class Generator(Holder):
    """Of random numbers."""

    def read(self) -> Any:
        if isinstance(self.owner, random.Random):
            return self.owner.getstate()
        is_legacy = isinstance(self.owner, np.random.RandomState)
        return self.owner.get_state(legacy=False) if is_legacy else self.owner.bit_generator.state

    def changed(self) -> list[Any]:
        return [] if repr(self.read()) == repr(self.saved) else [ABSENT]

    def restore(self) -> None:
        if isinstance(self.owner, random.Random):
            self.owner.setstate(self.saved)
        elif isinstance(self.owner, np.random.RandomState):
            self.owner.set_state(self.saved)
        else:
            self.owner.bit_generator.state = self.saved


class Memo(Holder):
    """A functools cache. It can only be emptied, which drops the fake tensors of a trace."""

    def read(self) -> int:
        return int(self.owner.cache_info().misses)

    def restore(self) -> None:
        if self.changed():
            self.owner.cache_clear()


SEQUENCES = (list, collections.deque, set)
