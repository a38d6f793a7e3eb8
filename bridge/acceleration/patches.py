"""Replaces methods of single modules, and leaves their classes alone."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch


class Patch:
    """Stands in a module's own attributes, and looks like the method that it hides."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.original = getattr(module, name)
        self.is_installed = False
        # Another library may have put a function of its own there.
        self.hidden = vars(module).get(name)
        functools.update_wrapper(self, self.original, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Whoever took it while it was installed may still call it.
        if not self.is_installed or _is_traced():
            return self.original(*args, **kwargs)
        return self.call(args, kwargs)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def install(self) -> None:
        self.is_installed = True
        vars(self.module)[self.name] = self

    def remove(self) -> None:
        self.is_installed = False
        own = vars(self.module)
        if own.get(self.name) is self and self.hidden is None:
            del own[self.name]
        elif own.get(self.name) is self:
            own[self.name] = self.hidden

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module is the plain PyTorch one."""
        if self.hidden is None:
            return getattr, (self.module, self.name)
        return functools.partial, (self.hidden,)


def install(patches: Iterable[Patch]) -> None:
    for patch in patches:
        patch.install()


def remove(patches: Iterable[Patch]) -> None:
    for patch in patches:
        patch.remove()


@contextlib.contextmanager
def installed(patches: Sequence[Patch]) -> Iterator[None]:
    try:
        install(patches)
        yield
    finally:
        remove(patches)


def _is_traced() -> bool:
    """torch.compile, torch.export, torch.jit.trace and torch.func need PyTorch's own operators."""
    return (
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
    )
