import numpy as np
import pytest

import graph_fixes
from graph_fixes import Target, tf32
from graph_fixes.files import to_proto
from graph_fixes.passes.workarounds.rounded_operands import rounded_operands
from graphs import normal, ops, parse, rewritten, run

PRODUCTS = {
    "MatMul(x, w)": ((8, 32), (32, 8)),
    "Gemm<transB = 1, alpha = 2.0>(x, w, bias)": ((8, 32), (8, 32)),
    "Conv(x, w, bias)": ((2, 3, 8, 8), (8, 3, 3, 3)),
    "ConvTranspose(x, w, bias)": ((2, 4, 8), (4, 8, 3)),
    "Gemm<transA = 1>(x, w)": ((32, 8), (32, 8)),
    "Conv<group = 2>(x, w, bias)": ((2, 6, 8), (8, 3, 3)),
    "Conv<group = 8>(x, w, bias)": ((2, 8, 6, 6), (8, 1, 3, 3)),
    "ConvTranspose<group = 2>(x, w, bias)": ((2, 6, 8), (6, 4, 3)),
    'Einsum<equation = "ij,ik->jk">(x, x)': ((32, 8), (1,)),
}


def product(call):
    x, w = PRODUCTS[call]
    text = f"g (float{list(x)} x) => (float[{','.join('?' * len(x))}] y) {{ y = {call} }}"
    return parse(text, w=normal(*w, seed=1), bias=normal(8, seed=2)), {"x": normal(*x)}


def in_tf32(proto, feed, *, is_split):
    model = graph_fixes.load(proto)
    tf32.split(model, Target(), [node.name for node in model.nodes() if is_split])
    tf32.imitate(model)
    return run(to_proto(model), feed)[0]


@pytest.mark.parametrize("call", PRODUCTS)
def test_a_split_product_is_as_exact_in_tf32_as_in_float32(call):
    model, feed = product(call)
    [expected] = run(model, feed)
    whole, split = (
        np.linalg.norm(in_tf32(model, feed, is_split=each) - expected) / np.linalg.norm(expected)
        for each in (False, True)
    )
    assert 1e-4 < whole < 5e-4 and split < 1e-6


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("LSTM", 4)])
def test_a_recurrent_layer_is_split_also_where_its_rows_have_lengths(op, gates):
    text = f"""g (float[6, 2, 8] x) => (float[6, 1, 2, 8] y) {{
        y = {op}<hidden_size = 8>(x, w, w, "", lengths)
    }}"""
    model = parse(text, w=normal(1, gates * 8, 8) / 3, lengths=np.int32([6, 4]))
    feed = {"x": normal(6, 2, 8)}
    [expected] = run(model, feed)
    whole, split = (abs(in_tf32(model, feed, is_split=s) - expected).max() for s in (False, True))
    assert split < 1e-5 < whole


def test_infinity_nan_and_huge_values_come_through_a_split():
    model, feed = product("MatMul(x, w)")
    feed["x"][:4, 0] = np.inf, -np.inf, np.nan, 1e37
    np.testing.assert_allclose(in_tf32(model, feed, is_split=True), run(model, feed)[0], 1e-3, 1e-5)


def test_only_convolutions_of_an_image_or_of_groups_are_rounded_ahead():
    model, feed = product("Conv(x, w, bias)")
    [actual] = run(rewritten(rounded_operands, model), feed)
    np.testing.assert_array_equal(actual, in_tf32(model, feed, is_split=False))
    wide = parse(
        "g (float[1, 8, 4, 4] x) => (float[1, 8, 4, 4] y) { y = Conv(x, w) }", w=normal(8, 8, 1, 1)
    )
    assert ops(rewritten(rounded_operands, wide)) == ["Conv"]
    text = "g (float[1, 8, 4, 4] x) => (float[1, 8, 4, 4] y) {{ y = Conv<group = {}>(x, w) }}"
    grouped, depthwise = (parse(text.format(n), w=normal(8, 8 // n, 1, 1)) for n in (2, 8))
    assert "Clip" in ops(rewritten(rounded_operands, grouped))
    assert ops(rewritten(rounded_operands, depthwise)) == ["Conv"]
