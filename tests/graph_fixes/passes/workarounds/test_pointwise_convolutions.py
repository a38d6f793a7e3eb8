import numpy as np
import pytest

from graph_fixes.passes.workarounds.pointwise_convolutions import pointwise_convolutions
from graphs import builds, normal, parse, rewritten, run


def convolution(batch=1, filters=256, taps=1, attributes=""):
    text = f"""g (float[{batch}, 512, 5, 5] x) => (float[{batch}, {filters}, ?, ?] y) {{
        y = Conv{attributes}(x, w)
    }}"""
    return parse(text, w=normal(filters, 512, taps, taps) / 20)


def dilations(model):
    return [list(a.ints) for a in model.graph.node[0].attribute if a.name == "dilations"]


@pytest.mark.parametrize(
    "attributes", ["", "<strides = [2, 2], dilations = [1, 1]>", "<pads = [1, 0, 1, 2]>"]
)
def test_a_wide_one_is_dilated_and_computes_the_same(attributes):
    model, feed = convolution("n", attributes=attributes), {"x": normal(2, 512, 5, 5)}
    result = rewritten(pointwise_convolutions, model)

    assert dilations(result) == [[2, 2]]
    np.testing.assert_allclose(*run(result, feed), *run(model, feed), atol=1e-5, strict=True)
    assert builds(result, n=(1, 2, 4))


@pytest.mark.parametrize(
    "model",
    [
        convolution(),
        convolution("n", filters=64),
        convolution("n", taps=3),
        convolution("n", attributes='<auto_pad = "SAME_UPPER">'),
    ],
    ids=["fixed", "narrow", "three taps", "automatic padding"],
)
def test_others_are_left_alone(model):
    assert dilations(rewritten(pointwise_convolutions, model)) == []
