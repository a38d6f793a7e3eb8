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

# In microseconds, fitted to the speed suite on an H200. Only the proportions matter.
_CALL = 22.0
_KERNEL = 4.3
_STEP = 2.9
_ROW_OF_A_STEP = 0.02
_MULTIPLICATION = 2.2e-9
_BYTE = 8e-8
# Small kernels fill the GPU badly. This much of the geometric mean of launches and work is added.
_UNFILLED = 1.2
_RECURRENT = ("GRU", "LSTM", "RNN")
_FREE = frozenset("Expand Flatten Identity Reshape Shape Slice Split Squeeze Unsqueeze".split())

_Terms = dict[tuple[str, ...], float]


class Cost:
    def __init__(self, model: Model) -> None:
        self._launches = _CALL
        # A product of dimensions -> its factor; for work that runs in parallel, and for steps.
        self._work: _Terms = collections.defaultdict(float)
        self._steps: _Terms = collections.defaultdict(float)
        for node in model.graph.nodes:
            result = node.outputs[0]
            if result.shape is not None and result.dtype is not None and node.op not in _FREE:
                _add(self._work, _BYTE * result.dtype.itemsize, result.shape)
                self._add_arithmetic(node, result)

    def at(self, sizes: Mapping[str, np.ndarray]) -> np.ndarray:
        work = _total(self._work, sizes)
        unfilled = _UNFILLED * np.sqrt(self._launches * work)
        return self._launches + unfilled + work + _total(self._steps, sizes)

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
            _add(self._steps, _STEP, first[:1])
            _add(self._steps, _ROW_OF_A_STEP, first[:2])
        else:
            return
        self._launches += _KERNEL
        _add(self._work, _MULTIPLICATION * result.dtype.itemsize / 2, [*result.shape, *each])


def _add(terms: _Terms, factor: float, dims: Sequence[Dim]) -> None:
    if None not in dims:
        names = tuple(sorted(dim for dim in dims if isinstance(dim, str)))
        terms[names] += factor * math.prod(dim for dim in dims if isinstance(dim, int))


def _total(terms: _Terms, sizes: Mapping[str, np.ndarray]) -> np.ndarray:
    """Sizes with no formula are left out."""
    total = np.zeros(np.broadcast(*sizes.values()).shape)
    for dims, factor in terms.items():
        with contextlib.suppress(ValueError, KeyError):
            values = (formulas.value_of(formulas.parse(dim), sizes) for dim in dims)
            total += math.prod((np.maximum(value, 0) for value in values), start=factor)
    return total
