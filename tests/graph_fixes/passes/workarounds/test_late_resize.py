import numpy as np
import pytest

from graph_fixes.passes.workarounds.late_resize import late_resize
from graphs import builds, normal, ops, parse, rewritten, run

RESIZES = [
    '<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(image, , whole)',
    '<mode = "linear">(image, , whole)',
    '<mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel">(image, , parts)',
    '<mode = "linear", coordinate_transformation_mode = "align_corners", axes = [-1]>'
    "(image, , , five)",
]


def resized(call, first="LSTM<hidden_size = 8>(x, w, w)"):
    text = f"""g (float[n, 2, 8] x) => (float[?, ?, ?, ?] y) {{
        steps = {first}
        image = Transpose<perm = [2, 1, 3, 0]>(steps)
        y = Resize{call}
    }}"""
    scales = {"whole": np.float32([1, 1, 1, 2]), "parts": np.float32([1, 1, 0.75, 1.5])}
    return parse(text, w=normal(1, 32, 8), one=np.int64([1]), five=np.int64([5]), **scales)


@pytest.mark.parametrize("call", RESIZES)
def test_it_gives_the_same_at_every_length(call):
    model = resized(call)
    result = rewritten(late_resize, model)
    assert "Resize" not in ops(result)
    for feed in ({"x": normal(length, 2, 8)} for length in range(1, 12)):
        np.testing.assert_allclose(*run(result, feed), *run(model, feed), atol=1e-5, strict=True)


def test_it_then_builds():
    assert builds(rewritten(late_resize, resized(RESIZES[0])), n=(1, 8, 64))


def test_with_no_loop_before_it_the_operator_stays():
    assert "Resize" in ops(rewritten(late_resize, resized(RESIZES[0], "Unsqueeze(x, one)")))
