import numpy as np

from graph_fixes.passes.lower.open_clip import open_clip
from graphs import parse
from mending import left_alone, mended

BOUNDS = "<float low = {-1}, float high = {1}>"


def test_infinity_stays_and_the_upper_bound_wins():
    model = parse(f"""g (float[4] x) => (float[4] y, float[4] z) {BOUNDS} {{
        y = Clip(x, low)
        z = Clip(x, high, low) }}""")
    feed = {"x": np.array([np.inf, -np.inf, 0, 3], np.float32)}
    mended(open_clip, model, feed, expected=lambda x: [x.clip(-1), x.clip(1, -1)], refused=False)


def test_an_activation_is_left_alone():
    assert left_alone(
        open_clip, f"g (float[4] x) => (float[4] y) {BOUNDS} {{ y = Clip(x, low, high) }}"
    )
