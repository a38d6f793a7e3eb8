"""Questions that passes ask of a graph. Nothing here changes it."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx
import onnx_graphsurgeon as gs

from graph_fixes.target import Dim

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALF_TYPES = (np.dtype(np.float16), BFLOAT16)
FLOAT_TYPES = (*HALF_TYPES, np.dtype(np.float32), np.dtype(np.float64))
# How ONNX's shape inference, and ours, begin the name of a size that they cannot express.
UNKNOWN_SIZE = "unk__"
# How the names begin of the nodes that cut a padded output, and that check an assumed bound.
TRIM, LIMIT = "bounded_trim", "bounded_limit"
# And that of the loop which stands for a NonMaxSuppression.
SUPPRESSION = "suppression"

UNARY = frozenset(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Floor "
    "Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu "
    "Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh "
    "ThresholdedRelu".split()
)
BROADCASTING = frozenset(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less "
    "LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum Where Xor".split()
)
ELEMENTWISE = UNARY | BROADCASTING | {"Clip"}
READS_NO_VALUES = frozenset({"Shape", "Size"})
REDUCTIONS = frozenset(
    f"Reduce{name}" for name in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
)
LOOPS = frozenset({"GRU", "Loop", "LSTM", "RNN", "Scan"})
RANDOM = frozenset(
    "Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform "
    "RandomUniformLike".split()
)


def is_standard(node: gs.Node) -> bool:
    return node.domain in (None, "", "ai.onnx")


def producer(tensor: gs.Tensor | None, *ops: str) -> gs.Node | None:
    """The standard node that makes `tensor`, if it is one of `ops` (or any, with none given)."""
    if tensor is None or not tensor.inputs:
        return None
    node = tensor.inputs[0]
    return node if is_standard(node) and (not ops or node.op in ops) else None


def operand(node: gs.Node, index: int) -> gs.Tensor | None:
    """An optional input, or None where it is left out."""
    present = index < len(node.inputs) and not node.inputs[index].is_empty()
    return node.inputs[index] if present else None


def operands(node: gs.Node) -> list[gs.Tensor]:
    return [tensor for tensor in node.inputs if not tensor.is_empty()]


def constant(tensor: gs.Tensor | None) -> np.ndarray | None:
    return tensor.values if isinstance(tensor, gs.Constant) else None


def integers(tensor: gs.Tensor | None) -> list[int] | None:
    values = constant(tensor)
    return None if values is None else [int(value) for value in values.reshape(-1)]


def scalar(tensor: gs.Tensor | None) -> float | None:
    """The value of a constant with one element."""
    values = constant(tensor)
    return values.item() if values is not None and values.size == 1 else None


def rank(tensor: gs.Tensor) -> int | None:
    return None if tensor.shape is None else len(tensor.shape)


def is_static(shape: Sequence[Dim] | None) -> bool:
    return shape is not None and all(isinstance(dim, int) for dim in shape)


def is_named(dim: Dim) -> bool:
    """A number, or an expression that means something outside the graph."""
    return isinstance(dim, int) or (dim is not None and not dim.startswith(UNKNOWN_SIZE))


def same_dim(first: Dim, second: Dim) -> bool:
    """Whether two dimensions are equal at every size, as far as is known."""
    return first is not None and first == second


def same_shape(first: Sequence[Dim] | None, second: Sequence[Dim] | None) -> bool:
    if first is None or second is None or len(first) != len(second):
        return False
    return all(map(same_dim, first, second))


def onnx_type(dtype: np.typing.DTypeLike) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def has_subgraphs(node: gs.Node) -> bool:
    return any(isinstance(value, gs.Graph) for value in node.attrs.values())


def captured(node: gs.Node) -> list[gs.Tensor]:
    """What the node's subgraphs read from outside themselves."""
    found: dict[str, gs.Tensor] = {}
    for graph in (value for value in node.attrs.values() if isinstance(value, gs.Graph)):
        own = {t.name for t in graph.inputs} | {t.name for n in graph.nodes for t in n.outputs}
        read = [t for inner in graph.nodes for t in (*operands(inner), *captured(inner))]
        found.update({t.name: t for t in (*read, *graph.outputs) if t.name not in own})
    return list(found.values())


def reduced_axes(node: gs.Node) -> list[int] | None:
    """The axes of a Reduce node, from 0; None where they or the rank are not known."""
    count = rank(node.inputs[0])
    given = node.attrs.get("axes", []) if operand(node, 1) is None else integers(node.inputs[1])
    if count is None or given is None:
        return None
    if isinstance(given, list) and given and count:
        return sorted(axis % count for axis in given)
    return [] if node.attrs.get("noop_with_empty_axes") else list(range(count))


def extreme(dtype: np.dtype, *, largest: bool) -> float:
    """The value that no other of its type lies beyond."""
    if dtype in FLOAT_TYPES:
        return np.inf if largest else -np.inf
    if dtype == np.bool_:
        return largest
    return np.iinfo(dtype).max if largest else np.iinfo(dtype).min


def is_marker(node: gs.Node) -> bool:
    """A node that later stages find by its name, and that no rule may replace."""
    return node.name.startswith((TRIM, LIMIT))


def is_suppression(node: gs.Node) -> bool:
    """A NonMaxSuppression, or the loop that stands for one."""
    is_loop = node.op == "Loop" and node.name.startswith(SUPPRESSION)
    return is_loop or node.op == "NonMaxSuppression"


def has_tag(tensor: gs.Tensor, tag: str) -> bool:
    node = producer(tensor)
    return node is not None and node.name.startswith(tag)


def node_proto(node: gs.Node) -> onnx.NodeProto:
    """A node with no subgraphs, for ONNX's own inference and evaluation."""
    proto = onnx.helper.make_node(
        node.op, [t.name for t in node.inputs], [t.name for t in node.outputs], node.name
    )
    for key, value in node.attrs.items():
        if isinstance(value, gs.Constant):
            value = onnx.numpy_helper.from_array(value.values)
        if isinstance(value, int | float | str | list | onnx.TensorProto):
            proto.attribute.append(onnx.helper.make_attribute(key, value))
    return proto
