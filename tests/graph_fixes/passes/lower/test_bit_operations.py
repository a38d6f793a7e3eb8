import numpy as np
import pytest

from graph_fixes.passes.lower.bit_operations import bit_operations
from graphs import parse
from mending import integers, left_alone, mended


def whole_range(dtype, n, seed):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, 0], dtype)
    return np.concatenate([edges, integers(limits.min, limits.max, n - 3, dtype=dtype, seed=seed)])


@pytest.mark.parametrize("dtype", ["int64", "int32", "int16", "uint8"])
def test_logic_is_exact_over_the_whole_range(dtype):
    outputs = ", ".join(f"{dtype}[n] {name}" for name in "abcde")
    model = parse(f"""g ({dtype}[n] x, {dtype}[n] z) => ({outputs}) <{dtype} low = {{15}}> {{
        a = BitwiseAnd(x, z)
        b = BitwiseOr(x, z)
        c = BitwiseXor(x, z)
        d = BitwiseNot(x)
        e = BitwiseAnd(x, low) }}""")
    feeds = [
        {"x": whole_range(dtype, n, 0), "z": whole_range(dtype, n, 1)[::-1].copy()} for n in (3, 50)
    ]
    mended(bit_operations, model, *feeds, n=(3, 9, 50))


@pytest.mark.parametrize("dtype", ["uint64", "uint32", "uint8"])
def test_shifts_by_every_amount(dtype):
    width = 8 * np.dtype(dtype).itemsize
    model = parse(f"""g ({dtype}[{width}] x, {dtype}[{width}] by)
        => ({dtype}[{width}] a, {dtype}[{width}] b) {{
        a = BitShift<direction="LEFT">(x, by)
        b = BitShift<direction="RIGHT">(x, by) }}""")
    mended(
        bit_operations,
        model,
        {"x": whole_range(dtype, width, 0), "by": np.arange(width, dtype=dtype)},
    )


def test_logic_on_booleans_is_left_alone():
    assert left_alone(bit_operations, "g (bool[3] a, bool[3] b) => (bool[3] y) { y = And(a, b) }")
