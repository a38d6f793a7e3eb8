import pytest

from graph_fixes.passes.lower.function_bodies import function_bodies
from graphs import normal, ops, parse
from mending import integers, left_alone, mended


@pytest.mark.parametrize(
    ("outputs", "node"),
    [
        ("float[1,2,n,8] y", "y = Attention<softcap=2.0, is_causal=1>(x, x, x)"),
        ("float[1,2,n,8] y, float[1,2,n,1] mean", "y, mean = LayerNormalization(x, scale)"),
        ("float y", "y = SoftmaxCrossEntropyLoss(x, labels)"),
    ],
)
def test_operators_that_tensorrt_lacks(outputs, node):
    text = f"g (float[1,2,n,8] x, int64[1,n,8] labels) => ({outputs}) {{ {node} }}"
    feeds = [{"x": normal(1, 2, n, 8), "labels": integers(0, 1, 1, n, 8)} for n in (3, 1)]
    mended(function_bodies, parse(text, 23, scale=normal(8)), *feeds, n=(1, 3, 5))


def test_attention_of_a_tensor_to_itself():
    model = parse("g (float[1,2,n,8] x) => (float[1,2,n,8] y) { y = Attention(x, x, x) }", 23)
    # The builder is not asked about the original, since it crashes on it.
    mended(function_bodies, model, {"x": normal(1, 2, 3, 8)}, refused=False, n=(1, 3, 5))


def test_a_body_with_branches():
    text = """g (float[2,2,3] theta) => (float[2,4,5,2] y) <int64[4] size = {2, 1, 4, 5}> {
        y = AffineGrid(theta, size) }"""
    assert "If" not in ops(mended(function_bodies, parse(text, 20), {"theta": normal(2, 2, 3)}))


def test_an_operator_that_tensorrt_has_keeps_its_fused_form():
    assert left_alone(function_bodies, "g (float[3] x) => (float[3] y) { y = Gelu(x) }", 20)
