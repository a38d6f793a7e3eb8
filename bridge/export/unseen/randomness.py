"""Python's and NumPy's random numbers, which a trace would fix at one draw."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from bridge.errors import ExportError, Place
from bridge.export.code import is_model_code
from bridge.export.holders import GENERATORS
from bridge.export.unseen import lines
from bridge.export.unseen.rehearsal import Rehearsal
from bridge.export.unseen.unknown import Forks, Unknown, dependence
from graph_fixes import Origin

_SEEDING = ("seed", "setstate", "set_state")
_NOT_DRAWS = (*_SEEDING, "getstate", "get_state")
# The arguments with which each gives a number between 0 and 1.
_FRACTIONS = {"random": (), "rand": (), "random_sample": (), "uniform": (0, 1)}


def draws(value: Any) -> bool:
    """Whether it is a generator, or a method of one, as `random.random` is."""
    is_method = type(value).__name__ in ("method", "builtin_function_or_method")
    return issubclass(type(value.__self__ if is_method else value), GENERATORS)


def refusal(origin: Origin | None) -> ExportError:
    why = "The result depends on this draw, and tracing would keep the one that it saw."
    advice = "draw only while self.training, or pass the random values in as a tensor."
    return ExportError(
        "The model draws random numbers outside torch.", places=[Place(origin, why, advice)]
    )


def refuse_randomness(rehearsal: Rehearsal) -> None:
    """A draw that eval mode ignores is harmless, and so is one after a fixed seed."""
    places: list[Origin] = []

    def run(forks: Forks) -> object:
        blind = _Blind(forks, places)
        with rehearsal.session() as session:
            session.start.substitute(lambda _, value: blind.stand_in(value))
            return session.call(rehearsal.inputs, blind.modules()).outputs.digest

    if (forks := dependence(run)) and places:
        use = forks.use or forks.first
        earlier = [p for p in places if use and p.file == use.file and p.line <= use.line]
        raise refusal(max(earlier, key=lambda place: place.line, default=places[0]))


class _Blind:
    """Makes each draw of the model's code an unknown."""

    def __init__(self, forks: Forks, places: list[Origin]) -> None:
        self._forks, self._places = forks, places
        self._thread = threading.get_ident()
        self._seeded: set[int] = set()

    def stand_in(self, value: Any) -> Any:
        if not draws(value):
            return None
        if not issubclass(type(value), GENERATORS):
            return self._method(value.__self__, value.__name__, value)
        names = (n for n in dir(value) if n[0] != "_" and callable(getattr(value, n)))
        methods: dict[str, Any] = {
            name: self._method(value, name, getattr(value, name)) for name in names
        }
        return mock.NonCallableMock(spec=value, **methods)

    @contextlib.contextmanager
    def modules(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for module, generator in ((random, random.random), (np.random, np.random.rand)):
                owner = getattr(generator, "__self__", None)
                for name, value in list(vars(module).items()):
                    if name[0] != "_" and (draws(value) or name in _SEEDING):
                        blind = self._method(owner, name, value)
                        undo.enter_context(mock.patch.object(module, name, blind))
            yield

    def _method(self, owner: object, name: str, real: Callable[..., Any]) -> Callable[..., Any]:
        def draw(*args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1).f_code.co_filename
            is_models = threading.get_ident() == self._thread and is_model_code(caller)
            if name in _SEEDING and any(v is not None for v in (*args, *kwargs.values())):
                self._seeded.add(id(owner))
            if not is_models or name in _NOT_DRAWS or id(owner) in self._seeded:
                return real(*args, **kwargs)
            self._places.append(lines.here())
            if name == "shuffle":
                self._forks.fail()
            is_fraction = name in _FRACTIONS and not kwargs and args in ((), _FRACTIONS[name])
            return Unknown(self._forks, is_fraction=is_fraction)

        return draw
