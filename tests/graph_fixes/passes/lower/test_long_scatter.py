import numpy as np
import pytest

from graph_fixes.passes.lower.long_scatter import long_scatter
from graphs import normal, parse
from mending import integers, left_alone, mended


def scatter(rows, entries):
    return f"""g (float[n,4] x, int64[{rows},{entries}] i) => (float[n,4] y) {{
        u = Cast<to=1>(i)
        v = Abs(u)
        y = ScatterElements<axis=1>(x, i, v) }}"""


@pytest.mark.parametrize("rows", ["n", 2])
def test_more_indices_than_slots(rows):
    # Both -2 and 2 write 2 to slot 2, so the order of the writes does not matter.
    choices = np.array([-2, 0, 2, 3])
    feeds = [
        {"x": normal(n, 4), "i": choices[integers(0, 3, n if rows == "n" else rows, 9)]}
        for n in (3, 2)
    ]
    mended(long_scatter, parse(scatter(rows, 9)), *feeds, n=(2, 3, 5))


def test_fewer_indices_are_left_alone():
    assert left_alone(long_scatter, scatter("n", 3))
