"""How a family of operators says what it replaces, and what it cannot."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

Rule = Callable[..., Any]
_R = TypeVar("_R", bound=Rule)

_SHORT_NAMES = {"Tensor": "torch.Tensor", "F": "torch.nn.functional"}


class UnsupportedError(Exception):
    """Raised by a rule, for a call that no ONNX graph of ours can compute."""

    def __init__(self, why: str, advice: str) -> None:
        super().__init__(why)
        self.why = why
        self.advice = advice


@dataclass(frozen=True)
class Absent:
    """Stands for what this release of torch lacks. Its rules are left out, and a call refuses."""

    name: str

    def __getattr__(self, overload: str) -> Absent:
        return Absent(f"{self.name}.{overload}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(
            f"its rule needs {self.name}, which torch {torch.__version__} lacks",
            "use a release of torch that has it",
        )


def named(path: str) -> Any:
    """Such as "torch.cov", "Tensor.cov" or "F.embedding"; `Absent` if torch has no such thing."""
    head, _, rest = path.partition(".")
    try:
        return pkgutil.resolve_name(f"{_SHORT_NAMES.get(head, head)}.{rest}")
    except (AttributeError, ImportError):
        return Absent(path)


@dataclass(frozen=True)
class _Operator:
    """One of torch.ops, in which an overload that torch lacks is `Absent`."""

    _packet: Any

    def __getattr__(self, overload: str) -> Any:
        return getattr(self._packet, overload, Absent(f"{self._packet}.{overload}"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._packet(*args, **kwargs)


@dataclass(frozen=True)
class _Operators:
    """A namespace of torch.ops, in which an operator that torch lacks is `Absent`."""

    _namespace: str

    def __getattr__(self, name: str) -> Any:
        packet = getattr(getattr(torch.ops, self._namespace), name, None)
        return Absent(f"{self._namespace}.{name}") if packet is None else _Operator(packet)


aten = _Operators("aten")
prims = _Operators("prims")


@dataclass
class Rules:
    """A rule takes its operator's arguments, and returns NotImplemented to leave a call alone."""

    # Applied to the traced program. The first choice, since they see each call in one spelling.
    decompositions: dict[Any, Rule] = field(default_factory=dict)
    # Applied while tracing, to functions whose tracing would already freeze a size or fail.
    interceptions: dict[Any, Rule] = field(default_factory=dict)
    # Operators with a faulty translation, for which torch's own decomposition is used.
    distrusted: set[Any] = field(default_factory=set)

    def distrusts(self, *operators: Any) -> None:
        self.distrusted.update(_present(operators))

    def decomposes(self, *operators: Any) -> Callable[[_R], _R]:
        return _adding_to(self.decompositions, operators)

    def intercepts(self, *functions: Any) -> Callable[[_R], _R]:
        """Functions are given as `named` takes them, so that torch may lack any."""
        found = tuple(named(each) if isinstance(each, str) else each for each in functions)
        return _adding_to(self.interceptions, found)


def _present(keys: tuple[Any, ...]) -> list[Any]:
    return [key for key in keys if not isinstance(key, Absent)]


def _adding_to(table: dict[Any, Rule], keys: tuple[Any, ...]) -> Callable[[_R], _R]:
    def add(rule: _R) -> _R:
        table.update(dict.fromkeys(_present(keys), rule))
        return rule

    return add
