import pytest

from graph_fixes.passes.lower.low_ranks import low_ranks
from graphs import normal, parse
from mending import left_alone, mended


@pytest.mark.parametrize(
    ("result", "node"),
    [
        ("float[n]", "Softmax(x)"),
        ("float[n]", "LogSoftmax<axis=0>(x)"),
        ("int64", "ArgMax<keepdims=0>(x)"),
        ("float", "ReduceMean(total)"),
        ("float[2,3]", "MatMul(x, w)"),
    ],
)
def test_vectors_and_scalars(result, node):
    model = parse(f"""g (float[n] x, float[2,n,3] w) => ({result} y) {{
        total = ReduceSum<keepdims=0>(x)
        y = {node} }}""")
    feeds = [{"x": normal(n), "w": normal(2, n, 3)} for n in (3, 1)]
    mended(low_ranks, model, *feeds, n=(1, 3, 5))


def test_a_matrix_is_left_alone():
    assert left_alone(low_ranks, "g (float[2,3] x) => (float[2,3] y) { y = Softmax(x) }")
