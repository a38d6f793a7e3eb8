"""ONNX's random operators as arithmetic on one more input, a seed of three integers.

An element's position is keyed and cubed modulo a prime, once for each of the three. So the noise
needs no memory and no shape ahead of the call, and every runtime computes the same.
"""

from __future__ import annotations

import itertools
import math

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.build import Builder
from graph_fixes.model import Model
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.target import Target

KEYS = 3
# Cubing permutes the numbers below it, and their products fit int64.
PRIME = 2**31 - 69
# The keys of draw n are the seed plus n times these. Were each made from the one before, the time
# that TensorRT's builder takes would grow exponentially with the number of draws.
STRIDES = (1_327_217_885, 889_516_851, 1_572_067_139)
# A fraction keeps 23 bits, with which float32 holds the middle of each step.
DROPPED, STEP = 2**8, 2.0**-23

_DRAWS = query.RANDOM - {"Dropout"}


def seed_noise(model: Model, name: str) -> bool:
    """Adds the input `name` if the main graph draws anything, and says whether it does."""
    seed = gs.Variable(name, np.dtype(np.int64), [KEYS])
    numbers = itertools.count()

    @rule(*_DRAWS)
    def seeded(node: gs.Node, edit: Rewriter) -> Replacement:
        if not edit.is_in_main_graph or query.rank(node.outputs[0]) is None:
            return None
        return edit.cast(_drawn(node, _Draw(edit, seed, next(numbers)), edit), _type_of(node))

    if has_draws := bool(seeded.run(model, Target())):
        model.graph.inputs = [*model.graph.inputs, seed]
    return has_draws


def _type_of(node: gs.Node) -> np.dtype:
    if "dtype" in node.attrs:
        return onnx.helper.tensor_dtype_to_np_dtype(node.attrs["dtype"])
    usual = node.inputs[0].dtype if node.inputs else np.float32
    return np.dtype(np.int32 if node.op == "Multinomial" else usual)


def _drawn(node: gs.Node, draws: _Draw, edit: Builder) -> gs.Tensor:
    attrs, source = node.attrs, query.operand(node, 0)
    if source is None:
        sizes = [edit.vector(size) for size in attrs["shape"]]
    else:
        sizes = [edit.size(source, axis) for axis in range(len(node.outputs[0].shape))]
    if node.op == "Bernoulli":
        return edit.op("Less", draws.uniform(sizes), edit.cast(source, np.float32))
    if node.op == "Multinomial":
        sizes.insert(1, edit.vector(attrs.get("sample_size", 1)))
        waits = edit.op("Log", edit.op("Neg", edit.op("Log", draws.uniform(sizes))))
        scores = edit.op("Sub", edit.unsqueeze(edit.cast(source, np.float32), 1), waits)
        return edit.op("ArgMax", scores, axis=2, keepdims=0)
    if node.op.startswith("RandomUniform"):
        low, high = attrs.get("low", 0.0), attrs.get("high", 1.0)
        return edit.op("Add", edit.op("Mul", draws.uniform(sizes), high - low), low)
    pair = draws.uniform([edit.vector(2), *sizes])
    first, second = (edit.op("Gather", pair, index) for index in range(2))
    radius = edit.op("Sqrt", edit.op("Mul", edit.op("Log", first), -2.0))
    normal = edit.op("Mul", radius, edit.op("Cos", edit.op("Mul", second, math.tau)))
    return edit.op("Add", edit.op("Mul", normal, attrs.get("scale", 1.0)), attrs.get("mean", 0.0))


class _Draw:
    def __init__(self, edit: Builder, seed: gs.Tensor, number: int) -> None:
        offsets = edit.const(np.array(STRIDES, np.int64) * number, np.int64)
        self._edit, self._keys = edit, edit.op("Add", edit.op("Mod", seed, PRIME), offsets)

    def uniform(self, sizes: list[gs.Tensor]) -> gs.Tensor:
        edit = self._edit
        value: gs.Tensor = edit.const(0, np.int64)
        for size in sizes:
            rows = edit.op("Mul", edit.unsqueeze(value, -1), size)
            value = edit.op("Add", rows, edit.arange(size))
        for index in range(KEYS):
            value = self._reduced(edit.op("Add", value, edit.op("Gather", self._keys, index)))
            value = edit.op("Mul", self._reduced(edit.op("Mul", value, value)), value)
        steps = edit.cast(edit.op("Div", self._reduced(value), DROPPED), np.float32)
        return edit.op("Mul", edit.op("Add", steps, 0.5), STEP)

    def _reduced(self, value: gs.Tensor) -> gs.Tensor:
        """TensorRT spends twice the layers on a Mod, and onnxruntime 1.30 rounds an fmod."""
        edit = self._edit
        return edit.op("Sub", value, edit.op("Mul", edit.op("Div", value, PRIME), PRIME))
