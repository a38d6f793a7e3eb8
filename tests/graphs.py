"""Helpers for tests of passes, whose graphs are written in ONNX's text syntax."""

import numpy as np
import onnx
import onnxruntime

import graph_fixes
from bridge import trt
from graph_fixes import Origin, Target


def parse(text, opset=18, **weights):
    """Each node gets a source line of its own: its position in the graph, from 1."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]>\n{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    return with_lines(model)


def with_lines(model):
    for line, node in enumerate(model.graph.node, start=1):
        onnx.helper.set_metadata_props(node, Origin("model.py", line).to_metadata())
    return model


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def ops(model):
    return [node.op_type for node in model.graph.node]


def lines_of(model, op):
    """The source lines of the nodes of one operator."""
    nodes = (node for node in model.graph.node if node.op_type == op)
    metadata = ({entry.key: entry.value for entry in node.metadata_props} for node in nodes)
    return [Origin.from_metadata(entries).line for entries in metadata]


def changed_by(step, model, target=None):
    """Whether `step` changes the graph, when it runs among all the passes."""
    applied = graph_fixes.run_passes(graph_fixes.load(model), target or Target())
    return step.name in [entry.name for entry in applied]


def fixed(model, *feeds, target=None, tolerance=1e-5):
    """Run all passes, and hold what every pass must: a valid graph, equal results on each
    feed, an origin on every node, and nothing left to do for a second run."""
    target = target or Target()
    result = graph_fixes.fix(model, target)
    onnx.checker.check_model(result, full_check=True)
    for feed in feeds:
        for actual, expected in zip(run(result, feed), run(model, feed), strict=True):
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)
    again = graph_fixes.load(result)
    assert all(node.name in again.origins for node in again.graph.nodes)
    assert graph_fixes.run_passes(again, target) == []
    return result


def rewritten(step, model, target=None):
    """After one of the engine's passes alone, which must then have nothing left to do."""
    target = target or Target()
    result = graph_fixes.fix(model, target, [step])
    onnx.checker.check_model(result)
    assert graph_fixes.run_passes(graph_fixes.load(result), target, [step]) == []
    return result


def builds(model, **ranges):
    """Whether the real TensorRT builder takes the graph. Each size name gets (min, opt, max)."""
    library = trt.library(trt.choose())
    builder = library.api.Builder(library.logger)
    network = library.create_network(builder)
    parser = library.api.OnnxParser(network, library.logger)
    if not parser.parse(model.SerializeToString()):
        return False
    config = library.create_config(builder, None)
    profile = builder.create_optimization_profile()
    for value in model.graph.input:
        dims = value.type.tensor_type.shape.dim
        spans = [ranges[dim.dim_param] if dim.dim_param else [dim.dim_value] * 3 for dim in dims]
        profile.set_shape(value.name, *([span[which] for span in spans] for which in range(3)))
    config.add_optimization_profile(profile)
    return builder.build_serialized_network(network, config) is not None


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
