"""Layers on a batch, a sequence or an image whose size depends on the data."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.padded import statistics
from graph_fixes.padded.padder import Padded, PaddedRule, Padder, Unbounded, require_in_order

MIXES = "it mixes the entries of that axis"


def _independent(node: gs.Node, pad: Padder) -> list[Padded]:
    """Layers that treat each entry of some axes on its own."""
    value = pad.value(node.inputs[0])
    if node.op in ("LayerNormalization", "RMSNormalization"):
        free = set(range(node.attrs.get("axis", -1) % value.rank))
    elif node.op in ("BatchNormalization", "LpNormalization", "LRN"):
        mixed = node.attrs.get("axis", -1) if node.op == "LpNormalization" else 1
        free = set(range(value.rank)) - {mixed % value.rank}
    else:
        free = set(range(value.rank)) if node.op == "Trilu" else {0}
    if node.op == "Trilu":
        require_in_order(*pad.lengths(value)[-2:])
    if node.op in statistics.OPERATORS and not free.issuperset(value.axes):
        return [statistics.over_real_entries(node, pad)]
    if not free.issuperset(value.axes) or node.attrs.get("training_mode"):
        raise Unbounded(MIXES)
    return [Padded(result, value.axes) for result in pad.again(node, value.tensor)]


def _entry_by_entry(node: gs.Node, pad: Padder) -> Padded:
    value = pad.value(node.inputs[0])
    return Padded(pad.again(node, value.tensor)[0], value.axes)


def _windowed(node: gs.Node, pad: Padder) -> list[Padded]:
    """To a window, padding of the neutral value is the edge of the input."""
    value, attrs = pad.value(node.inputs[0]), node.attrs
    # Pooling keeps channels apart, and the rows of an input with no batch axis arrive as those.
    apart = 1 if node.op.endswith("Pool") else 0
    spatial = [axis for axis in value.axes if axis > apart]
    if set(value.axes) <= {0}:
        return _independent(node, pad)
    count = value.rank - 2
    pads = attrs.get("pads", [0] * 2 * count)
    is_uneven = node.op == "AveragePool" and any(pads) and not attrs.get("count_include_pad")
    is_implied = attrs.get("auto_pad", "NOTSET") != "NOTSET" or "output_shape" in attrs
    if 1 in spatial or is_uneven or is_implied or attrs.get("ceil_mode") or len(node.outputs) > 1:
        raise Unbounded(MIXES)
    kernel = attrs.get("kernel_shape") or node.inputs[1].shape[2:]
    axes, seen = dict(value.axes), []
    require_in_order(*(axes[axis] for axis in spatial))
    for axis in spatial:
        index = axis - 2
        if kernel[index] > 1 or any(pads) or node.op == "ConvTranspose":
            seen.append(axis)
        stride, dilation = (attrs.get(key, [1] * count)[index] for key in ("strides", "dilations"))
        reach = dilation * (kernel[index] - 1) + 1 - pads[index] - pads[index + count]
        reach += attrs.get("output_padding", [0] * count)[index]

        def size(given: gs.Tensor, stride: int = stride, reach: int = reach) -> gs.Tensor:
            if node.op == "ConvTranspose":
                return pad.op("Max", pad.op("Add", pad.op("Mul", given, stride), reach - stride), 0)
            return pad.op("Max", pad.op("Div", pad.op("Add", given, stride - reach), stride), 0)

        if (stride, reach) != (1, 1):
            axes[axis] = pad.derived(size, axes[axis])
    neutral = query.extreme(value.tensor.dtype, largest=False) if node.op == "MaxPool" else 0
    return [Padded(pad.again(node, pad.filled(value, neutral, seen))[0], axes)]


def _grid_sample(node: gs.Node, pad: Padder) -> Padded:
    image, grid = map(pad.value, node.inputs)
    if set(image.axes) - {0}:
        raise Unbounded(MIXES)
    image = pad.fit(image, 0, pad.length(grid, 0)) if 0 in {*image.axes, *grid.axes} else image
    (result,) = pad.copy(node, [image.tensor, pad.filled(grid, 0)])
    return Padded(result, {axis + (axis > 0): length for axis, length in grid.axes.items()})


def _roi_align(node: gs.Node, pad: Padder) -> Padded:
    image, boxes, owners = map(pad.value, node.inputs)
    if image.axes:
        raise Unbounded(MIXES)
    owners = pad.fit(owners, 0, pad.length(boxes, 0))
    (result,) = pad.copy(node, [image.tensor, pad.filled(boxes, 0), pad.filled(owners, 0)])
    return Padded(result, boxes.axes)


def _recurrent(node: gs.Node, pad: Padder) -> list[Padded]:
    """A padded time axis becomes each sequence's own length."""
    steps, inputs = pad.value(node.inputs[0]), [*node.inputs, *[None] * (5 - len(node.inputs))]
    if node.attrs.get("layout") or 2 in steps.axes:
        raise Unbounded(MIXES)
    time, batch = pad.length(steps, 0), pad.length(steps, 1)
    # The steps past the end may be computed, and then dropped.
    inputs[0] = pad.filled(steps, 0, [0])
    for index, axis in ((4, 0), (5, 1), (6, 1)):
        if query.operand(node, index) is not None:
            inputs[index] = pad.fit(pad.value(node.inputs[index]), axis, batch).tensor
    if time.is_padded and query.operand(node, 4) is None:
        inputs[4] = pad.op("Expand", pad.cast(time.count, np.int32), batch.room)
    every_step, *states = pad.copy(node, inputs)
    return [Padded.of(every_step, {0: time, 2: batch}), *(Padded.of(s, {1: batch}) for s in states)]


def _attention(node: gs.Node, pad: Padder) -> Padded:
    given = [pad.value(tensor) for tensor in query.operands(node)]
    if given[0].rank != 4 or any(query.operand(node, i) is not None for i in (4, 5, 6)):
        raise Unbounded("its inputs do not have four axes, or it has a past")
    labels = ["bhqd", "bgkd", "bgkv", *("bhqk"[4 - mask.rank :] for mask in given[3:])]
    values, lengths = pad.join(given, labels)
    if set(lengths) - set("bqk"):
        raise Unbounded(MIXES)
    # A weight of zero does not hide NaN. Padded queries, and rows of the batch, touch no others.
    tensors = [pad.filled(v, 0, [2]) if i in (1, 2) else v.tensor for i, v in enumerate(values)]
    keys, is_causal = pad.length(values[1], 2), node.attrs.get("is_causal")
    if is_causal:
        require_in_order(keys, pad.length(values[0], 2))
    # No real query looks ahead to the padding.
    if keys.is_padded and not (is_causal and pad.length(values[0], 2) is keys):
        real = pad.real(Padded(keys.room, {0: keys}))
        mask = pad.op("Expand", real, pad.vector(1, 1, pad.size(tensors[0], 2), keys.room))
        if len(tensors) == 4 and tensors[3].dtype == np.bool_:
            mask = pad.op("And", mask, tensors[3])
        elif len(tensors) == 4:
            closed = query.extreme(tensors[3].dtype, largest=False)
            mask = pad.op("Where", mask, tensors[3], closed)
        tensors[3:] = [mask]
    kept = {axis: lengths[label] for axis, label in ((0, "b"), (2, "q")) if label in lengths}
    return Padded.of(pad.ops("Attention", 1, *tensors, **node.attrs)[0], kept)


RULES: dict[str, PaddedRule] = {
    **dict.fromkeys(
        "BatchNormalization DepthToSpace GlobalAveragePool GlobalMaxPool GroupNormalization "
        "InstanceNormalization LayerNormalization LpNormalization LpPool LRN RMSNormalization "
        "SpaceToDepth Trilu".split(),
        _independent,
    ),
    **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "MaxPool"), _windowed),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    "Attention": _attention,
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _entry_by_entry),
    "GridSample": _grid_sample,
    "RoiAlign": _roi_align,
}
