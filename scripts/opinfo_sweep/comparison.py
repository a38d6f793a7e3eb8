"""Whether a result is PyTorch's, and if not, enough about it to find out why."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opinfo_sweep.samples import Sample

TOLERANCE = 1e-2
_SHOWN = 6
# Which of several equal elements these point to is left open by PyTorch.
_ANY_OF_EQUALS = re.compile(r"^(sort|argsort|topk|kthvalue|median|nanmedian|mode)$")
# How far a NaN, an infinity or an overflow spreads in these depends on the order of their sums,
# which PyTorch leaves open. Where one is about, the engine may give another or more of them.
_SPREADING = re.compile(
    r"^fft|stft|margin_loss|embedding_bag|corrcoef|lerp|quantile"
    r"|_mean$|native_\w+_norm|batch_norm_with|instance_norm|_backward_data|[cp]dist|polynomial|zeta|matrix_(exp|power)|attention"
)
# Likewise; and as their pivots then differ too, nothing is compared.
_FACTORISING = re.compile(
    r"cholesky|qr|householder|ormqr|\blu|det$|solve|\b(tensor)?inv(erse|_ex)?$"
)


def difference(
    sample: Sample,
    tensors: Sequence[Tensor],
    actual: Sequence[Any],
    expected: Sequence[Any],
    rounding: float = 0.0,
) -> str | None:
    """With `rounding`, an entry may also be off by that share of its result's largest entry, and
    by what PyTorch's own float32 is off from its float64.
    """
    if len(actual) != len(expected):
        return f"{len(actual)} results for {len(expected)}"
    name = sample.key.operator
    is_wild = bool(rounding) and not all(
        x.isfinite().all() for x in (*tensors, *expected) if torch.is_tensor(x)
    )
    if is_wild and _FACTORISING.search(name):
        return None
    for place, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if not torch.is_tensor(wanted) or not torch.is_tensor(got):
            if got == wanted or (got != got and wanted != wanted):
                continue
            return f"result {place} is {got}, wanted {wanted}; {_call(sample, tensors)}"
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            kinds = (f"{x.dtype}{list(x.shape)}" for x in (got, wanted))
            return f"result {place} is {', wanted '.join(kinds)}; {_call(sample, tensors)}"
        is_off, is_last = _is_off(got, wanted, rounding), place == len(expected) - 1
        if is_wild and _SPREADING.search(name):
            is_off &= got.isfinite()
        if is_off.any() and rounding:
            is_off &= ~_is_rounding(sample, tensors, place, got, wanted)
        if is_off.any() and not (is_last and _point_to_equals(sample, tensors, got, wanted)):
            where = is_off.flatten().nonzero().flatten()
            shown = where[:_SHOWN]
            there = [_listed(x.flatten()[shown]) for x in tensors if x.shape == got.shape]
            return (
                f"result {place}, {len(where)} of {got.numel()} entries, at {shown.tolist()}: "
                f"got {_listed(got.flatten()[shown])}, wanted {_listed(wanted.flatten()[shown])}, "
                f"inputs there {' '.join(there)}; {_call(sample, tensors)}"
            )
    return None


def _is_off(got: Tensor, wanted: Tensor, rounding: float) -> Tensor:
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return got != wanted
    sizes = wanted.abs().nan_to_num(0, 0, 0)
    slack = TOLERANCE + (rounding * sizes.max().item() if sizes.numel() else 0)
    return ~torch.isclose(got, wanted, rtol=TOLERANCE, atol=slack, equal_nan=True)


def _is_rounding(
    sample: Sample, tensors: Sequence[Tensor], place: int, got: Tensor, wanted: Tensor
) -> Tensor:
    """The entries that float32 does not settle: PyTorch's own change with the last bits."""
    excused = torch.zeros_like(wanted, dtype=torch.bool)
    for others in _nearly(tensors, gives_floats=wanted.is_floating_point()):
        results = sample.eager(others)
        if results is None or results[place].shape != wanted.shape:
            continue
        other = results[place].to(wanted.dtype)
        if wanted.is_floating_point() or wanted.is_complex():
            is_near = (got - wanted).abs() <= 8 * (other - wanted).abs()
            excused |= is_near | ~_is_off(got, other, 0)
        else:
            excused |= got == other
    return excused


def _nearly(tensors: Sequence[Tensor], *, gives_floats: bool) -> list[list[Tensor]]:
    """The same in float64, and with neighbouring numbers in place of those that fill float32."""

    def nudged(x: Tensor) -> Tensor:
        neighbour = x.nextafter(torch.randn(x.shape) * torch.inf)
        return torch.where(x.isfinite() & (x.bfloat16() != x), neighbour, x)

    torch.manual_seed(0)
    changes = (Tensor.double, *[nudged] * 4)
    found = [[f(x) if x.dtype == torch.float32 else x for x in tensors] for f in changes]
    widened = [x.double() if x.dtype == torch.int64 else x for x in tensors]
    return [*found, widened] if gives_floats else found


def _point_to_equals(sample: Sample, tensors: Sequence[Tensor], *indices: Tensor) -> bool:
    name, (x, _, settings) = sample.key.operator, sample.arguments(tensors)
    has_indices = name == "argsort" or len(sample.eager(tensors) or ()) == 2
    if not (_ANY_OF_EQUALS.search(name) and has_indices) or settings.get("stable"):
        return False
    for dim in range(x.dim()):
        with contextlib.suppress(RuntimeError):  # They are along another axis.
            whole = (index if index.dim() == x.dim() else index.unsqueeze(dim) for index in indices)
            if torch.allclose(*(x.gather(dim, index) for index in whole), 0, 0, equal_nan=True):
                return True
    return False


def _listed(x: Tensor) -> str:
    return f"[{', '.join(f'{v:.8g}' if isinstance(v, float) else str(v) for v in x.tolist())}]"


def _call(sample: Sample, tensors: Sequence[Tensor]) -> str:
    shown = [
        f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}{_listed(x.flatten()[:_SHOWN])}"
        for x in tensors
    ]
    return f"called with {sample.arguments(shown)}"
