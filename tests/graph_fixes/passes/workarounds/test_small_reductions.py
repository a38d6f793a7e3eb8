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
