import numpy as np
import onnx
import pytest
import torch

from graph_fixes.passes.workarounds.distinct_widths import distinct_widths
from graphs import builds, lines_of, normal, ops, parse, rewritten, run
from models import assert_matches, convert


def widths(model):
    inferred = onnx.shape_inference.infer_shapes(model).graph
    shapes = {v.name: v.type.tensor_type.shape for v in [*inferred.value_info, *inferred.output]}
    products = (node for node in model.graph.node if node.op_type in ("MatMul", "Gemm"))
    return [shapes[node.output[0]].dim[-1].dim_value for node in products]


def test_each_depth_gets_a_width_of_its_own():
    model = parse(
        """g (float[n, 8] x) => (float[n, 16] y) {
            a = MatMul(x, narrow)
            b = MatMul(a, square)
            c = MatMul(b, square)
            wide = MatMul(c, up)
            y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(wide, up, bias)
        }""",
        narrow=normal(8, 16),
        square=normal(16, 16) / 4,
        up=normal(16, 24) / 4,
        bias=normal(16),
    )
    result = rewritten(distinct_widths, model)

    assert widths(result) == [32, 16, 16, 24, 40]
    assert lines_of(result, "Slice") == [1, 5]
    for feed in ({"x": normal(n, 8)} for n in (1, 40)):
        np.testing.assert_allclose(*run(result, feed), *run(model, feed), atol=1e-4, strict=True)
    assert ops(rewritten(distinct_widths, result)) == ops(result)
    assert builds(result, n=(1, 40, 80))


@pytest.mark.parametrize(("rows", "depth"), [(40, 8), ("n", 16), ("n", 4096)])
def test_fixed_rows_one_depth_or_a_long_one_are_left_alone(rows, depth):
    text = f"""g (float[{rows}, {depth}] x) => (float[{rows}, 16] y) {{
        h = MatMul(x, a)
        y = MatMul(h, b)
    }}"""
    model = parse(text, a=normal(depth, 16), b=normal(16, 16))
    assert ops(rewritten(distinct_widths, model)) == ["MatMul", "MatMul"]


@pytest.mark.gpu
def test_an_engine_is_right_for_every_number_of_rows():
    layers = [torch.nn.Linear(depth, 32, bias=False) for depth in (16, 32)]
    model = torch.nn.Sequential(layers[0], torch.nn.LayerNorm(32), layers[1]).eval()
    settings = {"dynamic_shapes": ({0: "rows"},), "profiles": {"rows": (1, 78, 200)}}
    engine = convert(model, (torch.randn(78, 16),), **settings)
    for rows in range(1, 201):
        assert_matches(engine, model, torch.randn(rows, 16))
