"""Replaces an operator that TensorRT lacks by the definition that ONNX itself gives it.

grid = F.affine_grid(theta, size);  loss = F.cross_entropy(logits, labels)

before: AffineGrid, SoftmaxCrossEntropyLoss, Attention with softcap, and the like
after:  the plain operators of its function body
"""

from __future__ import annotations

from typing import Any

import onnx
import onnx.inliner
import onnx_graphsurgeon as gs

from graph_fixes import files, query
from graph_fixes.passes.lower.attention_forms import is_fusable
from graph_fixes.passes.speed.open_attention import breaks_a_loop, has_heads
from graph_fixes.rewrite import Replacement, Rewriter, redirect, rule
from graph_fixes.support import OPERATORS


def _is_refused(node: gs.Node, edit: Rewriter) -> bool:
    if node.op == "Attention":
        # `open_attention` takes those that have heads.
        return not is_fusable(node) or (not has_heads(node) and breaks_a_loop(node, edit))
    if node.op == "LayerNormalization":
        return any(not tensor.is_empty() for tensor in node.outputs[1:])
    return node.op not in OPERATORS


@rule()
def function_bodies(node: gs.Node, edit: Rewriter) -> Replacement:
    opset, inputs = edit.model.opset, list({t.name: t for t in query.operands(node)}.values())
    if not _is_refused(node, edit) or query.has_subgraphs(node):
        return None
    if not onnx.defs.has(node.op, opset):
        return None
    if node.op in query.RANDOM or any(t.dtype is None or t.shape is None for t in inputs):
        return None
    proto = _inlined(node, inputs, opset)
    if proto is None:
        return None
    body = files.load(proto)
    outer = {tensor.name: tensor for tensor in inputs}
    for graph in body.graphs():
        for tensor in graph.tensors().values():
            if tensor.name not in outer and isinstance(tensor, gs.Variable):
                tensor.shape = tensor.shape and [
                    d if isinstance(d, int) else None for d in tensor.shape
                ]
    for tensor in {id(t): t for graph in body.graphs() for t in graph.tensors().values()}.values():
        if tensor.name in outer:
            redirect(tensor, outer[tensor.name])
        else:
            tensor.name = edit.model.fresh_name(node.op.lower())
    for inner in body.nodes():
        inner.name = node.name
        edit.model.rename(inner, f"node_{inner.op}")
    for inner in body.graph.nodes:
        edit.adopt(inner)
    results = iter(body.graph.outputs)
    return [None if tensor.is_empty() else next(results) for tensor in node.outputs]


def _inlined(node: gs.Node, inputs: list[gs.Tensor], opset: int) -> onnx.ModelProto | None:
    call = query.node_proto(node)
    schema: Any = onnx.defs.get_schema(node.op, opset)  # Its type stub lacks the methods below.
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    call.attribute.extend(each for each in defaults if each.name not in ("", *node.attrs))
    types = {
        t.name: onnx.helper.make_tensor_type_proto(query.onnx_type(t.dtype), t.shape)
        for t in inputs
    }
    # Bodies are written for some opsets; the last one before ours is still valid in it.
    if versions := [v for v in schema.context_dependent_function_opset_versions if v <= opset]:
        given = [types.get(name, onnx.TypeProto()).SerializeToString() for name in call.input]
        body = schema.get_context_dependent_function_with_opset_version(
            max(versions), call.SerializeToString(), given
        )
    elif versions := [v for v in schema.function_opset_versions if v <= opset]:
        body = schema.get_function_with_opset_version(max(versions))
    else:
        return None
    function = onnx.FunctionProto.FromString(body)
    call.domain = function.domain = "body"
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("body", 1)]
    function.ClearField("opset_import")
    function.opset_import.append(opsets[0])
    graph = onnx.helper.make_graph(
        [call],
        "body",
        [onnx.helper.make_value_info(name, known) for name, known in types.items()],
        [onnx.ValueInfoProto(name=name) for name in call.output if name],
    )
    model = onnx.helper.make_model(graph, opset_imports=opsets, functions=[function])
    return onnx.inliner.inline_local_functions(model) if function.node else None
