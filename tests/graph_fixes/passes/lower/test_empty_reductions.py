import graphs
from graph_fixes import Target
from graph_fixes.passes.lower.empty_reductions import empty_reductions
from graphs import normal, parse
from mending import mended

TEXT = """g (float[3,n] x) => (float[3] y, int64[n] i) <int64[1] last = {-1}> {
    y = ReduceSum<keepdims=0>(x, last)
    i = ArgMax<axis=-2, keepdims=0>(x) }"""


def test_an_empty_tensor_loses_its_axis():
    def expected(x):
        return x.sum(-1), x.argmax(-2)

    feeds = {"x": normal(3, 2)}, {"x": normal(3, 0)}
    mended(empty_reductions, parse(TEXT), *feeds, expected=expected, refused=False, n=(0, 2, 4))


def test_a_tensor_that_is_never_empty_is_left_alone():
    assert not graphs.changed_by(empty_reductions, parse(TEXT), Target({"n": (1, 4)}))
