import numpy as np
import pytest
import torch

from graph_fixes.passes.workarounds.shifted_chains import shifted_chains
from graphs import normal, ops, parse, rewritten, run
from models import assert_matches, convert

NUMBERS = {"zero": [0], "one": [1], "last": [-1], "end": [10**6], "order": np.roll(range(1024), 1)}
STEPS = {
    "slices": "{y}a = Slice({x}, one, end) {y}b = Slice({x}, zero, last) {y} = {op}({y}a, {y}b)",
    "gather": "{y}a = Gather({x}, order) {y} = {op}({y}a, {x})",
    "halves": "{y}a, {y}b = Split<num_outputs=2>({x}) {y} = {op}({y}a, {y}b)",
}


def chain(step, dtype="float", op="Add", first="x0 = Identity(x)", result=None):
    steps = "\n".join(step.format(x=f"x{i}", y=f"x{i + 1}", op=op) for i in range(10))
    text = f"g ({dtype}[1024] x) => ({result or dtype}[?] x10) {{ {first} {steps} }}"
    return parse(text, **{name: np.array(value) for name, value in NUMBERS.items()})


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("dtype", "op", "x"),
    [
        ("float", "Add", np.append(normal(1023), np.float32("inf"))),
        ("int64", "Add", np.arange(1024) << 40),
        ("bool", "Xor", normal(1024) > 0),
    ],
)
def test_a_chain_is_cut_and_gives_the_same(step, dtype, op, x):
    model = chain(STEPS[step], dtype, op)
    result = rewritten(shifted_chains, model)
    assert ops(result).count("ReduceSum") == 3
    np.testing.assert_array_equal(*run(result, {"x": x}), *run(model, {"x": x}), strict=True)


@pytest.mark.parametrize(
    "model",
    [
        chain("{y}a = Sigmoid({x}) {y} = Mul({y}a, {x})"),
        chain("{y}a = Slice({x}, one, end) {y} = Tanh({y}a)"),
        chain("{y}a = Gather({x}, order) {y}b = Add({y}a, {x}) {y} = Softmax({y}b)"),
        chain(STEPS["gather"], first="n = Shape(x) x0 = Add(n, order)", result="int64"),
    ],
    ids=["one place", "one reader", "a kernel for each step", "sizes"],
)
def test_a_chain_that_does_not_double_is_left_alone(model):
    assert "ReduceSum" not in ops(rewritten(shifted_chains, model))


def smoothed(x):
    for _ in range(24):
        x = (x[1:] + x[:-1]) / 2
    return x


@pytest.mark.parametrize(
    "function",
    [
        smoothed,
        lambda x: (1 + x / 1000).cumprod(0),
        lambda x: tuple(x.cummax(0)),
        lambda x: x.logcumsumexp(0),
        lambda x: x.index_add(0, (x[:, 0].abs() * 4).long().clamp(max=29), x),
    ],
    ids=["stencil", "cumprod", "cummax", "logcumsumexp", "index_add"],
)
@pytest.mark.slow
def test_long_chains_make_small_plans(function, tmp_path):
    settings = {"dynamic_shapes": ({0: "n"},), "profiles": {"n": (30, 90, 20_000)}}
    options = {"build_timeout": 120}
    engine = convert(
        function, (torch.randn(90, 3),), output_dir=tmp_path, options=options, **settings
    )
    assert (tmp_path / "model.plan").stat().st_size < 8e6
    assert_matches(engine, function, torch.randn(9000, 3))
