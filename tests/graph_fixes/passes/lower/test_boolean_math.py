import numpy as np

from graph_fixes.passes.lower.boolean_math import boolean_math
from graphs import normal, parse
from mending import left_alone, mended


def test_reductions_and_choices():
    model = parse(
        """g (bool[n,3] a, bool[n,3] b) => (bool[n] some, bool[n] every, bool[n,3] picked)
        <int64[1] axis = {1}> {
        some = ReduceMax<keepdims=0>(a, axis)
        every = ReduceMin<keepdims=0>(a, axis)
        other = Not(b)
        picked = Where(a, b, other) }""",
        opset=20,
    )
    feeds = [{"a": normal(n, 3) > 0, "b": normal(n, 3, seed=1) > 0} for n in (9, 1)]

    def expected(a, b):
        return a.any(1), a.all(1), a == b

    mended(boolean_math, model, *feeds, expected=expected, n=(1, 3, 9))


def test_a_choice_between_numbers_is_left_alone():
    text = "g (bool[3] a, float[3] x, float[3] z) => (float[3] y) { y = Where(a, x, z) }"
    assert left_alone(boolean_math, text)


def test_a_choice_with_constant_sides():
    model = parse("""g (bool[4] c, bool[4] x)
        => (bool[4] p, bool[4] q, bool[4] r, bool[4] s, bool[4] t)
        <bool yes = {1}, bool no = {0}> {
        p = Where(c, x, no)  q = Where(c, yes, x)  r = Where(c, no, x)  s = Where(c, no, yes)
        never = And(x, no)  t = Or(never, c) }""")
    feed = {"c": np.array([0, 0, 1, 1], bool), "x": np.array([0, 1, 0, 1], bool)}

    def expected(c, x):
        return c & x, c | x, ~c & x, ~c, c

    mended(boolean_math, model, feed, expected=expected, refused=False)
