import numpy as np
import pytest

from graph_fixes.passes.lower.scatter_reductions import scatter_reductions
from graphs import fixed, normal, ops, parse, run
from mending import integers, left_alone, mended

# The first is small enough to compare all pairs; the second is sorted, in two runs.
SCALES = [{"slots": (1, 4, 9), "n": (0, 5, 30)}, {"slots": (1, 40, 5000), "n": (0, 90, 5000)}]


def sizes(ranges):
    return [(ranges["slots"][i], ranges["n"][i]) for i in (1, 0, 2)]


@pytest.mark.parametrize(
    ("reduction", "ranges"),
    [*((name, SCALES[0]) for name in ("add", "mul", "max", "min")), ("add", SCALES[1])],
)
def test_rows_with_repeated_and_negative_indices(reduction, ranges):
    model = parse(f"""g (float[slots,3] x, int64[n,1] i, float[n,3] u) => (float[slots,3] y) {{
        y = ScatterND<reduction="{reduction}">(x, i, u) }}""")
    feeds = [
        {"x": normal(slots, 3), "i": integers(-slots, slots - 1, n, 1), "u": normal(n, 3, seed=1)}
        for slots, n in sizes(ranges)
    ]
    result = mended(scatter_reductions, model, *feeds, **ranges)
    assert ("TopK" in ops(result)) == (ranges is SCALES[1])


@pytest.mark.parametrize("rows", [2, 3], ids=["fewer rows of indices", "all rows"])
def test_elements_along_an_inner_axis(rows):
    model = parse(f"""g (int64[3,slots] x, int64[{rows},n] i, int64[{rows},n] u)
        => (int64[3,slots] y) {{
        y = ScatterElements<axis=-1, reduction="max">(x, i, u) }}""")
    feeds = [
        {
            "x": integers(-9, 9, 3, s),
            "i": integers(-s, s - 1, rows, n),
            "u": integers(-9, 9, rows, n, seed=1),
        }
        for s, n in ((4, 5), (1, 30), (9, 1))
    ]
    mended(scatter_reductions, model, *feeds, **SCALES[0])


def test_several_coordinates():
    model = parse("""g (float[4,n,2] x, int64[5,6,2] i, float[5,6,2] u) => (float[4,n,2] y) {
        y = ScatterND<reduction="add">(x, i, u) }""")
    feeds = [
        {"x": normal(4, n, 2), "i": integers(-2, 1, 5, 6, 2), "u": normal(5, 6, 2)} for n in (3, 2)
    ]
    mended(scatter_reductions, model, *feeds, n=(2, 3, 5))


def test_a_million_updates_take_no_table_of_pairs_and_a_nan_stays_in_its_slot():
    model = parse("""g (float[s] x, int64[n] i, float[n] u) => (float[s] y) {
        y = ScatterElements<reduction="add">(x, i, u) }""")
    feed = {"x": normal(10**5), "i": integers(0, 10**5 - 1, 10**6), "u": normal(10**6)}
    feed["u"][7] = np.nan
    assert np.isnan(run(fixed(model, feed, tolerance=1e-4), feed)[0]).sum() == 1


def test_a_plain_scatter_is_left_alone():
    text = "g (float[4] x, int64[2] i, float[2] u) => (float[4] y) { y = ScatterElements(x, i, u) }"
    assert left_alone(scatter_reductions, text)
