from graph_fixes.passes.workarounds.grid_sample import grid_sample
from graphs import normal, parse
from mending import left_alone, mended


def sampling(mode):
    return f"""g (float[n,2,5,6] x, float[n,3,4,2] grid) => (float[n,2,3,4] y) {{
        y = GridSample<mode="{mode}">(x, grid) }}"""


def test_linear_becomes_the_default_that_it_is():
    feeds = [{"x": normal(n, 2, 5, 6), "grid": normal(n, 3, 4, 2)} for n in (2, 1)]
    result = mended(grid_sample, parse(sampling("linear"), 20), *feeds, refused=False, n=(1, 2, 3))
    assert [list(node.attribute) for node in result.graph.node] == [[]]


def test_nearest_is_left_alone():
    assert left_alone(grid_sample, sampling("nearest"), 20)
