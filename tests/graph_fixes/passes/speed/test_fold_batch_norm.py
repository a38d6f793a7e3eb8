import numpy as np
import pytest

from graph_fixes.passes.speed.fold_batch_norm import fold_batch_norm
from graphs import changed_by, fixed, lines_of, normal, ops, parse


def normed(conv="Conv<group = 2>(x, w)", ending="Relu(normed)"):
    return parse(
        f"""
        g (float[n, 4, length] x) => (float[n, 6, shorter] y) {{
            product = {conv}
            normed = BatchNormalization<epsilon = 0.25>(product, scale, shift, mean, variance)
            y = {ending}
        }}""",
        w=normal(6, 2, 3),
        variance=normal(6) ** 2,
        **{name: normal(6, seed=n) for n, name in enumerate(["b", "scale", "shift", "mean"], 1)},
    )


@pytest.mark.parametrize("conv", ["Conv<group = 2>(x, w)", "Conv<group = 2>(x, w, b)"])
def test_the_norm_goes_into_the_convolution(conv):
    result = fixed(normed(conv), {"x": normal(1, 4, 3)}, {"x": normal(3, 4, 9)})
    assert ops(result) == ["Conv", "Relu"]
    assert lines_of(result, "Conv") == [1]


def test_a_wide_convolution_with_no_bias_takes_its_norm_too():
    model = parse(
        """g (float[n, 4, 3] x) => (float[n, 2048, 3] y) {
            bias = Expand(zero, width)
            product = Conv(x, w, bias)
            y = BatchNormalization(product, numbers, numbers, numbers, numbers)
        }""",
        zero=np.zeros((), np.float32),
        width=np.array([2048]),
        w=normal(2048, 4, 1),
        numbers=normal(2048) ** 2 + 0.5,
    )
    assert ops(fixed(model, {"x": normal(2, 4, 3)})) == ["Conv"]


def test_a_product_that_is_used_again_is_left_alone():
    assert not changed_by(fold_batch_norm, normed(ending="Add(normed, product)"))


def test_a_shared_weight_is_left_alone():
    ending = "Relu(normed) other = Conv<group = 2>(x, w, b) z = Add(y, other)"
    model = normed(ending=ending)
    model.graph.output[0].name = "z"
    assert not changed_by(fold_batch_norm, model)


def test_a_norm_that_shifts_nothing_leaves_no_bias():
    model = parse(
        """g (float[n, 4, 3] x) => (float[n, 6, 3] y) {
            product = Conv(x, w)
            y = BatchNormalization(product, scale, zeros, zeros, scale)
        }""",
        w=normal(6, 4, 1),
        scale=normal(6) ** 2 + 0.5,
        zeros=np.zeros(6, np.float32),
    )
    [convolution] = fixed(model, {"x": normal(2, 4, 3)}).graph.node
    assert len(convolution.input) == 2


@pytest.mark.parametrize(("shape", "folds"), [((1, 3, 1), True), ((3, 1), True), ((3,), False)])
def test_a_frozen_norm_is_folded_where_it_goes_by_channel(shape, folds):
    text = """g (float[n, 4, 3] x) => (float[n, 3, 3] y) {
        product = Conv(x, w) scaled = Mul(product, scale) y = Add(scaled, shift) }"""
    model = parse(text, w=normal(3, 4, 1), scale=normal(*shape), shift=normal(*shape, seed=1))
    assert (ops(fixed(model, {"x": normal(2, 4, 3)})) == ["Conv"]) == folds
