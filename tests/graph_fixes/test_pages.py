import numpy as np
import onnx_ir as ir
import psutil

import graph_fixes
from graph_fixes.pages import release_pages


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
