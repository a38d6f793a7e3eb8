from graph_fixes import Target, lint, load, run_passes
from graph_fixes.passes.lower.implied_axes import implied_axes
from graphs import normal, parse
from mending import mended

SQUEEZE = "g (float[n,1,3] x) => (float[n,3] y) { y = Squeeze(x) }"


def test_squeeze_of_a_batch_that_is_never_one():
    mended(implied_axes, parse(SQUEEZE), *({"x": normal(n, 1, 3)} for n in (3, 2)), n=(2, 3, 5))


def test_squeeze_of_a_batch_that_may_be_one_is_refused_with_the_reason():
    model, target = load(parse(SQUEEZE)), Target({"n": (1, 5)})
    assert run_passes(model, target) == []
    assert ["n is dropped only when it is 1" in f.why for f in lint(model, target)] == [True]


def test_slice_of_the_first_axis():
    model = parse("""g (float[n,3] x) => (float[m,3] y) <int64[1] a = {1}, int64[1] b = {3}> {
        y = Slice(x, a, b) }""")
    mended(implied_axes, model, *({"x": normal(n, 3)} for n in (5, 2)), n=(2, 3, 5))
