"""One check for passes that mend: the graph on onnxruntime, the build, and the engine on a GPU."""

import numpy as np
import onnx_ir as ir

import bridge
import graph_fixes
import graphs
from bridge.builder.parser_copy import respell
from bridge.export import boundary
from bridge.fix import DEFAULT_DATA_SIZE
from graph_fixes import Target
from graph_fixes.convert import to_ir
from graph_fixes.padded.outputs import expose_counts
from graph_fixes.passes.engine import ENGINE_PASSES
from models import HAS_GPU


def mended(step, model, *feeds, refused=True, expected=None, tolerance=1e-4, **ranges):
    """`step` changes the graph, which then builds and is right on each feed.

    Each size name gets (min, opt, max). `refused` says that TensorRT does not take the original.
    `expected(**feed)` gives the right outputs where onnxruntime cannot run the original.
    """
    spans = {name: (low, high) for name, (low, _, high) in ranges.items()}
    target = Target(spans, max_data_size=DEFAULT_DATA_SIZE)
    assert graphs.changed_by(step, model, target)
    result = graphs.fixed(model, target=target)
    assert graph_fixes.lint(graph_fixes.load(result), target) == []
    answers = [expected(**feed) if expected else graphs.run(model, feed) for feed in feeds]
    for feed, answer in zip(feeds, answers, strict=True):
        assert_close(graphs.run(result, feed), answer, tolerance)
    if refused:
        assert not graphs.builds(model, **ranges)
    if HAS_GPU:
        options = bridge.Options(verify=False, cache=False, max_cuda_graphs=0, buckets=False)
        engine = bridge.export_and_build(
            model, (), feeds[0], profiles=ranges or None, options=options
        )
        for feed, answer in zip(feeds, answers, strict=True):
            assert_close(engine.run([feed[i.name] for i in model.graph.input]), answer, 1e-2)
    else:
        assert graphs.builds(_for_the_parser(model, target), **ranges)
    return result


def left_alone(step, text, opset=18, **weights):
    return not graphs.changed_by(step, graphs.parse(text, opset, **weights))


def assert_close(actual, expected, tolerance):
    for one, other in zip(actual, map(np.asarray, expected), strict=True):
        if other.dtype.kind == "f":
            np.testing.assert_allclose(one, other, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(one, other, strict=True)


def integers(low, high, *shape, dtype=np.int64, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape, dtype, endpoint=True)


def _for_the_parser(original, target):
    """As a conversion prepares it, with no child process."""
    model = graph_fixes.load(original)
    boundary.make_bindable(model)
    graph_fixes.run_passes(model, target)
    expose_counts(model)
    graph_fixes.run_passes(model, target, ENGINE_PASSES)
    copy = to_ir(model)
    respell(copy)
    return ir.to_proto(copy)
