import numpy as np
import pytest

from graph_fixes import Target, lint, load, run_passes
from graph_fixes.passes.lower.selections import selections
from graphs import normal, parse
from mending import integers, mended


@pytest.mark.parametrize("attributes", ["sorted=1", "sorted=0", "axis=0"])
def test_unique_with_every_output(attributes):
    values = "int64[u,2]" if "axis" in attributes else "int64[u]"
    model = parse(f"""g (int64[n,2] x)
        => ({values} y, int64[u] first, int64[m] inverse, int64[u] counts) {{
        y, first, inverse, counts = Unique<{attributes}>(x) }}""")
    feeds = [{"x": integers(-1, 2, n, 2)} for n in (9, 1, 30)]
    mended(selections, model, *feeds, n=(1, 9, 30))


def test_compress_with_a_short_condition():
    model = parse(
        "g (float[2,n] x, bool[m] keep) => (float[2,u] y) { y = Compress<axis=1>(x, keep) }"
    )
    feeds = [
        {"x": normal(2, 6), "keep": np.array(keep, bool)} for keep in ([1, 0, 1], [0], [1] * 6)
    ]
    mended(selections, model, *feeds, n=(1, 6, 8), m=(1, 3, 8))


def test_unique_rows_of_a_dynamic_width_are_left_and_lint_says_why():
    model = load(parse("g (float[4,n] x) => (float[u,n] y) { y = Unique<axis=0>(x) }"))
    run_passes(model, Target())
    assert ["fixed width" in found.why for found in lint(model, Target())] == [True]
