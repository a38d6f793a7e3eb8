"""Finds what TensorRT will refuse, all of it at once, without TensorRT."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from graph_fixes import bounds, data_sizes, query, support
from graph_fixes.model import Model
from graph_fixes.origin import Origin
from graph_fixes.passes.lower.attention_forms import is_fusable
from graph_fixes.passes.workarounds.branches import can_branch
from graph_fixes.passes.workarounds.counted_loop import misses_its_end
from graph_fixes.sizes import sizes
from graph_fixes.target import Target

# Why a node is refused, and what to write instead.
Objection = tuple[str, str]


@dataclass(frozen=True)
class Finding:
    node: str
    op: str
    origin: Origin | None
    why: str
    advice: str


_MASK_IT = "keep the tensor's shape and mask it, with torch.where or masked_fill"
_DATA_DEPENDENT = ("the size of its result depends on the data", _MASK_IT)
_OUTSIDE = "write it with other tensor operators, or compute it outside the engine"
_NAME_AXES = "name the axes, as in squeeze(1)"
_MASK_STEPS = "write a for loop with no break, and mask the late steps with torch.where"
_UNFOLD = "use F.unfold and max"
_AVERAGE = "raise to the power, use avg_pool, and take the root"
# What to write in place of an operator, by a word in its name.
_ADVICE = {
    "NonMaxSuppression": "return boxes and scores, and suppress afterwards",
    "Sequence": "use a list of a fixed length, or one stacked tensor",
    "Optional": "convert the model once with the argument and once without",
    "String": "prepare text outside the engine, and pass ids",
    "Bernoulli": "draw the random numbers outside, and pass them in",
    "Multinomial": "return the probabilities, and sample outside the engine",
    "Integer": "convert the float model",
    "QLinear": "quantize with QuantizeLinear and DequantizeLinear nodes (the QDQ format)",
    "RoiAlign": "give its inputs a known number of axes",
    "DeformConv": "give it a kernel of a fixed shape",
}
# For a node that has no PyTorch line to change: the same advice in ONNX's terms.
_ON_THE_GRAPH = {
    _MASK_IT: "keep the tensor's shape and mask it with a Where node, or cut the graph here",
    _OUTSIDE: "replace the node by other ONNX operators, or cut the graph here",
    _NAME_AXES: "give the node its axes input",
    _MASK_STEPS: "give the Loop a trip count alone, and mask the late steps with Where",
    _UNFOLD: "drop the second output, or find it with Gather and ArgMax",
    _AVERAGE: "use Pow, AveragePool and Pow",
}


def _operator(node: gs.Node, target: Target) -> Objection | None:
    if node.op in target.plugins or (target.has_plugins and not query.is_standard(node)):
        return None
    if not query.is_standard(node):
        return _plugin(node, target)
    if node.op in support.OPERATORS and node.op not in target.quirks.lacks:
        return None
    advice = next((advice for word, advice in _ADVICE.items() if word in node.op), None)
    if node.op in data_sizes.ALWAYS:
        return _DATA_DEPENDENT[0], advice or _MASK_IT
    return "TensorRT has no such operator", advice or _OUTSIDE


def _plugin(node: gs.Node, target: Target) -> Objection:
    why, standard = f"it is an operator of {node.domain}", "export it with standard ONNX operators"
    if not target.quirks.has_plugins:
        return f"{why}, and {target.quirks.title} takes no plugins", standard
    return f"{why} that no loaded plugin supplies", f"pass Options(plugins=[...]), or {standard}"


def _tensors(node: gs.Node, target: Target) -> Objection | None:
    for tensor in (*query.operands(node), *node.outputs):
        if tensor.dtype is not None and tensor.dtype.kind in "OSUc":
            return "TensorRT has no strings or complex numbers", "pass real numbers"
        if (query.rank(tensor) or 0) > support.MOST_AXES:
            why = f"it has {len(tensor.shape)} axes, and TensorRT takes {support.MOST_AXES}"
            return why, "merge axes that stay together, with reshape"
    return None


def _long_topk(node: gs.Node, target: Target) -> Objection | None:
    k = sizes(node.inputs[1]) if node.op == "TopK" else None
    if k is None or (bounds.largest(k[0], target) or 0) <= target.topk_limit:
        return None
    longest = bounds.longest(node.inputs[0], node.attrs.get("axis", -1), target)
    if longest is not None and longest <= target.topk_limit:
        return None
    return f"TensorRT's TopK stops at k = {target.topk_limit}", "take fewer elements"


def _form(node: gs.Node, target: Target) -> Objection | None:
    """Attributes and inputs that TensorRT does not take, of operators that it has."""
    op, attrs, first = node.op, node.attrs, next(iter(node.inputs), gs.Variable.empty())
    if op.startswith("Scatter") and attrs.get("reduction", "none") != "none":
        return "TensorRT's scatter has no reductions", "sum or compare with a one-hot mask"
    if op == "GridSample" and query.rank(first) not in (None, 4):
        return "TensorRT samples images alone", 'use mode "bilinear" or "nearest"'
    if (
        op == "Squeeze"
        and query.operand(node, 1) is None
        and not query.is_static(first.shape or ())
    ):
        return "the number of axes of its result may vary", _NAME_AXES
    if op == "Attention" and not is_fusable(node):
        return "TensorRT's attention lacks this form", "write it with matmul and softmax"
    if op in ("LSTM", "GRU", "RNN") and (attrs.get("layout") or attrs.get("input_forget")):
        return "TensorRT ignores layout=1 and lacks input_forget", "use a plain time-major layer"
    if op.endswith("Pool") and any(step != 1 for step in attrs.get("dilations", ())):
        return "TensorRT's pooling has no dilation", "pool slices taken with a step"
    if op == "MaxPool" and any(not tensor.is_empty() for tensor in node.outputs[1:]):
        return "TensorRT's pooling gives no indices", _UNFOLD
    if op == "LpPool" and attrs.get("p", 2) not in (1, 2):
        return "TensorRT takes p = 1 or 2", _AVERAGE
    if op == "Resize":
        return _resize(attrs)
    if op in ("QuantizeLinear", "DequantizeLinear"):
        zero = query.constant(query.operand(node, 2))
        if zero is not None and (zero.dtype.kind == "u" or zero.astype(float).any()):
            return "TensorRT's quantization is symmetric and signed", "quantize to symmetric int8"
    return None


def _resize(attrs: dict[str, object]) -> Objection | None:
    if attrs.get("antialias"):
        return "TensorRT's Resize does not antialias", "convert from PyTorch, or pool first"
    coordinates = attrs.get("coordinate_transformation_mode", "half_pixel")
    if coordinates not in support.RESIZE_COORDINATES:
        return f"TensorRT's Resize lacks {coordinates}", "use half_pixel or align_corners"
    if attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return "TensorRT's Resize keeps no aspect ratio", "give both sizes"
    return None


_CHECKS: tuple[Callable[[gs.Node, Target], Objection | None], ...] = (_tensors, _long_topk, _form)


def _objection(node: gs.Node, model: Model, target: Target) -> Objection | None:
    if (objection := _operator(node, target)) or not query.is_standard(node):
        return objection
    if node.op == "If" and not can_branch(node, model, target):
        why = f"{target.quirks.title} cannot run a branch with dynamic shapes"
        return why, "give both branches results of one shape"
    if node.op == "Loop" and misses_its_end(node, model, target):
        why = f"with dynamic shapes, {target.quirks.title} cannot stop this loop by counting"
        return why, _MASK_STEPS
    return next(filter(None, (check(node, target) for check in _CHECKS)), None)


def lint(model: Model, target: Target) -> list[Finding]:
    # Padding is only a way to run faster for a library that has sizes from data.
    must_pad = not target.quirks.has_data_sizes
    sources = {node.name for node in data_sizes.sources(model) if must_pad}
    blockers = model.blockers if must_pad else {}
    findings = []
    for node in model.nodes():
        objection = _objection(node, model, target)
        if blockers and node.name not in blockers and node.name in sources:
            continue  # It would be padded but for the blockers, which are what must change.
        if objection is None and node.name in blockers:
            why = f"it meets a size that depends on the data, and {blockers[node.name]}"
            objection = why, _MASK_IT
        elif objection is None and node.name in sources:
            objection = _DATA_DEPENDENT
        if objection:
            why, advice = objection
            if node.name in model.declined:
                why = f"{why}, and {model.declined[node.name]}"
            origin = model.origins.get(node.name)
            if origin is None or origin.node:
                advice = _ON_THE_GRAPH.get(advice, advice)
            findings.append(Finding(node.name, node.op, origin, why, advice))
    return findings
