from graph_fixes.passes.lower.exact_sums import exact_sums
from graphs import parse
from mending import integers, left_alone, mended


def test_every_bit_is_kept_and_overflow_wraps():
    model = parse("""g (int64[n,9] x) => (int64[n] y) <int64[1] axis = {1}> {
        y = ReduceSum<keepdims=0>(x, axis) }""")
    feeds = ({"x": integers(-(2**bits), 2**bits, 4, 9)} for bits in (5, 56, 62))
    mended(exact_sums, model, *feeds, expected=lambda x: [x.sum(1)], refused=False, n=(1, 4, 5))


def test_a_count_is_left_alone():
    text = "g (bool[3] x) => (int64[1] y) { c = Cast<to=7>(x) y = ReduceSum(c) }"
    assert left_alone(exact_sums, text)
