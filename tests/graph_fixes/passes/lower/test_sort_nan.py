import numpy as np
import pytest

from graph_fixes.passes.lower.sort_nan import sort_nan
from graphs import parse
from mending import left_alone, mended

ODD = np.array([1, np.nan, -np.inf, 0, np.inf, -2, np.nan, 0, np.inf], np.float32)


@pytest.mark.parametrize("longest", [20, 5000])
@pytest.mark.parametrize("largest", [0, 1])
def test_nan_is_the_largest_and_equals_keep_their_order(largest, longest):
    model = parse(f"""g (float[n] x) => (float[n] values, int64[n] order) {{
        k = Shape(x)
        values, order = TopK<largest={largest}>(x, k) }}""")

    def expected(x):
        order = np.argsort(x[::-1] if largest else x, kind="stable")
        order = len(x) - 1 - order[::-1] if largest else order
        return x[order], order

    feeds = [{"x": np.resize(ODD, n)} for n in (9, 1, longest)]
    mended(sort_nan, model, *feeds, expected=expected, refused=False, n=(1, 9, longest))


def test_integers_are_left_alone():
    text = "g (int64[5] x) => (int64[2] y, int64[2] i) <int64[1] k = {2}> { y, i = TopK(x, k) }"
    assert left_alone(sort_nan, text)
