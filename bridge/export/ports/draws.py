"""torch's random functions as arithmetic on a seed, alike in a trace and in an eager call."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bridge.export.operators.rules import UnsupportedError
from graph_fixes import noise

_COUNT = "the number of draws"
# No model seeds torch with this, so any other shows that it has done so.
_UNSEEDED = 0x5EED_0B21_D6E5
_SETTINGS = ("dtype", "device")
_IGNORED = ("layout", "memory_format", "pin_memory", "requires_grad")


class Draws(TorchFunctionMode):
    """The draws are counted in `carried`, which branches and loops take along."""

    def __init__(self, seed: Tensor, carried: dict[str, Tensor] | None) -> None:
        super().__init__()
        self._carried = {} if carried is None else carried
        self._carried[_COUNT] = torch.zeros((), dtype=torch.int64, device=seed.device)
        self._keys = (seed % noise.PRIME).unbind()
        self._has_generator = False

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(_UNSEEDED)
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        rule = _RULES.get(name)
        if rule is None or torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        own = {key: value for key, value in (kwargs or {}).items() if key not in _IGNORED}
        self._has_generator = own.pop("generator", None) is not None
        target = args[0] if name.endswith("_") else own.pop("out", None)
        result = rule(self, *args, **own)
        return result if target is None else target.copy_(result)

    def bits(self, shape: Sequence[Any], device: Any = None) -> Tensor:
        if self._has_generator or torch.initial_seed() != _UNSEEDED:
            raise UnsupportedError(
                "The model seeds or chooses this draw's generator, which no engine can repeat.",
                "draw with no generator and call engine.seed, or draw once into a buffer.",
            )
        count = self._carried[_COUNT]
        self._carried[_COUNT] = count + 1
        value = torch.zeros((), dtype=torch.int64, device=count.device)
        for size in shape:
            value = value[..., None] * size + torch.arange(size, device=count.device)
        for key, stride in zip(self._keys, noise.STRIDES, strict=True):
            value = (value + (key + count * stride)).fmod(noise.PRIME)
            value = (value * value).fmod(noise.PRIME) * value
        return value.fmod(noise.PRIME).to(device or torch.get_default_device())

    def uniform(self, shape: Sequence[Any], device: Any = None) -> Tensor:
        return ((self.bits(shape, device) // noise.DROPPED).float() + 0.5) * noise.STEP

    def normal(self, shape: Sequence[Any], device: Any = None) -> Tensor:
        first, second = self.uniform([2, *shape], device).unbind()
        return (-2 * first.log()).sqrt() * (2 * math.pi * second).cos()

    def exponential(self, shape: Sequence[Any], device: Any = None) -> Tensor:
        return -self.uniform(shape, device).log()


def _maker(kind: str) -> Callable[..., Tensor]:
    def make(
        draws: Draws, *sizes: Any, size: Any = None, dtype: Any = None, device: Any = None
    ) -> Tensor:
        shape = size if size is not None else sizes[0] if _is_shape(sizes[0]) else sizes
        return _typed(getattr(draws, kind)(shape, device), dtype or torch.get_default_dtype(), kind)

    return make


def _like(kind: str) -> Callable[..., Tensor]:
    def make(draws: Draws, input: Tensor, dtype: Any = None, device: Any = None) -> Tensor:
        return _maker(kind)(
            draws, input.shape, dtype=dtype or input.dtype, device=device or input.device
        )

    return make


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list)


def _typed(values: Tensor, dtype: torch.dtype, kind: str) -> Tensor:
    if dtype.is_complex:
        raise UnsupportedError("It draws complex numbers.", "draw the two parts one by one.")
    # Rounding must not reach 1.
    return (values.clamp(max=1 - torch.finfo(dtype).eps / 2) if kind == "uniform" else values).to(
        dtype
    )


def _randint(
    draws: Draws, *args: Any, dtype: Any = None, device: Any = None, **named: Any
) -> Tensor:
    *bounds, shape = (*args, *(named[key] for key in ("low", "high", "size") if key in named))
    low, high = (0, *bounds)[-2:]
    # Two draws, since one has 31 bits and a remainder of it would be uneven.
    upper, lower = draws.bits([2, *shape], device).unbind()
    wide = upper * noise.PRIME + lower
    return (low + wide % (high - low)).to(dtype or torch.int64)


def _randint_like(draws: Draws, input: Tensor, *bounds: Any, **named: Any) -> Tensor:
    own = {key: named.pop(key, None) or getattr(input, key) for key in _SETTINGS}
    return _randint(draws, *bounds, size=input.shape, **own, **named)


def _randperm(draws: Draws, n: Any, dtype: Any = None, device: Any = None) -> Tensor:
    return draws.uniform([n], device).sort(stable=True).indices.to(dtype or torch.int64)


def _normal(
    draws: Draws, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **settings: Any
) -> Tensor:
    if size is not None:
        return mean + std * _maker("normal")(draws, size, **settings)
    return mean + std * _like("normal")(draws, mean + std)


def _bernoulli(draws: Draws, input: Tensor, p: Any = None) -> Tensor:
    chance, drawn = input if p is None else p, draws.uniform(input.shape, input.device)
    if not isinstance(chance, Tensor):
        return (drawn < chance).to(input.dtype)
    # As a choice, so that verification knows a near tie between the two.
    return torch.stack([drawn, chance.float().expand_as(drawn)], -1).argmax(-1).to(input.dtype)


def _multinomial(
    draws: Draws, input: Tensor, num_samples: Any, replacement: bool = False
) -> Tensor:
    """Each category waits an exponential time at its own rate, and the first to end are drawn."""
    is_repeated = replacement and num_samples != 1
    rates = input.unsqueeze(-2).expand(*input.shape[:-1], num_samples, -1) if is_repeated else input
    speeds = rates.float() / draws.exponential(rates.shape, input.device)
    if is_repeated or num_samples == 1:
        return speeds.argmax(-1, keepdim=not is_repeated)
    return speeds.topk(num_samples).indices


def _gumbel_softmax(
    draws: Draws, logits: Tensor, tau: Any = 1, hard: bool = False, eps: float = 0, dim: int = -1
) -> Tensor:
    gumbels = -draws.exponential(logits.shape, logits.device).log()
    soft = ((logits + gumbels.to(logits.dtype)) / tau).softmax(dim)
    return (
        torch.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0) if hard else soft
    )


def _dropout(whole_axes: int) -> Callable[..., Tensor]:
    def drop(
        draws: Draws,
        input: Tensor,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
        train: bool = True,
    ) -> Tensor:
        if not (training and train and p):
            return input
        shape = (*input.shape[: input.dim() - whole_axes], *[1] * whole_axes)
        factors = (draws.uniform(shape, input.device) >= p) * (1 / (1 - p) if p < 1 else 0.0)
        return input.mul_(factors.to(input.dtype)) if inplace else input * factors.to(input.dtype)

    return drop


def _uniform_(draws: Draws, x: Tensor, *bounds: Any, **named: Any) -> Tensor:
    low = bounds[0] if bounds else named.get("from", 0)
    high = bounds[1] if len(bounds) > 1 else named.get("to", 1)
    return low + (high - low) * _like("uniform")(draws, x)


# Those whose names end in _ give what is then written into their first argument.
_RULES: dict[str, Callable[..., Tensor]] = {
    "rand": _maker("uniform"),
    "randn": _maker("normal"),
    "rand_like": _like("uniform"),
    "randn_like": _like("normal"),
    "randint": _randint,
    "randint_like": _randint_like,
    "randperm": _randperm,
    "normal": _normal,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
    "gumbel_softmax": _gumbel_softmax,
    "dropout": _dropout(0),
    **{f"dropout{axes}d": _dropout(axes) for axes in (1, 2, 3)},
    "uniform_": _uniform_,
    "bernoulli_": lambda draws, x, p=0.5: _bernoulli(draws, x, p),
    "normal_": lambda draws, x, mean=0, std=1: mean + std * draws.normal(x.shape, x.device),
    "log_normal_": lambda draws, x, mean=1, std=2: (
        mean + std * draws.normal(x.shape, x.device)
    ).exp(),
    "exponential_": lambda draws, x, lambd=1: draws.exponential(x.shape, x.device) / lambd,
    "geometric_": lambda draws, x, p: (
        draws.exponential(x.shape, x.device) / -math.log1p(-p)
    ).ceil(),
    "cauchy_": lambda draws, x, median=0, sigma=1: (
        median + sigma * (math.pi * (draws.uniform(x.shape, x.device) - 0.5)).tan()
    ),
}
