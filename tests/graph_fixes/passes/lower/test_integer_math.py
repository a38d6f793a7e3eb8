import numpy as np

from graph_fixes.passes.lower.integer_math import integer_math
from graphs import parse
from mending import integers, left_alone, mended


def test_products_are_exact_beyond_float32():
    model = parse("""g (int64[2,n,4] x, int64[4,3] w) => (int64[2,n,3] y, int64[3,2,n] z) {
        y = MatMul(x, w)
        z = Einsum<equation="b...k,kj->jb...">(x, w) }""")
    feeds = [
        {"x": integers(-(2**22), 2**22, 2, n, 4), "w": integers(0, 2**22, 4, 3)} for n in (3, 1)
    ]
    mended(integer_math, model, *feeds, n=(1, 3, 5))


def test_powers_remainders_and_relu():
    model = parse("""g (int64[n] x, int64[n] e) => (int64[n] p, int64[n] c, int64[n] m, int64[n] r)
        <int64 three = {3}> {
        p = Pow(x, e)
        c = Pow(x, three)
        m = Mod<fmod=1>(x, three)
        r = Relu(x) }""")
    feeds = [{"x": integers(-7, 7, n), "e": integers(0, 22, n, seed=1)} for n in (60, 1)]

    def expected(x, e):
        return x**e, x**3, np.fmod(x, 3), np.maximum(x, 0)

    mended(integer_math, model, *feeds, expected=expected, refused=False, n=(1, 9, 60))


def test_pooling_an_image():
    model = parse("""g (uint8[1,1,4,4] x) => (uint8[1,1,3,3] y) {
        y = MaxPool<kernel_shape=[2,2]>(x) }""")
    mended(integer_math, model, {"x": integers(0, 255, 1, 1, 4, 4, dtype=np.uint8)})


def test_floats_are_left_alone():
    assert left_alone(integer_math, "g (float[3,3] x) => (float[3,3] y) { y = MatMul(x, x) }")
