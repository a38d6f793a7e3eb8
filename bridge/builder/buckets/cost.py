"""A rough time for a graph at any sizes, to weigh the work that padding wastes."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import Model, formulas, query
from graph_fixes.target import Dim

# In microseconds, fitted to the speed suite on an H100. Only the proportions matter.
_CALL = 30.0
_KERNEL = 6.0
_STEP = 3.3
_MULTIPLICATION = 4e-9
_BYTE = 1.5e-7
_RECURRENT = ("GRU", "LSTM", "RNN")
_FREE = frozenset("Expand Flatten Identity Reshape Shape Slice Split Squeeze Unsqueeze".split())


class Cost:
    def __init__(self, model: Model) -> None:
        # A product of dimensions -> its factor.
        self._terms: dict[tuple[str, ...], float] = collections.defaultdict(float, {(): _CALL})
        for node in model.graph.nodes:
            result = node.outputs[0]
            if result.shape is not None and result.dtype is not None and node.op not in _FREE:
                self._add(_BYTE * result.dtype.itemsize, result.shape)
                self._add_arithmetic(node, result)

    def at(self, sizes: Mapping[str, np.ndarray]) -> np.ndarray:
        """Sizes with no formula are left out."""
        total = np.zeros(np.broadcast(*sizes.values()).shape)
        for dims, factor in self._terms.items():
            with contextlib.suppress(ValueError, KeyError):
                values = (formulas.value_of(formulas.parse(dim), sizes) for dim in dims)
                total += math.prod((np.maximum(value, 0) for value in values), start=factor)
        return total

    def _add_arithmetic(self, node: gs.Node, result: gs.Tensor) -> None:
        first, second = ([*(tensor.shape for tensor in node.inputs), None, None])[:2]
        if not first or not second:
            return
        if node.op in ("MatMul", "Gemm"):
            each = first[-1:]
        elif node.op in ("Conv", "ConvTranspose"):
            each = second[1:]
        elif node.op == "Attention":
            each = [2, second[-2]]
        elif node.op in _RECURRENT:
            each = [4, second[-1] + result.shape[-1]] if query.is_static(second) else []
            self._add(_STEP, first[:1])
        else:
            return
        self._add(_KERNEL, [])
        self._add(_MULTIPLICATION * result.dtype.itemsize / 2, [*result.shape, *each])

    def _add(self, factor: float, dims: Sequence[Dim]) -> None:
        if None not in dims:
            names = tuple(sorted(dim for dim in dims if isinstance(dim, str)))
            self._terms[names] += factor * math.prod(dim for dim in dims if isinstance(dim, int))
