"""Makes a bucket's large weights inputs of its plan, so that all buckets share one copy.

TensorRT copies such an input on every call unless it lies as the kernel wants it: a product's as
[depth, width], and a convolution's with the channels last.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import onnx_graphsurgeon as gs
import onnx_ir as ir

from bridge.builder.buckets.wide_weights import read_in_place
from bridge.runtime.bucket_files import StoredWeight
from graph_fixes import Model, query
from graph_fixes.products import PRODUCTS
from graph_fixes.rewrite import redirect

# Elements. Smaller weights stay in each plan.
_LARGE = 2**14
_READERS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gather", "Gemm", "MatMul", "Transpose"})
_CHANNELS_LAST = (0, 2, 3, 1)


@dataclass
class WeightInputs:
    stored: dict[str, StoredWeight] = field(default_factory=dict)
    channels_last: list[str] = field(default_factory=list)


def own_bytes(model: Model) -> tuple[int, int]:
    """Of all weights, and of those that each bucket's plan would hold itself."""
    weights = [t for t in model.graph.tensors().values() if isinstance(t, gs.Constant)]
    held = [t for t in weights if not all(_can_be_input(t, node) for node in t.outputs)]
    return sum(t.values.nbytes for t in weights), sum(t.values.nbytes for t in held)


def weights_as_inputs(model: Model, graph_file: Path) -> WeightInputs:
    """Of the weights that are still as `graph_file` stores them."""
    originals, found = ir.load(graph_file).graph.initializers, WeightInputs()
    made: dict[str, gs.Variable] = {}
    for node in model.graph.nodes:
        for index, operand in enumerate(list(node.inputs)):
            # `wide_sums` gives each product a cast of its own.
            cast = query.producer(operand, "Cast") if len(operand.outputs) == 1 else None
            weight = cast.inputs[0] if cast and node.op in PRODUCTS else operand
            stored = originals[weight.name].const_value if weight.name in originals else None
            if not isinstance(stored, ir.ExternalTensor) or not _can_be_input(weight, node):
                continue
            order = _order(node, index)
            is_channels_last = node.op == "Conv" and order == _CHANNELS_LAST
            name = f"{weight.name}@{'last' if is_channels_last else ''.join(map(str, order))}"
            if name not in made:
                shape = weight.shape if is_channels_last else [weight.shape[a] for a in order]
                made[name] = gs.Variable(name, weight.dtype, list(shape))
                found.channels_last += [name] * is_channels_last
                found.stored[name] = StoredWeight(
                    str(stored.location), stored.offset or 0, weight.shape, weight.dtype.name, order
                )
            if weight is operand:
                node.inputs[index] = made[name]
            else:
                operand.inputs[0].inputs, operand.shape = [made[name]], made[name].shape
            if node.op == "Transpose":
                node.op, node.attrs = "Identity", {}
                redirect(node.outputs[0], made[name])
            elif node.op == "Gemm" and index == 1:
                node.attrs["transB"] = 0
    model.graph.inputs = [*model.graph.inputs, *made.values()]
    model.remove_dead_nodes()
    read_in_place(model, found.stored)
    return found


def _can_be_input(weight: gs.Tensor, node: gs.Node) -> bool:
    is_large = weight.values.size >= _LARGE and weight.dtype in query.FLOAT_TYPES[:3]
    return is_large and len(weight.shape) > 1 and node.op in _READERS


def _order(node: gs.Node, index: int) -> tuple[int, ...]:
    shape = node.inputs[index].shape
    if node.op == "Transpose":
        return tuple(node.attrs.get("perm") or reversed(range(len(shape))))
    if node.op == "Gemm" and index == 1 and node.attrs.get("transB"):
        return 1, 0
    if node.op == "Conv" and index == 1 and len(shape) == 4 and shape[1] % 8 == 0:
        return _CHANNELS_LAST
    return tuple(range(len(shape)))
