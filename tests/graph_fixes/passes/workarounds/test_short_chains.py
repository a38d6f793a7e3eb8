import numpy as np
import pytest
import torch

from graph_fixes.passes.workarounds.short_chains import short_chains
from graphs import normal, ops, parse, rewritten, run
from models import assert_matches, convert


def chain(step, side=3):
    steps = "\n".join(f"x{i + 1} = {step.format(f'x{i}')}" for i in range(9))
    return parse(f"g (float[n, {side}, {side}] x0) => (float[n, {side}, {side}] x9) {{ {steps} }}")


def test_repeated_squaring_is_cut_and_gives_the_same():
    model, feed = chain("MatMul({0}, {0})"), {"x0": np.eye(3, dtype="f") + normal(2, 3, 3) / 1000}
    result = rewritten(short_chains, model)
    assert ops(result).count("CumSum") == 2
    np.testing.assert_array_equal(*run(result, feed), *run(model, feed), strict=True)


@pytest.mark.parametrize(("step", "side"), [("MatMul({0}, x0)", 3), ("MatMul({0}, {0})", 5)])
def test_a_plain_chain_or_larger_matrices_are_left_alone(step, side):
    assert "CumSum" not in ops(rewritten(short_chains, chain(step, side)))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_twenty_newton_schulz_steps_build_in_seconds(precision):
    def orthogonalised(x):
        for _ in range(20):
            x = 1.5 * x - 0.5 * x @ x.mT @ x
        return x

    x = torch.eye(3) + torch.randn(2, 3, 3) / 20
    settings = {"dynamic_shapes": ({0: "batch"},), "profiles": {"batch": (1, 2, 4)}}
    engine = convert(
        orthogonalised, (x,), precision=precision, options={"build_timeout": 120}, **settings
    )
    assert_matches(engine, orthogonalised, x, tolerance=5e-2 if precision == "bf16" else 1e-2)
