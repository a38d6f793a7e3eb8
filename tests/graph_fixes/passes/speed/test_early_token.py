import numpy as np
import pytest

from graph_fixes import Target
from graph_fixes.passes.speed.early_token import early_token
from graphs import changed_by, fixed, lines_of, normal, parse

TARGET = Target({"n": (1, 4), "seq": (1, 9)})
LINEAR = "product = MatMul(normed, w) wide = Add(product, b)"
ADDMM = """rows = Reshape(normed, flat) product = Gemm(rows, w, b) sizes = Shape(x)
           wide = Reshape(product, sizes)"""


def block(pick, layer=LINEAR, result="float[n, 4] y"):
    return parse(
        f"""
        g (float[n, seq, 4] x, float[seq, 4] places) => ({result}) {{
            normed = LayerNormalization(x, b)
            {layer}
            active = Tanh(wide)
            mean = ReduceMean(active, last)
            scaled = Mul(active, mean)
            total = Sum(x, scaled, places)
            y = {pick}
        }}""",
        w=normal(4, 4),
        b=normal(4),
        flat=np.array([-1, 4]),
        first=np.array(0),
        **{k: np.array([v]) for k, v in {"last": -1, "end": 2**63 - 1, "one": 1, "two": 2}.items()},
    )


@pytest.mark.parametrize("layer", [LINEAR, ADDMM])
@pytest.mark.parametrize(
    ("pick", "result"),
    [
        ("Gather<axis = 1>(total, first)", "float[n, 4] y"),
        ("Slice(total, last, end, one)", "float[n, 1, 4] y"),
    ],
)
def test_the_layers_see_one_token(layer, pick, result):
    feeds = [{"x": normal(n, seq, 4), "places": normal(seq, 4)} for n, seq in [(1, 1), (3, 7)]]
    model = block(pick, layer, result)
    assert changed_by(early_token, model, TARGET)

    result = fixed(model, *feeds, target=TARGET)
    [active] = [node.output[0] for node in result.graph.node if node.op_type == "Tanh"]
    [shape] = [v.type.tensor_type.shape for v in result.graph.value_info if v.name == active]
    assert shape.dim[1].dim_value == 1
    assert lines_of(result, "Tanh") == lines_of(model, "Tanh")


@pytest.mark.parametrize(
    "model",
    [
        block("Gather<axis = 2>(total, first)", result="float[n, seq] y"),
        block("Slice(total, one, two, one)", result="float[n, ?, 4] y"),
        block("Gather<axis = 1>(total, first)", result="float[n, 4] y, float[n, seq, 4] active"),
        block("Gather<axis = 1>(total, first)", "p = MatMul(normed, w) wide = Softmax<axis=1>(p)"),
    ],
    ids=["a feature", "maybe no token", "read elsewhere", "mixes tokens"],
)
def test_near_misses_are_left_alone(model):
    assert not changed_by(early_token, model, TARGET)


def test_a_tensor_that_is_also_a_weight_stays_whole():
    model = parse(
        """
        g (float[4, 4] x) => (float[4] y) {
            both = Tanh(x)
            rows = Relu(both)
            product = MatMul(rows, both)
            y = Gather(product, first)
        }""",
        first=np.array(0),
    )
    assert changed_by(early_token, model)
    fixed(model, {"x": normal(4, 4)})
