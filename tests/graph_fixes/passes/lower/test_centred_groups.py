import numpy as np

from graph_fixes.passes.lower.centred_groups import centred_groups
from graphs import normal, parse
from mending import mended


def test_values_far_from_zero():
    scale, bias = normal(6), normal(6, seed=1)
    text = """g (float[n,6,h,5] x) => (float[n,6,h,5] y) {
        y = GroupNormalization<num_groups=2, epsilon=0.01>(x, scale, bias) }"""

    def expected(x):
        groups = x.astype(np.float64).reshape(len(x), 2, -1)
        centred = groups - groups.mean(-1, keepdims=True)
        y = (centred / np.sqrt(groups.var(-1, keepdims=True) + 0.01)).reshape(x.shape)
        return [(y * scale[:, None, None] + bias[:, None, None]).astype(np.float32)]

    model = parse(text, 21, scale=scale, bias=bias)
    feeds = {"x": normal(2, 6, 3, 5) + 2000}, {"x": normal(1, 6, 1, 5)}
    ranges = {"n": (1, 2, 3), "h": (1, 3, 4)}
    mended(
        centred_groups, model, *feeds, expected=expected, refused=False, tolerance=2e-3, **ranges
    )
