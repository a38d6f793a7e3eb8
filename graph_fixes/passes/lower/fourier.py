"""Computes Fourier transforms with matrix products.

    spectrum = torch.fft.rfft(x);  bins = torch.stft(wave, 400, 160, window=window)

    before: DFT, STFT
    after:  products with cosine and sine matrices. A long fixed length is split into factors; a
            long dynamic or prime one becomes a convolution of a fixed length (Bluestein).

TensorRT has no DFT, and takes few forms of STFT.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import bounds, query
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.sizes import Size, sizes

# One product serves up to this length; its matrices grow with the square.
_LONGEST_DIRECT = 1024


class _Complex(NamedTuple):
    real: gs.Tensor
    imaginary: gs.Tensor | None


@rule("DFT", "STFT")
def fourier(node: gs.Node, edit: Rewriter) -> Replacement:
    signal = node.inputs[0]
    if signal.shape is None or signal.dtype is None:
        return edit.decline("the shape of its input is not known")
    if node.op == "STFT":
        return _frames_transformed(node, edit)
    default = -2 if edit.model.opset >= 20 else node.attrs.get("axis", 1)
    axis = [default] if query.operand(node, 2) is None else query.integers(node.inputs[2])
    if axis is None or signal.shape[-1] not in (1, 2):
        return edit.decline("its axis, or whether its input is complex, is known only at run time")
    rank = len(signal.shape)
    swap = list(range(rank))
    swap[axis[0] % rank], swap[-2] = swap[-2], swap[axis[0] % rank]
    moved = edit.transpose(edit.cast(signal, np.float32), swap)
    parts = _along_last(node, moved, edit)
    result = edit.op("Concat", *(edit.unsqueeze(part, -1) for part in parts), axis=-1)
    return edit.cast(edit.transpose(result, swap), signal.dtype)


def _frames_transformed(node: gs.Node, edit: Rewriter) -> gs.Tensor:
    signal, window = node.inputs[0], query.operand(node, 2)
    signal = edit.unsqueeze(signal, 2) if len(signal.shape) == 2 else signal
    hop = edit.reshape(edit.cast(node.inputs[1], np.int64), 1)
    width = edit.size(window, 0) if window is not None else edit.reshape(node.inputs[3], 1)
    width = edit.cast(width, np.int64)
    count = edit.op("Add", edit.op("Div", edit.op("Sub", edit.size(signal, 1), width), hop), 1)
    places = edit.op("Add", edit.op("Mul", edit.positions(count, 0, 2), hop), edit.arange(width))
    frames = edit.op("Gather", signal, places, axis=1)
    if window is not None:
        frames = edit.op("Mul", frames, edit.unsqueeze(window, 1))
    axis = {} if edit.model.opset >= 20 else {"axis": 2}
    return edit.op("DFT", frames, onesided=node.attrs.get("onesided", 1), **axis)


def _along_last(node: gs.Node, signal: gs.Tensor, edit: Rewriter) -> list[gs.Tensor]:
    is_inverse, is_onesided = node.attrs.get("inverse"), node.attrs.get("onesided")
    length = edit.size(signal, -2)
    if (given := query.operand(node, 1)) is not None:
        length = edit.reshape(edit.cast(given, np.int64), 1)
    elif is_inverse and is_onesided:
        length = edit.op("Mul", edit.op("Sub", length, 1), 2)
    half = edit.op("Add", edit.op("Div", length, 2), 1)
    signal = _resized(signal, -2, half if is_inverse and is_onesided else length, edit)
    real, *others = (edit.op("Gather", signal, i, axis=-1) for i in range(node.inputs[0].shape[-1]))
    imaginary = others[0] if others else None
    if is_inverse and is_onesided:  # The missing half is the mirrored conjugate.
        own = edit.arange(length)
        mirrored = edit.op("Min", own, edit.op("Sub", length, own))
        real = edit.op("Gather", real, mirrored, axis=-1)
        if imaginary is not None:
            imaginary = edit.op("Gather", imaginary, mirrored, axis=-1)
            is_own = edit.op("Equal", own, mirrored)
            imaginary = edit.op("Where", is_own, imaginary, edit.op("Neg", imaginary))
    kept = half if is_onesided and not is_inverse else length
    parts = _transform(_Complex(real, imaginary), length, kept, 1 if is_inverse else -1, edit)
    if not is_inverse:
        return list(parts)
    scale = edit.cast(length, np.float32)
    return [edit.op("Div", part, scale) for part in parts[: 1 if is_onesided else 2]]


def _size(length: gs.Tensor) -> Size:
    return (sizes(length) or [Size(None, length)])[0]


def _resized(tensor: gs.Tensor, axis: int, length: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    """Cut, or filled up with zeros."""
    if query.same_dim(tensor.shape[axis], _size(length).dim):
        return tensor
    missing = edit.op("Max", edit.op("Sub", length, edit.size(tensor, axis)), 0)
    pads = edit.vector(*[0] * (2 * len(tensor.shape) + axis), missing, *[0] * (-1 - axis))
    return edit.slice(edit.op("Pad", tensor, pads), axis, 0, length)


def _turns(steps: gs.Tensor, whole: gs.Tensor, sign: int, edit: Rewriter) -> _Complex:
    """exp(sign * 2 pi i * steps / whole). The integer remainder keeps the angle exact."""
    share = edit.op(
        "Div", *(edit.cast(t, np.float32) for t in (edit.op("Mod", steps, whole), whole))
    )
    angle = edit.op("Mul", share, sign * 2 * math.pi)
    return _Complex(edit.op("Cos", angle), edit.op("Sin", angle))


def _table(
    rows: gs.Tensor, columns: gs.Tensor, whole: gs.Tensor, sign: int, edit: Rewriter
) -> _Complex:
    steps = edit.op("Mul", edit.positions(rows, 0, 2), edit.arange(columns))
    return _turns(steps, whole, sign, edit)


def _times(op: str, value: _Complex, factor: _Complex, edit: Rewriter) -> _Complex:
    real, imaginary = (edit.op(op, value.real, part) for part in factor)
    if value.imaginary is not None:
        real = edit.op("Sub", real, edit.op(op, value.imaginary, factor.imaginary))
        imaginary = edit.op("Add", imaginary, edit.op(op, value.imaginary, factor.real))
    return _Complex(real, imaginary)


def _each(value: _Complex, change: Callable[[gs.Tensor], gs.Tensor]) -> _Complex:
    return _Complex(
        change(value.real), None if value.imaginary is None else change(value.imaginary)
    )


def _transform(
    value: _Complex, length: gs.Tensor, kept: gs.Tensor, sign: int, edit: Rewriter
) -> _Complex:
    """The first `kept` frequencies along the last axis."""
    size = _size(length)
    longest = bounds.largest(size, edit.target)
    if longest is None or longest <= _LONGEST_DIRECT:
        return _times("MatMul", value, _table(length, kept, length, sign, edit), edit)
    factor = max((f for f in range(2, math.isqrt(longest) + 1) if longest % f == 0), default=None)
    if size.number and factor:
        result = _by_factors(value, factor, longest // factor, sign, edit)
    else:
        result = _by_convolution(value, length, longest, sign, edit)
    return _each(result, lambda part: edit.slice(part, -1, 0, kept))


def _by_factors(value: _Complex, first: int, second: int, sign: int, edit: Rewriter) -> _Complex:
    leading, rows = edit.shape(value.real, 0, -1), edit.volume(value.real, 0, -1)
    one, two, whole = edit.vector(first), edit.vector(second), edit.vector(first * second)

    def swapped(part: gs.Tensor) -> gs.Tensor:
        return edit.transpose(part, [0, 2, 1])

    grid = _each(value, lambda part: swapped(edit.reshape(part, rows, first, second)))
    grid = _times(
        "Mul", _transform(grid, one, one, sign, edit), _table(two, one, whole, sign, edit), edit
    )
    grid = _transform(_each(grid, swapped), two, two, sign, edit)
    return _each(grid, lambda part: edit.reshape(swapped(part), leading, whole))


def _by_convolution(
    value: _Complex, length: gs.Tensor, longest: int, sign: int, edit: Rewriter
) -> _Complex:
    """jk = (j*j + k*k - (k - j)**2) / 2 turns the transform into a convolution with a chirp."""
    room = 2 ** (2 * longest - 1).bit_length()
    whole, own = edit.vector(room), edit.op("Range", 0, room, 1)
    distance = edit.op("Min", own, edit.op("Sub", room, own))
    squares, twice = edit.op("Mul", distance, distance), edit.op("Mul", length, 2)
    chirp = _turns(squares, twice, sign, edit)
    value = _times("Mul", _each(value, lambda part: _resized(part, -1, whole, edit)), chirp, edit)
    kernel = _transform(_turns(squares, twice, -sign, edit), whole, whole, -1, edit)
    product = _times("Mul", _transform(value, whole, whole, -1, edit), kernel, edit)
    result = _times("Mul", _transform(product, whole, whole, 1, edit), chirp, edit)
    return _each(result, lambda part: edit.op("Div", part, room))
