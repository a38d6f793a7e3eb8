"""Packed sequences. Their tensors hold what torch's would, and carry the padded form along.

A recurrent layer reads the padded form, so the packed one, whose size depends on the data, only
enters the graph if the model itself uses it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bridge.export.operators.axes import Size, along, positions, upper_bound
from bridge.export.operators.rules import Rules, UnsupportedError, aten

RULES = Rules()

_LAYOUT, _PADDED = "_bridge_layout", "_bridge_padded"


@dataclass(frozen=True)
class Layout:
    lengths: Tensor
    # [time, batch]: the steps that are not padding.
    mask: Tensor
    longest: Size

    def pack(self, padded: Tensor) -> Tensor:
        data = padded[self.mask]
        setattr(data, _PADDED, (padded, data._version))
        return data

    def unpack(self, data: Tensor) -> Tensor:
        """[time, batch, ...], with anything at all in the padding."""
        padded, version = getattr(data, _PADDED, (None, None))
        if padded is not None and version == data._version:
            return padded
        return data.new_zeros(*self.mask.shape, *data.shape[1:]).index_put([self.mask], data)


def layout_of(batch_sizes: Tensor) -> Layout:
    if not hasattr(batch_sizes, _LAYOUT):
        raise UnsupportedError(
            "This PackedSequence was not made by pack_padded_sequence inside the model.",
            "pass the padded tensor and its lengths in, and pack them in forward.",
        )
    return getattr(batch_sizes, _LAYOUT)


@RULES.intercepts("torch._pack_padded_sequence", aten._pack_padded_sequence.default)
def pack_padded(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    torch._check(lengths.shape[0] == x.shape[1])
    longest = lengths.max().clamp(1, x.shape[0]).item()
    for holds in (longest >= 1, longest <= x.shape[0], longest <= upper_bound(x.shape[0])):
        torch._check(holds)
    on_device = lengths.to(x.device)
    layout = Layout(on_device, positions(x.shape[0], x)[:, None] < on_device, longest)
    batch_sizes = layout.mask.sum(1).to(lengths.device)[:longest]
    setattr(batch_sizes, _LAYOUT, layout)
    return layout.pack(x), batch_sizes


@RULES.intercepts("Tensor.__getitem__")
def first_batch_size(x: Tensor, index: Any) -> Any:
    """Recurrent modules read the batch size as `batch_sizes[0]`. It need not depend on the data."""
    if hasattr(x, _LAYOUT) and isinstance(index, int) and index == 0:
        return layout_of(x).mask.shape[1]
    return NotImplemented


@RULES.intercepts("torch._pad_packed_sequence", aten._pad_packed_sequence.default)
def pad_packed(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: Size
) -> tuple[Tensor, Tensor]:
    layout = layout_of(batch_sizes)
    padded = layout.unpack(data)
    fill = padded.new_full((), padding_value)
    padded = torch.where(along(layout.mask, 0, padded.dim()), padded, fill)
    if statically_known_true(total_length == layout.longest):
        padded = padded[: layout.longest]
    else:
        extra = total_length - padded.shape[0]
        padded = F.pad(padded, (0, 0) * (padded.dim() - 1) + (0, extra), value=padding_value)
    return padded.transpose(0, 1) if batch_first else padded, layout.lengths.to(batch_sizes.device)
