import numpy as np
import pytest

from graph_fixes import Target
from graph_fixes.passes.speed.token_convolution import token_convolution
from graphs import normal, ops, parse, rewritten, run

PINNED = Target(pinned_shapes=[{}])


def tokens(call="Conv(x, w, bias)", taps=1, batch=2, last="LayerNormalization(rows, bias)"):
    text = f"""g (float16[{batch}, 16, 5, 6] x) => (float16[?, ?, ?] y) {{
        image = {call}
        pixels = Transpose<perm = [0, 2, 3, 1]>(image)
        rows = Reshape(pixels, flat)
        y = {last}
    }}"""
    weights = {"w": normal(8, 16, taps, taps) / 4, "bias": normal(8)}
    halves = {name: values.astype(np.float16) for name, values in weights.items()}
    return parse(text, flat=np.int64([0, -1, 8]), **halves)


@pytest.mark.parametrize("call", ["Conv(x, w, bias)", "Conv(x, w)"])
def test_it_gives_the_same(call):
    model, feed = tokens(call), {"x": normal(2, 16, 5, 6).astype(np.float16)}
    result = rewritten(token_convolution, model, PINNED)

    assert "Conv" not in ops(result)
    np.testing.assert_allclose(*run(result, feed), *run(model, feed), atol=1e-2, strict=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"taps": 3},
        {"batch": "n"},
        {"last": "Relu(rows)"},
        {"call": "Conv<strides = [1, 2]>(x, w)"},
        {"call": "Conv<pads = [0, 0, 1, 0]>(x, w)"},
    ],
)
def test_others_are_left_alone(settings):
    assert "Conv" in ops(rewritten(token_convolution, tokens(**settings), PINNED))


def test_a_bucket_keeps_its_shared_weight():
    assert "Conv" in ops(rewritten(token_convolution, tokens()))


def test_tokens_that_become_an_image_are_multiplied_first():
    text = """g (float16[2, 30, 16] x) => (float16[2, 8, 5, 6] y) {
        pixels = Reshape(x, sides)
        image = Transpose<perm = [0, 3, 1, 2]>(pixels)
        y = Conv(image, w)
    }"""
    model = parse(text, sides=np.int64([2, 5, 6, 16]), w=normal(8, 16, 1, 1).astype(np.float16))
    result, feed = (
        rewritten(token_convolution, model, PINNED),
        {"x": normal(2, 30, 16).astype("f2")},
    )

    assert "Conv" not in ops(result)
    np.testing.assert_allclose(*run(result, feed), *run(model, feed), atol=2e-2, strict=True)
