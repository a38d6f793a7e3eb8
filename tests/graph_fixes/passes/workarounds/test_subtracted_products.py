import numpy as np
import pytest
import torch

from graph_fixes.passes.workarounds.subtracted_products import subtracted_products
from graphs import lines_of, normal, ops, parse, rewritten, run
from models import assert_matches, convert


def differences(rows):
    text = f"""g (float[{rows}, 8] x, float[{rows}, 8] c) => (float[{rows}, 8] y) {{
        p = MatMul(x, w)
        ahead = Sub(p, c)
        behind = Sub(c, p)
        y = Max(ahead, behind)
    }}"""
    return parse(text, w=normal(8, 8))


def test_a_subtracted_product_is_negated_and_added():
    model, feed = differences("n"), {"x": normal(5, 8), "c": normal(5, 8, seed=1)}
    result = rewritten(subtracted_products, model)

    assert ops(result) == ["MatMul", "Sub", "Neg", "Add", "Max"]
    assert lines_of(result, "Add") == [3]
    np.testing.assert_array_equal(*run(result, feed), *run(model, feed), strict=True)


def test_fixed_sizes_are_left_alone():
    assert ops(rewritten(subtracted_products, differences(5))) == ops(differences(5))


@pytest.mark.gpu
def test_an_engine_tells_the_two_orders_apart():
    def both(a, b, c):
        return a @ b - c, c - a.flip(0) @ b.flip(0)

    def inputs(m, k, n):
        return torch.randn(m, k) / k, torch.randn(k, n), torch.randn(m, n)

    engine = convert(
        both,
        inputs(8, 33, 17),
        dynamic_shapes=({0: "m", 1: "k"}, {0: "k", 1: "n"}, {0: "m", 1: "n"}),
        profiles={"m": (1, 8, 64), "k": (20, 33, 64), "n": (11, 17, 33)},
    )
    assert_matches(engine, both, *inputs(9, 40, 20))
