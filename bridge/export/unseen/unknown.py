"""Shows that a Python value does not matter, by running the model with an unknown in its place.

An unknown takes part in arithmetic, and can be stored and printed. A branch on it is taken each way
in turn. Whatever else asks for its value, the result may depend on it.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn

from torch.utils._pytree import tree_leaves

from bridge.export import holders
from bridge.export.snapshot import Snapshot
from bridge.export.unseen import lines
from graph_fixes import Origin

Site = tuple[CodeType, int]

# Beyond either, the value is taken to matter.
_MOST_RUNS = 24
_MOST_QUESTIONS = 10_000
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()


class NoValueError(RuntimeError):
    pass


def site() -> Site:
    frame = lines.model_frame()
    return frame.f_code, frame.f_lasti


@dataclass
class Forks:
    """One run's answer at each branch. An answer of None raises, as tracing does."""

    answers: dict[Site, bool | None]
    # Where an unknown was asked for its value, and where it was first branched on or computed with.
    use: Origin | None = None
    first: Origin | None = None
    questions: int = field(default=0, repr=False)

    def ask(self) -> bool:
        self.note()
        self.questions += 1
        if self.questions > _MOST_QUESTIONS:
            self.fail()
        answer = self.answers.setdefault(site(), False)
        if answer is None:
            raise NoValueError
        return answer

    def note(self) -> None:
        self.first = self.first or lines.here()

    def fail(self) -> NoReturn:
        self.use = self.use or lines.here()
        raise NoValueError


class Unknown:
    def __init__(self, forks: Forks, *, is_fraction: bool = False) -> None:
        """A fraction is known to lie between 0 and 1."""
        self._forks, self._is_fraction = forks, is_fraction

    def __bool__(self) -> bool:
        return self._forks.ask()

    def __format__(self, spec: str) -> str:
        return "?"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._derived()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = next(value for value in tree_leaves((args, kwargs)) if isinstance(value, cls))
        name = getattr(func, "__name__", "")
        is_write = name.startswith(("__i", "__set")) if name.endswith("__") else name.endswith("_")
        if is_write or "out" in (kwargs or {}):
            found._forks.fail()
        found._forks.note()
        return found._derived()

    def _derived(self, *_: object, **__: object) -> Unknown:
        return Unknown(self._forks)

    def _used(self, *_: object) -> NoReturn:
        self._forks.fail()


def _comparison(name: str) -> Callable[[Unknown, Any], Any]:
    def compare(unknown: Unknown, other: Any) -> Any:
        if unknown._is_fraction and isinstance(other, int | float) and not 0 < other < 1:
            return getattr(operator, name)(0.5, other)
        return unknown._derived()

    return compare


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC)):
    setattr(Unknown, f"__{_name}__", Unknown._derived)
for _name in "neg pos abs invert round call getitem setitem delitem array_ufunc".split():
    setattr(Unknown, f"__{_name}__", Unknown._derived)
for _name in "int float complex index len iter contains hash".split():
    setattr(Unknown, f"__{_name}__", Unknown._used)
for _name in "lt le gt ge eq ne".split():
    setattr(Unknown, f"__{_name}__", _comparison(_name))


@contextlib.contextmanager
def shadowing(start: Snapshot, builtins: Mapping[str, Any]) -> Iterator[None]:
    """Python insists that `len` and `float` give real numbers, so the model's files get others."""
    spaces = (holder.owner for holder in start.holders if type(holder) is holders.Names)
    with contextlib.ExitStack() as undo:
        for names in spaces:
            for name in builtins.keys() - names.keys():
                names[name] = builtins[name]
                undo.callback(names.pop, name, None)
        yield


def dependence(
    run: Callable[[Forks], object], others: Sequence[bool | None] = (True,)
) -> Forks | None:
    """A run that shows the unknowns to matter; None if every way through gives the same.

    Each branch is answered with False, and with each of `others`. `run` returns what to compare,
    or None for a run that does not count.
    """
    waiting: list[dict[Site, bool | None]] = [{}]
    results = set()
    for _ in range(_MOST_RUNS):
        given = waiting.pop()
        forks = Forks(dict(given))
        try:
            results.add(run(forks))
        except Exception:
            return forks
        if forks.use or len(results - {None}) > 1:
            return forks
        asked = list(forks.answers.items())
        for index in range(len(given), len(asked)):
            waiting += [{**dict(asked[:index]), asked[index][0]: other} for other in others]
        if not waiting:
            return None
    return forks
