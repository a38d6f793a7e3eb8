import numpy as np

from graph_fixes.passes.workarounds.stable_logs import stable_logs
from graphs import normal, parse
from mending import left_alone, mended


def test_large_values_give_finite_results():
    model = parse("""g (float[n,5] x) => (float[n,5] y, float[n] z) <int64[1] axis = {1}> {
        y = LogSoftmax(x)
        z = ReduceLogSumExp<keepdims=0>(x, axis) }""")
    feeds = [{"x": normal(n, 5) * 300} for n in (3, 1)]
    mended(stable_logs, model, *feeds, refused=False, n=(1, 3, 5))


def test_rows_of_infinities():
    model = parse("""g (float[2,2] x) => (float[2,1] y) <int64[1] axis = {1}> {
        y = ReduceLogSumExp(x, axis) }""")
    x = np.array([[-np.inf, -np.inf], [np.inf, 0]], np.float32)
    mended(stable_logs, model, {"x": x}, expected=lambda x: [x[:, :1]], refused=False)


def test_softmax_is_left_alone():
    assert left_alone(stable_logs, "g (float[2,3] x) => (float[2,3] y) { y = Softmax(x) }")
