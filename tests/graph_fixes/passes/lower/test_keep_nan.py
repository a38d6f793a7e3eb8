import numpy as np
import pytest

from graph_fixes.passes.lower.keep_nan import keep_nan
from graphs import parse
from mending import left_alone, mended

ROWS = np.array([[np.inf, -np.inf, np.nan], [1, 3, 2], [np.nan, 0, np.nan]], np.float32)


@pytest.mark.parametrize("op", ["Max", "Min"])
def test_nan_wins(op):
    model = parse(f"""g (float[n,3] x) => (float[n] y, int64[n] i, float[n,3] z)
        <int64[1] axis = {{1}}, float zero = {{0}}> {{
        y = Reduce{op}<keepdims=0>(x, axis)
        i = Arg{op}<axis=1, keepdims=0>(x)
        z = {op}(zero, x) }}""")

    def expected(x):
        name = op.lower()
        return getattr(x, name)(1), getattr(x, f"arg{name}")(1), getattr(np, f"{name}imum")(0, x)

    mended(
        keep_nan, model, {"x": ROWS}, {"x": ROWS[:1]}, expected=expected, refused=False, n=(1, 3, 5)
    )


def test_the_maximum_of_a_softmax_is_left_alone():
    text = "g (float[3] x) => (float[3] y) { m = ReduceMax(x) d = Sub(x, m) y = Exp(d) }"
    assert left_alone(keep_nan, text)


def test_a_clamp_keeps_nan_unless_it_fuses_with_a_convolution():
    head = "g (float[1,3,3] x) => (float[1,3,3] y) <float low = {0}, float high = {2}>"
    model = parse(head + "{ y = Clip(x, low, high) }")
    mended(keep_nan, model, {"x": ROWS[None]}, expected=lambda x: [x.clip(0, 2)], refused=False)
    fusing = head + "{ c = Conv(x, w) y = Clip(c, low, high) }"
    assert left_alone(keep_nan, fusing, w=np.ones((3, 3, 1), np.float32))
