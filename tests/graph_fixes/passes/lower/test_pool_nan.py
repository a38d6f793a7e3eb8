import numpy as np

from graph_fixes.passes.lower.pool_nan import pool_nan
from graphs import normal, parse
from mending import left_alone, mended

ROW = np.array([[[0.5, np.nan, np.nan, 1, -np.inf, -np.inf, np.inf, 2]]], np.float32)


def test_nan_wins_and_minus_infinity_stays():
    model = parse("""g (float[1,1,n] x) => (float[1,1,m] y, float[1,1,1] z) {
        y = MaxPool<kernel_shape=[2], strides=[2]>(x)
        z = GlobalMaxPool(x) }""")

    def expected(x):
        return x.reshape(1, 1, -1, 2).max(-1), x.max(-1, keepdims=True)

    feeds = ({"x": x} for x in (ROW, ROW[..., 4:6], ROW[..., 4:]))
    mended(pool_nan, model, *feeds, expected=expected, refused=False, n=(2, 4, 8))


def test_the_activations_of_a_convolution_are_left_alone():
    text = """g (float[1,1,8] x) => (float[1,2,4] y) {
        c = Conv(x, w) r = Relu(c) y = MaxPool<kernel_shape=[2], strides=[2]>(r) }"""
    assert left_alone(pool_nan, text, w=normal(2, 1, 1))
