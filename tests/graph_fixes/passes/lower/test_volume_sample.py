import pytest

from graph_fixes.passes.lower.volume_sample import volume_sample
from graphs import normal, parse
from mending import left_alone, mended


@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    [
        ("linear", "zeros", 0),
        ("linear", "reflection", 0),
        ("linear", "reflection", 1),
        ("nearest", "border", 1),
    ],
)
def test_points_inside_and_outside(mode, padding, corners):
    model = parse(
        f"""g (float[n,2,d,4,5] x, float[n,2,3,4,3] grid) => (float[n,2,2,3,4] y) {{
        y = GridSample<mode="{mode}", padding_mode="{padding}",
            align_corners={corners}>(x, grid) }}""",
        opset=20,
    )
    feeds = [
        {"x": normal(n, 2, d, 4, 5), "grid": normal(n, 2, 3, 4, 3)} for n, d in ((2, 3), (1, 6))
    ]
    # Later releases build it.
    mended(volume_sample, model, *feeds, refused=False, n=(1, 2, 3), d=(2, 3, 6))


def test_an_image_is_left_alone():
    text = "g (float[1,1,4,4] x, float[1,2,2,2] g) => (float[1,1,2,2] y) { y = GridSample(x, g) }"
    assert left_alone(volume_sample, text, 20)
