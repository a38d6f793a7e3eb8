import numpy as np
import pytest

from graph_fixes import Target, lint, load, run_passes
from graph_fixes.passes.lower.bounded_sizes import bounded_sizes
from graphs import fixed, normal, parse, run
from mending import left_alone, mended

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] back = {-1},
    int64[1] far = {-99}, int64[3] grouped = {2, -1, 2}, int64[6] widths = {0, 0, 2, 0, 0, 1}>"""


def after_selecting(result, *nodes):
    """`rows` is [u, 4], and `line` is [1, 4, u]."""
    return parse(
        f"""g (float[n,4] x, bool[n] mask) => ({result} y) {CONSTANTS} {{
        places = NonZero(mask)
        picked = Squeeze(places, zero)
        rows = Gather(x, picked)
        turned = Transpose(rows)
        line = Unsqueeze(turned, zero)
        {" ".join(nodes)} }}""",
        opset=23,
        kernel=normal(4, 4, 3),
        w=normal(2, 9, 4),
        r=normal(2, 9, 3),
    )


def feeds(*counts):
    return [
        {"x": normal(9, 4), "mask": np.random.default_rng(0).permutation(9) < n} for n in counts
    ]


@pytest.mark.parametrize(
    ("result", "nodes"),
    [
        ("float[2,u,2]", "y = Reshape(turned, grouped)"),
        ("float[u,4]", "y = Slice(rows, back, far, zero, back)"),
        ("float[u,4]", "a, y = Split<num_outputs=2>(rows)"),
        ("float[1,4,u]", 'y = Pad<mode="reflect">(line, widths)'),
        ("float[1,4,u]", "y = Conv<pads=[1,1], strides=[2]>(line, kernel)"),
        ("float[1,4,u]", "y = ConvTranspose<strides=[2]>(line, kernel)"),
        ("float[1,4,u]", "y = MaxPool<kernel_shape=[2], pads=[1,1]>(line)"),
        ("int64[1,4]", "y = ArgMin(rows)"),
        ("float[4,4]", 'y = Einsum<equation="ui,ju">(rows, turned)'),
        ("float[4]", "e = Gather(rows, back) y = Squeeze(e, zero)"),
        (
            "float[u,4]",
            "i = ArgMax<axis=1>(rows) m = ReduceMin(rows, one) "
            "y = ScatterElements<axis=1>(rows, i, m)",
        ),
        (
            "float[u,2,1,3]",
            's = Unsqueeze(rows, one) y = GRU<hidden_size=3, direction="bidirectional">(s, w, r)',
        ),
        (
            "float[1,1,u,4]",
            "h = Unsqueeze(rows, zero) k = Unsqueeze(h, zero) q = Neg(k) y = Attention(q, k, k)",
        ),
    ],
    ids=lambda text: text.split("y = ")[-1][:7],
)
def test_padding_never_reaches_a_result(result, nodes):
    mended(bounded_sizes, after_selecting(result, nodes), *feeds(4, 3, 9), n=(1, 9, 12))


RANGE = """g (int64 limit) => (int64 y) <int64 zero = {0}, int64 one = {1}> {
    steps = Range(zero, limit, one)
    y = ReduceSum<keepdims=0>(steps) }"""


def test_a_size_past_an_assumed_bound_stops_the_graph():
    result = fixed(
        parse(RANGE),
        {"limit": np.array(8)},
        {"limit": np.array(-3)},
        target=Target(max_data_size=8),
    )
    with pytest.raises(Exception, match="out of data bounds"):
        run(result, {"limit": np.array(9)})


def test_with_no_bound_the_graph_is_left_and_lint_says_so():
    model = load(parse(RANGE))
    assert run_passes(model, Target()) == []
    assert ["max_data_size" in found.why for found in lint(model, Target())] == [True]


def test_a_size_from_a_shape_is_left_alone():
    text = """g (float[n] x) => (float[n] y) { size = Shape(x) y = ConstantOfShape(size) }"""
    assert left_alone(bounded_sizes, text)
