import numpy as np
import pytest
import torch
import torch.nn.functional as F

from graph_fixes.passes.speed.wide_attention import wide_attention
from graphs import normal, ops, parse, rewritten, run
from models import convert

KEYS = 1030


def attention(call, key_heads=2, queries="n", keys=KEYS):
    text = f"""g (float16[2, 4, {queries}, 8] q, float16[2, {key_heads}, {keys}, 8] k,
        bool[{queries}, {keys}] mask, float16[2, 4, {queries}, {keys}] bias)
        => (float16[2, 4, {queries}, 8] y) {{ y = {call} }}"""
    return parse(text, 23)


@pytest.mark.parametrize("key_heads", [2, 4])
@pytest.mark.parametrize(
    "call",
    [
        "Attention<scale = 0.5>(q, k, k)",
        "Attention(q, k, k, mask)",
        "Attention(q, k, k, bias)",
        "Attention<is_causal = 1>(q, k, k)",
    ],
)
def test_it_gives_the_same(call, key_heads):
    model = attention(call, key_heads)
    result = rewritten(wide_attention, model)
    shapes = {"q": (2, 4, 3, 8), "k": (2, key_heads, KEYS, 8), "bias": (2, 4, 3, KEYS)}
    feed = {name: 2 * normal(*shape).astype(np.float16) for name, shape in shapes.items()}
    feed["mask"] = normal(3, KEYS) > 2
    assert "Attention" not in ops(result)
    np.testing.assert_allclose(run(result, feed)[0], run(model, feed)[0], atol=8e-2)


@pytest.mark.parametrize("mask", ["mask", "bias"])
def test_the_heads_of_one_query_become_the_rows_of_their_group(mask):
    model = attention(f"Attention(q, k, k, {mask})", queries=1, keys=9)
    result = rewritten(wide_attention, model)
    shapes = {"q": (2, 4, 1, 8), "k": (2, 2, 9, 8), "bias": (2, 4, 1, 9)}
    feed = {name: normal(*shape).astype(np.float16) for name, shape in shapes.items()}
    feed["mask"] = normal(1, 9) > 0
    assert "Attention" not in ops(result)
    np.testing.assert_allclose(run(result, feed)[0], run(model, feed)[0], atol=1e-2)


@pytest.mark.parametrize("sizes", [{"queries": 1, "key_heads": 4}, {"keys": 1024}])
def test_one_query_or_few_keys_keep_the_operator(sizes):
    assert ops(rewritten(wide_attention, attention("Attention(q, k, k)", **sizes))) == ["Attention"]


@pytest.mark.gpu
def test_the_error_does_not_grow_with_the_masked_keys():
    def model(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    shapes = [(1, 8, 64, 64), (1, 2, 8192, 64), (1, 2, 8192, 64)]
    inputs = [torch.randn(shape, device="cuda").half() for shape in shapes]
    mask = torch.rand(1, 1, 64, 8192, device="cuda") < 0.002
    exact = model(*(tensor.double() for tensor in inputs), mask)
    assert (convert(model, (*inputs, mask))(*inputs, mask) - exact).norm() < 2e-3 * exact.norm()
