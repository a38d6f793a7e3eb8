import numpy as np
import pytest

import graphs
from graph_fixes.passes.workarounds.uniform_bias import uniform_bias
from graphs import normal


def added(body):
    text = f"g (float[n, 8, 16] x) => (float[n, 8, 14] y) {{ a = Conv(x, w) {body} }}"
    return graphs.parse(text, w=normal(8, 8, 3), three=np.array(3, "f4"), each=normal(8, 1))


@pytest.mark.parametrize(
    "body", ["y = Sub(a, three)", "s = Shape(a) zeros = ConstantOfShape(s) y = Add(zeros, a)"]
)
def test_one_number_after_a_convolution_builds(body):
    model, feed = added(body), {"x": normal(2, 8, 16)}
    result = graphs.rewritten(uniform_bias, model)

    np.testing.assert_allclose(graphs.run(result, feed), graphs.run(model, feed), atol=1e-5)
    assert [graphs.builds(each, n=(1, 2, 4)) for each in (model, result)] == [False, True]


def test_a_single_channel_builds():
    text = "g (float[n, 8, 16] x) => (float[n, 1, 14] y) { a = Conv(x, w) y = Add(a, three) }"
    model = graphs.parse(text, w=normal(1, 8, 3), three=np.array(3, "f4"))
    assert graphs.builds(graphs.rewritten(uniform_bias, model), n=(1, 2, 4))


def test_a_number_for_each_channel_is_left_alone():
    assert graphs.ops(graphs.rewritten(uniform_bias, added("y = Add(a, each)"))) == ["Conv", "Add"]
