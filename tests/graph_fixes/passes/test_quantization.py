"""Quantized graphs, against onnxruntime's own operators."""

import ml_dtypes
import numpy as np
import pytest

import graph_fixes
import graphs
from graph_fixes import Target
from graph_fixes.passes.lower.float_quantization import float_quantization
from graph_fixes.passes.lower.level_products import level_products
from graph_fixes.passes.lower.narrow_weights import narrow_weights
from graph_fixes.passes.lower.quantized_operators import quantized_operators
from graphs import normal, parse
from mending import integers, mended

SCALES = {"s": np.array(0.021, "f4"), "t": np.array(0.13, "f4")}
IMAGES = [{"x": 2 * normal(n, 4, 6, 6, seed=n)} for n in (1, 3)]


def steps(*shape):
    return (0.005 + 0.01 * np.abs(normal(*shape))).astype("f4")


def weights_of(model):
    """The types of the large constants."""
    tensors = graph_fixes.load(model).graph.tensors().values()
    return {t.dtype.name for t in tensors if hasattr(t, "values") and t.values.size >= 2048}


def test_every_form_that_tensorrt_lacks_gives_the_same_values():
    zeros = {
        "unsigned": np.array(119, np.uint8),
        "shifted": np.array(-7, np.int8),
        "wide": np.array(300, np.int16),
        "short": np.array(3, ml_dtypes.uint4),
        "floating": np.array(0, ml_dtypes.float8_e4m3fn),
    }
    pairs = (
        f"q_{z} = QuantizeLinear(x, s, {z}) y_{z} = DequantizeLinear(q_{z}, s, {z})" for z in zeros
    )
    outputs = ", ".join(f"float[n, 4, 6, 6] y_{z}" for z in (*zeros, "axis", "block"))
    text = f"""g (float[n, 4, 6, 6] x) => ({outputs}, uint8[n, 4, 6, 6] levels) {{ {" ".join(pairs)}
        a = QuantizeLinear(x, each, own) y_axis = DequantizeLinear(a, each, own)
        b = DequantizeLinear<axis=1, block_size=4>(w, blocks, starts) y_block = Mul(x, b)
        levels = QuantizeLinear(x, t) }}"""
    more = {"each": steps(4), "own": integers(0, 255, 4, dtype=np.uint8), "blocks": steps(6, 2)}
    more |= {"w": integers(0, 255, 6, 6, dtype="u1"), "starts": integers(0, 255, 6, 2, dtype="u1")}
    model = parse(text, 21, **zeros, **SCALES, **more)
    mended(float_quantization, model, *IMAGES, tolerance=1e-6, n=(1, 3, 3))


def test_a_quantized_convolution_reads_numbers_that_half_precision_holds_exactly():
    text = """g (float[n, 4, 6, 6] x) => (float[n, 5, 4, 4] y) {
        q = QuantizeLinear(x, s, z) image = DequantizeLinear(q, s, z)
        kernel = DequantizeLinear<axis=0>(w, each) sums = Conv(image, kernel, bias)
        r = QuantizeLinear(sums, t, z) y = DequantizeLinear(r, t, z) }"""
    weights = {"w": integers(-127, 127, 5, 4, 3, 3, dtype="i1"), "each": steps(5)}
    model = parse(text, z=np.array(0, np.int8), bias=normal(5), **weights, **SCALES)
    result = mended(level_products, model, *IMAGES, refused=False, n=(1, 3, 3))

    [conv] = [node for node in graph_fixes.load(result).graph.nodes if node.op == "Conv"]
    np.testing.assert_array_equal(conv.inputs[1].values.astype("f2"), conv.inputs[1].values)
    assert graphs.ops(graph_fixes.fix(model, Target(has_plugins=True))) == graphs.ops(model)


def test_the_operators_of_onnxruntimes_quantizer():
    text = """g (float[n, 4, 6, 6] x) => (float[n, 5, 4, 3] y, float[n, 4, 6, 3] dynamic,
        int32[n, 4, 6, 3] sums, float[n, 5, 4, 4] filtered) {
        q = QuantizeLinear(x, s, z)
        c = QLinearConv(q, s, z, kernel, each, zeros, t, z, bias)
        m = QLinearMatMul(c, t, z, narrow, s, z, u, z)
        y = DequantizeLinear(m, u, z)
        d, step, zero = DynamicQuantizeLinear(x)
        p = MatMulInteger(d, matrix, zero, columns) f = Cast<to=1>(p) dynamic = Mul(f, step)
        sums = MatMulInteger(q, matrix, z, columns)
        i = ConvInteger(q, kernel, z, z) filtered = Cast<to=1>(i) }"""
    shapes = {"kernel": (5, 4, 3, 3), "narrow": (4, 3), "matrix": (6, 3), "columns": (3,)}
    model = parse(
        text,
        **{name: integers(0, 255, *shape, dtype="u1") for name, shape in shapes.items()},
        **SCALES,
        u=np.array(0.77, "f4"),
        z=np.array(121, "u1"),
        each=steps(5),
        zeros=np.full(5, 130, "u1"),
        bias=integers(-999, 999, 5, dtype="i4"),
    )
    nothing = {"x": np.zeros((1, 4, 6, 6), "f4")}
    mended(quantized_operators, model, *IMAGES, nothing, n=(1, 3, 3))


def spelled_out(low, high, zero, groups):
    text = """g (float[n, 64] x) => (float[n, 32] y) {
        grouped = Reshape(levels, by_group) wide = Cast<to=1>(grouped) centred = Sub(wide, zero)
        scaled = Mul(centred, scale) rows = Reshape(scaled, whole) w = Transpose(rows)
        y = MatMul(x, w) }"""
    return parse(
        text,
        21,
        levels=integers(low, high, 32, 64, dtype="i1"),
        zero=np.full((32, groups, 1), zero, "f4"),
        scale=steps(32, groups, 1),
        by_group=np.array([32, groups, 64 // groups]),
        whole=np.array([32, 64]),
    )


@pytest.mark.parametrize(
    ("form", "stored"),
    [
        ((-127, 127, 0, 1), "int8"),
        ((-8, 7, 0, 2), "int4"),
        ((-8, 7, 3, 2), "int8"),
        ((-127, 127, 9, 1), "float32"),
    ],
)
def test_a_weight_that_is_dequantized_by_hand_stays_as_narrow_as_it_can(form, stored):
    feed = {"x": normal(3, 64)}
    result = mended(narrow_weights, spelled_out(*form), feed, refused=False, n=(1, 3, 3))
    assert weights_of(result) == {stored if form[-1] == 1 else "float32"}
    assert weights_of(graph_fixes.fix(spelled_out(*form), Target(has_plugins=True))) == {stored}
