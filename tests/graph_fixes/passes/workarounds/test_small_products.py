import numpy as np
import pytest
import torch

from graph_fixes.passes.workarounds.small_products import small_products
from graphs import builds, normal, ops, parse, rewritten, run
from models import assert_matches, convert


def test_small_products_become_equal_sums():
    model = parse("""g (float[n, 5, 3] points, float[3, 3] turn, float[6, 2] a, float[3, 6] b)
        => (float[n, 5, 3] moved, float[2, 3] y) {
        moved = MatMul(points, turn)
        c = Constant<value_floats = [1.0, 2.0, 3.0]>()
        y = Gemm<transA = 1, transB = 1, alpha = 0.5, beta = 2.0>(a, b, c)
    }""")
    feeds = {"points": normal(4, 5, 3), "turn": normal(3, 3), "a": normal(6, 2), "b": normal(3, 6)}
    result = rewritten(small_products, model)

    assert not {"MatMul", "Gemm"} & set(ops(result))
    for actual, expected in zip(run(result, feeds), run(model, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)
    assert builds(result, n=(1, 4, 8))


@pytest.mark.parametrize(("dtype", "rows"), [("float", "n"), ("float", 4096), ("float16", 2)])
def test_other_products_stay(dtype, rows):
    model = parse(f"""g ({dtype}[{rows}, 16] a, {dtype}[16, 16] b) => ({dtype}[{rows}, 16] y) {{
        y = MatMul(a, b)
    }}""")
    assert ops(rewritten(small_products, model)) == ["MatMul"]


def test_a_long_chain_keeps_its_later_products():
    steps = "\n".join(f"x{i + 1} = MatMul(x{i}, x0)" for i in range(24))
    result = rewritten(
        small_products, parse(f"g (float[3, 3] x0) => (float[3, 3] x24) {{ {steps} }}")
    )
    assert ops(result).count("MatMul") == 22


@pytest.mark.gpu
def test_an_engine_keeps_large_coordinates():
    def transform(points, pose):
        return points @ pose

    args = torch.randn(8, 500, 4) * 1000, torch.randn(8, 4, 4)
    assert_matches(convert(transform, args), transform, *args, tolerance=1e-3)
