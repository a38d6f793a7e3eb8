import graphs
import planted
from bridge.diagnose.layers import Layer
from bridge.diagnose.timing import by_line


def lines(text, layers, tmp_path):
    model = graphs.parse(text)
    for node in model.graph.node:
        node.name = node.output[0]
    found = by_line(layers, planted.saved(model, tmp_path / "model.onnx"))
    return [(line.origin.line, line.ms) for line in found]


def test_a_fused_layer_is_shared_among_its_lines(tmp_path):
    text = "g (float[4] x) => (float[4] y) { a = Abs(x) y = Neg(a) }"
    layers = [Layer("fused", 4, ["a", "y"]), Layer("y", 3, ["y"]), Layer("copy", 1, [])]
    assert lines(text, layers, tmp_path) == [(2, 5), (1, 2), (0, 1)]


def test_unnamed_layers_go_to_the_loop(tmp_path):
    text = """g (float[3, 1, 2] x, float[1, 2, 2] w) => (float[3, 1, 1, 2] y) {
        a = Abs(x) y = RNN<hidden_size=2>(a, w, w) }"""
    layers = [Layer("a", 1, ["a"]), Layer("unroll0", 2, []), Layer("unroll1", 2, ["body"])]
    assert lines(text, layers, tmp_path) == [(2, 4), (1, 1)]
