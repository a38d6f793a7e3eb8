"""Replaces one node of the parser's copy by others, which keep its origin."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

_ALLOWZERO_OPSET = 14


class Spelling:
    def __init__(self, node: ir.Node, purpose: str = "") -> None:
        """`purpose` keeps the names of several spellings at one node apart."""
        self._node = node
        self._stem = "_".join(filter(None, [node.outputs[0].name, purpose]))
        self._made: list[ir.Node] = []

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        name = f"{self._stem}_{op_type.lower()}_{len(self._made)}"
        made = ir.node(op_type, inputs, attributes, name=name)
        made.metadata_props.update(self._node.metadata_props)
        made.outputs[0].name = name
        self._made.append(made)
        return made.outputs[0]

    def constant(self, value: Any, dtype: DTypeLike = np.int64) -> ir.Value:
        return self.op("Constant", value=ir.tensor(np.asarray(value, dtype)))

    def reshape(self, value: ir.Value, shape: ir.Value) -> ir.Value:
        """A 0 in `shape` is a size, in the opsets that can say so."""
        assert self._node.graph is not None
        keeps_zero = self._node.graph.opset_imports[""] >= _ALLOWZERO_OPSET
        return self.op("Reshape", value, shape, **({"allowzero": 1} if keeps_zero else {}))

    def insert(self) -> None:
        """Before the node, which stays."""
        self._node.prepend(self._made)

    def insert_after(self) -> None:
        self._node.append(self._made)

    def finish(self, result: ir.Value) -> None:
        node = self._node
        assert node.graph is not None
        # Profiles and errors name layers, and lead back to a source line by the node's name.
        self._made[-1].name = node.name
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], self._made, node.outputs[:1], [result]
        )
