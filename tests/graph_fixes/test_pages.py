import numpy as np
import onnx_ir as ir
import psutil

import graph_fixes
from graph_fixes.pages import joined, release_pages, share_file
from graphs import normal, parse


def test_pages_are_given_back_and_the_weights_stay(tmp_path):
    weight = ir.val("w", const_value=ir.tensor(np.ones(8 << 20, np.float32), name="w"))
    node = ir.node("Neg", [weight])
    graph = ir.Graph([], node.outputs, nodes=[node], initializers=[weight], opset_imports={"": 20})
    ir.save(ir.Model(graph, ir_version=10), tmp_path / "m.onnx", external_data="m.data")
    model = graph_fixes.load(tmp_path / "m.onnx")
    values = model.graph.tensors()["w"].values

    def resident():
        maps = psutil.Process().memory_maps()
        return sum(entry.rss for entry in maps if entry.path == str(tmp_path / "m.data"))

    assert values.min() == 1 and resident() >= values.nbytes
    release_pages(model)
    assert resident() == 0
    assert values.min() == 1


def test_a_graph_lets_go_of_the_weights_that_a_file_has_even_transposed(tmp_path):
    text = "g (float[2, 64] x) => (float[2, 64] y) { h = MatMul(x, a) y = MatMul(h, b) }"
    first = graph_fixes.load(parse(text, a=normal(64, 64), b=normal(64, 64, seed=1)))
    own, saved = {n: first.graph.tensors()[n].values for n in "ab"}, graph_fixes.clone(first)
    saved.graph.tensors()["b"].values = own["b"].T
    graph_fixes.save(saved, tmp_path / "m.onnx")
    share_file(saved, loaded := graph_fixes.load(tmp_path / "m.onnx"), [first])
    for name, before in own.items():
        after = first.graph.tensors()[name].values
        assert np.shares_memory(after, loaded.graph.tensors()[name].values)
        np.testing.assert_array_equal(after, before)


def test_the_parts_of_a_joined_weight_are_read_from_its_file(tmp_path):
    def product(weights):
        model = graph_fixes.load(
            parse("g (float[2, 32] x) => (float[2, ?] y) { y = MatMul(x, w) }", w=normal(32, 1))
        )
        model.graph.nodes[0].inputs[1].values = weights
        return model

    parts = [normal(16, 32), normal(24, 32, seed=1)]
    saved, others = product(joined(parts).T), [product(part.T) for part in parts]
    graph_fixes.save(saved, tmp_path / "m.onnx")
    share_file(saved, graph_fixes.load(tmp_path / "m.onnx"), others)
    for model, part in zip(others, parts, strict=True):
        values = model.graph.nodes[0].inputs[1].values
        assert not np.shares_memory(values, part)
        np.testing.assert_array_equal(values, part.T)
