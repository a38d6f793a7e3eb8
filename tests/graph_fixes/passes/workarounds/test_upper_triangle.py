from graph_fixes.passes.workarounds.upper_triangle import upper_triangle
from graphs import normal, parse
from mending import left_alone, mended


def test_the_default_is_the_upper_triangle():
    model = parse("g (float[n,4] x) => (float[n,4] y) { y = Trilu(x) }")
    feeds = [{"x": normal(n, 4)} for n in (3, 5)]
    mended(upper_triangle, model, *feeds, refused=False, n=(1, 3, 5))


def test_the_lower_triangle_is_left_alone():
    assert left_alone(
        upper_triangle, "g (float[3,3] x) => (float[3,3] y) { y = Trilu<upper=0>(x) }"
    )
