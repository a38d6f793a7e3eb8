import numpy as np
import pytest
import torch

import graph_fixes
from graph_fixes.passes.lower.boolean_index_put import boolean_index_put
from graphs import builds, changed_by, fixed, lines_of, normal, ops, parse, run
from models import Lambda

WRITE = """
write (float[n, 4] x, float[m] values) => (float[n, 4] y) {{
    mask = Less(x, zero)
    found = NonZero(mask)
    at = Transpose<perm = [1, 0]>(found)
    count = Shape<end = 1>(at)
    read = GatherND(x, at)
    {updates}
    y = ScatterND{reduction}(x, at, updates)
}}"""
UPDATES = {
    "scalar": "updates = Expand(zero, count)",
    "read-modify-write": "scaled = Mul(read, half)\n updates = Sub(half, scaled)",
    "value list": "updates = Slice(values, start, count)",
}
RANGES = {"n": (1, 3, 8), "m": (1, 12, 32)}


def write(updates, reduction=""):
    numbers = {"zero": np.float32(0), "half": np.float32(0.5), "start": np.array([0])}
    return parse(WRITE.format(updates=updates, reduction=reduction), **numbers)


def feeds():
    """Some, none and all of the positions selected."""
    xs = [normal(1, 4), normal(7, 4), np.abs(normal(3, 4)), -np.abs(normal(3, 4))]
    return [{"x": x, "values": normal(x.size, seed=1)} for x in xs]


@pytest.mark.parametrize("reduction", ["", '<reduction = "add">'])
@pytest.mark.parametrize("kind", UPDATES)
def test_a_masked_write_becomes_where(kind, reduction):
    model = write(UPDATES[kind], reduction)
    result = fixed(model, *feeds())
    assert not {"NonZero", "ScatterND", "GatherND"} & set(ops(result))
    assert lines_of(result, "Where") == [len(model.graph.node)]


def test_tensorrt_takes_it_only_afterwards():
    model = write(UPDATES["read-modify-write"])
    assert not builds(model, **RANGES)
    assert builds(graph_fixes.fix(model), **RANGES)


def test_rows_that_depend_on_each_other_are_not_computed_in_place():
    model = write("updates = CumSum(read, axis)")
    model.graph.initializer.append(parse("g () => () {}", axis=np.array(0)).graph.initializer[0])
    result = graph_fixes.fix(model, passes=[boolean_index_put])
    for feed in feeds():
        np.testing.assert_allclose(run(result, feed)[0], run(model, feed)[0], atol=1e-6)


def test_a_write_at_plain_indices_is_left_alone():
    model = parse("""
        write (float[n, 4] x, int64[2, k] rows, float[k] values) => (float[n, 4] y) {
            at = Transpose<perm = [1, 0]>(rows)
            y = ScatterND(x, at, values)
        }""")
    assert not changed_by(boolean_index_put, model)


def masked(x, rows):
    x = x.clone()
    x[rows] = torch.arange(4.0)
    x[rows] += x[rows].tanh()
    x[x > 1] = -1.0
    return x


def test_the_stock_exporters_spelling():
    x, rows = torch.randn(3, 4), torch.tensor([True, False, True])
    model, shapes = Lambda(masked).eval(), ({0: "n"}, {0: "n"})
    stock = torch.onnx.export(model, (x, rows), dynamic_shapes=shapes, verbose=False).model_proto
    result = graph_fixes.fix(stock)

    assert not {"NonZero", "ScatterND"} & set(ops(result))
    for n in (1, 6):
        x, rows = torch.randn(n, 4), torch.arange(n) % 2 == 1
        [y] = run(result, {"x": x.numpy(), "rows": rows.numpy()})
        np.testing.assert_allclose(y, masked(x, rows), atol=1e-5)
