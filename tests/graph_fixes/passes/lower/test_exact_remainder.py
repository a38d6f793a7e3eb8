import numpy as np

import graphs
from graph_fixes import Target
from graph_fixes.passes.lower.exact_remainder import exact_remainder
from graphs import parse

TEXT = "g (float[n] a, float[n] b) => (float[n] y) { y = Mod<fmod=1>(a, b) }"


def test_it_is_exact_at_every_magnitude():
    random = np.random.default_rng(0)
    a, b = random.standard_normal((2, 20_000)) * 10.0 ** random.integers(-25, 38, (2, 20_000))
    edges = np.array([0, 1, -1, 0.1, 3, 2**24, 2**24 - 1, 3.4e38, np.inf, -np.inf, np.nan])
    grids = np.meshgrid(edges, edges)
    a, b = (np.append(*parts).astype(np.float32) for parts in zip((a, b), grids, strict=True))
    model = graphs.rewritten(exact_remainder, parse(TEXT))
    assert "Log" in graphs.ops(model)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(graphs.run(model, {"a": a, "b": b})[0], np.fmod(a, b))
    assert graphs.builds(model, n=(1, 8, 64))


def test_a_power_of_two_and_a_size_are_left_alone():
    text = """g (float[n] a) => (float[n] y, float[1] z) <float two = {2}, float odd = {1.5}> {
        y = Mod<fmod=1>(a, two)
        s = Shape(a) f = Cast<to=1>(s) z = Mod<fmod=1>(f, odd) }"""
    model = graphs.rewritten(exact_remainder, parse(text), Target({"n": (1, 9)}))
    assert "Log" not in graphs.ops(model)
