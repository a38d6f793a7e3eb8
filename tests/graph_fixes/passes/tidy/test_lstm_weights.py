import numpy as np
import onnx
import pytest
import torch

import graph_fixes
from graph_fixes.passes.tidy.lstm_weights import lstm_weights
from graphs import builds, changed_by, fixed, lines_of, normal, ops, parse, run
from models import assert_matches, convert

# PyTorch's gates i, f, g, o as ONNX's i, o, f, c; then the two directions joined.
LAYER = """
layer (float[seq, batch, 3] x {extra}) => (float[?, ?, 20] y) {{
    i = Slice(ih, at0, at1)
    fg = Slice(ih, at1, at3)
    o = Slice(ih, at3, at4)
    gates = Concat<axis = 0>(i, o, fg)
    w = Unsqueeze(gates, at0)
    steps = LSTM<hidden_size = 20>(x, w, r)
    turned = Transpose<perm = [0, 2, 1, 3]>(steps)
    length = Shape<start = 0, end = 1>(x)
    rows = Shape<start = 1, end = 2>(x)
    target = Concat<axis = 0>({target}, at1)
    y = Reshape(turned, target)
}}"""


def layer(target="length, rows", *, weight_is_input=False):
    numbers = {f"at{gate}": np.array([20 * gate]) for gate in (0, 1, 3, 4)}
    numbers.update(five=np.array([5]), rest=np.array([-1]), r=normal(1, 80, 20))
    if not weight_is_input:
        numbers["ih"] = normal(80, 3)
    extra = ", float[80, 3] ih" if weight_is_input else ""
    return parse(LAYER.format(target=target, extra=extra), **numbers)


def lstm_nodes(model):
    """Each with whether its W, R and B are all initializers."""
    plain = {initializer.name for initializer in model.graph.initializer}
    return [set(n.input[1:4]) - {""} <= plain for n in model.graph.node if n.op_type == "LSTM"]


def test_weights_become_initializers():
    result = fixed(layer(), *({"x": normal(*sizes, 3)} for sizes in [(1, 1), (5, 2), (9, 4)]))
    assert lstm_nodes(result) == [True]
    assert "Slice" not in ops(result)
    assert lines_of(result, "LSTM") == [6]


def test_a_frozen_length_is_freed():
    frozen, ranges = layer("five, rows"), {"seq": (1, 5, 9), "batch": (1, 2, 4)}
    result = fixed(frozen, {"x": normal(5, 2, 3)})
    for seq in (1, 9):
        feed = {"x": normal(seq, 2, 3)}
        np.testing.assert_allclose(run(result, feed)[0], run(layer(), feed)[0], atol=1e-6)
    assert not builds(frozen, **ranges)
    assert builds(result, **ranges)


def test_a_reshape_that_regroups_the_steps_is_left_alone():
    result = fixed(layer("five, rest"), {"x": normal(10, 2, 3)})
    assert run(result, {"x": normal(10, 2, 3)})[0].shape == (5, 4, 20)


def test_weights_that_are_inputs_are_left_alone():
    assert not changed_by(lstm_weights, layer(weight_is_input=True))


def test_a_file_from_the_stock_exporter_runs_at_every_length():
    lstm, seq = torch.nn.LSTM(3, 4, bidirectional=True).eval(), torch.export.Dim("seq")
    x = torch.randn(5, 2, 3)
    try:
        stock = torch.onnx.export(lstm, (x,), dynamic_shapes=({0: seq},), verbose=False)
    except torch.onnx.OnnxExporterError:
        pytest.skip("this torch cannot export a dynamic length")
    if isinstance(stock.model.graph.inputs[0].shape[0], int):
        pytest.skip("this torch freezes the input's length too")
    x = torch.randn(8, 2, 3)
    y = run(graph_fixes.fix(stock.model_proto), {"input": x.numpy()})[0]
    np.testing.assert_allclose(y, lstm(x)[0].detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "has_state"),
    [
        ({"num_layers": 2, "bias": False}, False),
        ({"bidirectional": True, "batch_first": True}, True),
    ],
)
def test_each_layer_of_a_module_is_one_node(settings, has_state):
    lstm = torch.nn.LSTM(6, 40, **settings)
    time = int(lstm.batch_first)

    def inputs(seq):
        x = torch.randn(seq, 2, 6).transpose(0, time)
        return (x, (torch.randn(2, 2, 40), torch.randn(2, 2, 40)))[: 1 + has_state]

    shapes = {"input": {time: "seq"}}
    engine = convert(lstm, inputs(5), dynamic_shapes=shapes, profiles={"seq": (1, 5, 12)})

    assert lstm_nodes(onnx.load(engine.path / "model.onnx")) == [True] * lstm.num_layers
    assert_matches(engine, lstm, *inputs(11))
