import numpy as np
import onnxruntime
import pytest

from graph_fixes.passes.lower.narrow_types import narrow_types
from graphs import normal, ops, parse, run
from mending import integers, left_alone, mended


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "uint32"])
def test_arithmetic_wraps_as_in_the_narrow_type(dtype):
    if dtype == "uint32" and onnxruntime.__version__.startswith("1.30."):
        pytest.xfail("this onnxruntime takes the wrong Max of large int64 values")
    model = parse(f"""g ({dtype}[n,4] x, {dtype}[n,4] z) => ({dtype}[4,n] y, float[n,4] f) {{
        product = Mul(x, z)
        larger = Max(product, z)
        less = Sub(larger, x)
        y = Transpose(less)
        f = Cast<to=1>(product) }}""")
    span = np.iinfo(dtype).min, np.iinfo(dtype).max
    feeds = [
        {name: integers(*span, n, 4, dtype=dtype, seed=ord(name)) for name in "xz"} for n in (3, 1)
    ]

    def expected(x, z):
        return (np.maximum(x * z, z) - x).T, (x * z).astype(np.float32)

    mended(narrow_types, model, *feeds, expected=expected, refused=dtype != "int8", n=(1, 3, 5))


def test_a_cast_through_uint8_truncates_and_wraps():
    model = parse("g (int64[4] x) => (float[4] y) { small = Cast<to=2>(x) y = Cast<to=1>(small) }")
    mended(narrow_types, model, {"x": np.array([3, 256, -1, 2**40 + 5])})


def test_float64_is_computed_in_float32_and_its_lowest_value_stays_finite():
    model = parse(
        "g (double[3] x) => (double[3] y) { floored = Max(x, lowest) y = Abs(floored) }",
        lowest=np.array(np.finfo(np.float64).min),
    )
    result = mended(narrow_types, model, {"x": normal(3).astype(np.float64)}, refused=False)
    assert ops(result) == ["Cast", "Max", "Abs", "Cast"]
    assert np.isfinite(run(result, {"x": np.full(3, -np.inf)})[0]).all()


def test_quantized_tensors_are_left_alone():
    text = """g (float[3] x) => (float[3] y) <float s = {0.1}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"""
    assert left_alone(narrow_types, text)
