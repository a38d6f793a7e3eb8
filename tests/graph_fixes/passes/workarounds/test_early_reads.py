import numpy as np
import pytest
import torch
from torch import nn

from graph_fixes.passes.workarounds.early_reads import early_reads
from graphs import normal, ops, parse, rewritten, run
from models import assert_matches, convert

RACING = {
    "shortcut": "b = Conv(x, w) y = Add(a, b)",
    "one layer": "r = Relu(a) b = Conv(r, w) y = Add(b, r)",
    "gate": "b = Conv(x, w) s = Sigmoid(b) y = Mul(a, s)",
    "through a view": "b = Conv(x, w) t = Transpose<perm = [0, 1, 3, 2]>(b) y = Sub(a, t)",
    "matrix product": "b = MatMul(x, x) y = Add(a, b)",
    "computed bias": "m = MatMul(row, square) y = Conv(x, w, m)",
}
SAFE = {
    "residual block": "r = Relu(a) b = Conv(r, w) c = Conv(b, w) y = Add(c, r)",
    "activation": "s = Sigmoid(a) y = Mul(a, s)",
    "input": "y = Add(a, x)",
    "pooled": "b = Conv(x, w) p = GlobalAveragePool(b) y = Mul(a, p)",
}


def graph(text, dtype="float32"):
    kind = {"float32": "float"}.get(dtype, dtype)
    weights = {"w": normal(4, 4, 1, 1), "row": normal(4), "square": normal(4, 4)}
    return parse(
        f"g ({kind}[n, 4, 3, 3] x) => ({kind}[n, 4, 3, 3] y) {{ a = Conv(x, w) {text} }}",
        **{name: values.astype(dtype) for name, values in weights.items()},
    )


@pytest.mark.parametrize("name", RACING)
def test_results_that_may_follow_each_other_are_set_apart(name):
    model, feed = graph(RACING[name]), {"x": normal(2, 4, 3, 3)}
    feed["x"][0, 0, 0] = np.nan, np.inf, -np.inf
    result = rewritten(early_reads, model)

    assert "IsNaN" in ops(result)
    np.testing.assert_array_equal(*run(result, feed), *run(model, feed), strict=True)


@pytest.mark.parametrize("name", SAFE)
def test_what_is_written_in_time_stays_fused(name):
    assert "IsNaN" not in ops(rewritten(early_reads, graph(SAFE[name])))


def test_half_precision_stays_fused():
    assert "IsNaN" not in ops(rewritten(early_reads, graph(RACING["shortcut"], "float16")))


@pytest.mark.gpu
def test_an_engine_adds_the_finished_result():
    class Chain(nn.ModuleList):
        def forward(self, x):
            for layer in self:
                x = torch.relu(layer(x) + x)
            return x

    model = Chain(nn.Conv2d(256, 256, 1) for _ in range(6))
    images = [torch.randn(batch, 256, 40, 40) for batch in (1, 1, 2, 2, 1)]
    engine = convert(model, (images[0],), dynamic_shapes=({0: "n"},), profiles={"n": (1, 1, 16)})
    for image in images:
        assert_matches(engine, model, image)
