import numpy as np
import pytest
import torch
import torch.nn.functional as F

from graph_fixes.passes.workarounds.gated_bias import gated_bias
from graphs import normal, ops, parse, rewritten, run
from models import assert_matches, convert

BY_HAND = "u = Div(b, two) e = Erf(u) s = Add(e, two) t = Mul(b, s) a = Div(t, two)"
GATED = {
    "halves": "h, g = Split<axis = -1, num_outputs = 2>(b) a = Gelu(g) y = Mul(h, a)",
    "by hand": f"{BY_HAND} y = Mul(a, x)",
    "scaled": "a = Gelu(b) s = Mul(a, two) y = Add(s, x)",
    "halved twice": "h = Div(b, two) e = Erf(b) a = Mul(h, e) y = Div(a, two)",
    "squared": "a = Relu(b) y = Mul(a, a)",
    "divided": "a = Gelu(b) y = Div(a, bias)",
    "Gemm": "g = Gemm(x, w, bias) a = Relu(g) y = Mul(x, a)",
}
PLAIN = {
    "no bias": "a = Gelu(p) y = Mul(a, x)",
    "by hand": f"{BY_HAND} y = Add(a, x)",
    "SiLU": "s = Sigmoid(b) a = Mul(b, s) y = Mul(a, x)",
}


def layer(text):
    text = f"g (float[n, 8] x) => (float[n, ?] y) {{ p = MatMul(x, w) b = Add(p, bias) {text} }}"
    return parse(text, 20, w=normal(8, 8), bias=normal(8, seed=1), two=np.array(2, np.float32))


@pytest.mark.parametrize("name", GATED)
def test_a_gate_is_set_apart(name):
    model, feed = layer(GATED[name]), {"x": normal(3, 8)}
    result = rewritten(gated_bias, model)

    assert "IsNaN" in ops(result)
    np.testing.assert_array_equal(*run(result, feed), *run(model, feed), strict=True)


@pytest.mark.parametrize("name", PLAIN)
def test_others_stay_fused(name):
    assert "IsNaN" not in ops(rewritten(gated_bias, layer(PLAIN[name])))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_engine_keeps_the_bias(precision):
    class Gated(torch.nn.Linear):
        def forward(self, x):
            hidden, gate = super().forward(x).chunk(2, dim=-1)
            return hidden * F.gelu(gate)

    model, x = Gated(320, 1280), torch.randn(2, 1024, 320)
    assert_matches(convert(model, (x,), precision=precision), model, x, tolerance=2e-2)
