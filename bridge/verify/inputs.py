"""Inputs at sizes other than the example's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bridge import shapes
from bridge.errors import CallError, UsageError, summary
from bridge.export.resizing import resize
from bridge.runtime import arrays
from bridge.shapes import Sizes
from bridge.signature import Signature

MakeInputs = Callable[..., Any]


def resized(signature: Signature, example: Sequence[np.ndarray], sizes: Sizes) -> list[np.ndarray]:
    """The example, cut or tiled, so that ids and masks stay valid."""
    return [
        resize(array, [shapes.evaluate(dim, sizes) for dim in spec.shape])
        for spec, array in zip(signature.inputs, example, strict=True)
    ]


def made(
    make_inputs: MakeInputs, signature: Signature, example: Sequence[np.ndarray], sizes: Sizes
) -> list[np.ndarray]:
    """What `make_inputs` returns: args, one tensor, or kwargs. The example supplies the rest."""
    title = f"make_inputs({shapes.describe(sizes) if sizes else ''})"
    try:
        result = make_inputs(**sizes)
    except Exception as error:
        raise UsageError(
            f"{title} failed. {summary(error)}",
            "It is called with one keyword for each dynamic size.",
        ) from error
    if isinstance(result, Mapping) and set(result) <= set(signature.arguments):
        given = dict(result)
    else:
        given = dict(
            zip(
                signature.arguments,
                result if type(result) in (tuple, list) else [result],
                strict=False,
            )
        )
    fallback = dict(
        zip(
            (spec.name for spec in signature.inputs),
            resized(signature, example, sizes),
            strict=True,
        )
    )
    leaves: list[Any] = []
    try:
        for name, tree in signature.arguments.items():
            if name in given:
                tree.collect(given[name], name, leaves)
            else:
                leaves += [fallback[tensor] for tensor in tree.names()]
    except CallError as error:
        raise UsageError(
            f"{title} does not return arguments like the example's. {error.cause}"
        ) from None
    leaves += list(fallback.values())[len(signature.own_inputs) :]
    inputs = [np.array(arrays.to_numpy(leaf)) for leaf in leaves]
    for array, (name, wanted) in zip(inputs, fallback.items(), strict=True):
        if (array.shape, array.dtype) != (wanted.shape, wanted.dtype):
            raise UsageError(
                f"{title} gives {name} as {array.dtype}{list(array.shape)}, "
                f"not {wanted.dtype}{list(wanted.shape)}."
            )
    return inputs
