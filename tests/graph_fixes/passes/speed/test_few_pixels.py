import numpy as np
import pytest

from graph_fixes import Target
from graph_fixes.passes.speed.few_pixels import few_pixels
from graphs import normal, ops, parse, rewritten, run

PINNED = Target(pinned_shapes=[{}])


def convolution(attributes="<pads = [1, 1, 1, 1]>", batch=2, channels=1024, taps=(3, 3)):
    text = f"""g (float16[{batch}, {channels}, 5, 6] x) => (float16[?, ?, ?, ?] y) {{
        c = Conv{attributes}(x, w, bias)
        y = Relu(c)
    }}"""
    weight = (normal(8, channels, *taps) / 100).astype(np.float16)
    return parse(text, w=weight, bias=normal(8).astype(np.float16))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"attributes": ""},
        {"attributes": "<pads = [0, 1, 2, 0], strides = [2, 3]>", "taps": (2, 4)},
    ],
)
def test_it_gives_the_same(settings):
    model, feed = convolution(**settings), {"x": normal(2, 1024, 5, 6).astype(np.float16)}
    result = rewritten(few_pixels, model, PINNED)

    assert "Conv" not in ops(result)
    np.testing.assert_allclose(*run(result, feed), *run(model, feed), atol=4e-3, strict=True)


@pytest.mark.parametrize(
    "settings",
    [{"batch": "n"}, {"batch": 5}, {"channels": 512}, {"attributes": "<dilations = [2, 2]>"}],
)
def test_others_are_left_alone(settings):
    assert "Conv" in ops(rewritten(few_pixels, convolution(**settings), PINNED))


def test_a_bucket_keeps_its_shared_weight():
    assert "Conv" in ops(rewritten(few_pixels, convolution()))
