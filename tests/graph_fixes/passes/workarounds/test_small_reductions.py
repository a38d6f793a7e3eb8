import numpy as np
import pytest

from fault_probes import is_wrong
from graph_fixes.passes.workarounds.lost_slice import lost_slice
from graph_fixes.passes.workarounds.nested_sums import nested_sums
from graphs import normal, ops, parse, rewritten, run
from models import HAS_GPU

BOUNDS = {"zeros": np.array([0, 0]), "ones": np.array([1, 1]), "last": np.array([-1])}
NESTED = "t = ReduceSum(x, last) d = Sub(x, t) m = Mul(d, x) y = ReduceSum<keepdims = 0>(m)"
SHIFTED = "c = Slice(x, zeros, ones) d = Sub(x, c) m = Mul(d, d) y = ReduceMean<keepdims = 0>(m)"


def text(body, rows, columns):
    return f"g (float[{rows}, {columns}] x) => (float y) {{ {body} }}"


@pytest.mark.parametrize("shape", [(2, 3), (5, 5), (3, 11)])
@pytest.mark.parametrize(("step", "body"), [(nested_sums, NESTED), (lost_slice, SHIFTED)])
def test_the_result_is_right(step, body, shape):
    model, feed = parse(text(body, *shape), **BOUNDS), {"x": normal(*shape)}
    result = rewritten(step, model)
    assert ops(result).count("CumSum") == 1
    np.testing.assert_allclose(run(result, feed), run(model, feed), rtol=1e-5)
    assert not (HAS_GPU and is_wrong(model, feed, tolerance=1e-4))


def test_a_broadcast_slice_is_kept_apart_wherever_it_starts():
    body = SHIFTED.replace("zeros, ones", "ones, twos")
    model = parse(text(body, 4, 8), twos=np.array([2, 2]), **BOUNDS)
    feed, result = {"x": normal(4, 8)}, rewritten(lost_slice, model)
    assert ops(result).count("CumSum") == 1
    np.testing.assert_allclose(run(result, feed), run(model, feed), rtol=1e-5)
    assert not (HAS_GPU and is_wrong(model, feed, tolerance=1e-4))


def left_alone(step, text, **weights):
    return "CumSum" not in ops(rewritten(step, parse(text, **weights)))


def test_a_large_tensor_keeps_its_one_kernel():
    assert left_alone(nested_sums, text(NESTED, 64, 64), **BOUNDS)


def test_reductions_over_the_same_axes_keep_their_one_kernel():
    body = "t = ReduceMean(x) d = Sub(x, t) m = Mul(d, d) y = ReduceMean<keepdims = 0>(m)"
    assert left_alone(nested_sums, text(body, 2, 3))


def test_a_slice_that_does_not_meet_its_tensor_is_left_alone():
    body = "c = Slice(x, zeros, ones) y = ReduceSum<keepdims = 0>(c)"
    assert left_alone(lost_slice, text(body, 4, 8), **BOUNDS)


HALVES = "a = Slice(x, zero, half, last) b = Slice(x, half, end, last)"
MOVED = {
    "rotary": f"{HALVES} n = Neg(b) t = Concat<axis = -1>(n, a)",
    "split": "a, b = Split<axis = -1, num_outputs = 2>(x) t = Concat<axis = -1>(b, a)",
    "token shift": "a = Slice(x, zero, last, zero) t = Pad(a, before)",
    "two axes": "a = Slice(x, zeros, lasts) t = Pad(a, corner)",
}
PLACES = {"zero": [0], "half": [32], "end": [64], "lasts": [-1, -1], "before": [1, 0, 0, 0]}


def moved(part, reduction="Softmax(r)"):
    body = f"{part} u = Sin(x) r = Add(u, t) y = {reduction}"
    places = {name: np.int64(own) for name, own in {**PLACES, "corner": [1, 1, 0, 0]}.items()}
    graph = f"g (float[8, 64] x) => (float[8, ?] y) {{ {body} }}"
    return parse(graph, **BOUNDS, **places, scale=normal(64))


@pytest.mark.parametrize("reduction", ["ReduceL2(r, last)", "LayerNormalization(r, scale)"])
@pytest.mark.parametrize("name", MOVED)
def test_first_entries_that_have_moved_are_gathered(name, reduction):
    model, feed = moved(MOVED[name], reduction), {"x": normal(8, 64)}
    result = rewritten(lost_slice, model)
    assert "Gather" in ops(result) and "CumSum" not in ops(result)
    np.testing.assert_array_equal(run(result, feed), run(model, feed))
    assert not (HAS_GPU and is_wrong(model, feed, tolerance=1e-4))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rotary", "token shift"])
def test_without_the_pass_they_are_wrong(name):
    assert is_wrong(moved(MOVED[name]), {"x": normal(8, 64)}, skip=["lost_slice"])


def test_moved_entries_with_no_reduction_keep_their_slice():
    assert "Gather" not in ops(rewritten(lost_slice, moved(MOVED["rotary"], "Relu(r)")))
