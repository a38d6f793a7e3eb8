import pytest

from graph_fixes.passes.lower.nearest_resize import nearest_resize
from graphs import normal, parse
from mending import left_alone, mended


def resized(inputs, coordinates="asymmetric", rounding="floor"):
    return f"""g (float[1,2,n,6] x) => (float[1,2,h,w] y)
        <int64[4] size = {{1, 2, 8, 4}}, float[4] odd = {{1, 1, 1.5, 0.5}},
        float[4] two = {{1, 1, 2, 2}}> {{
        y = Resize<coordinate_transformation_mode="{coordinates}",
            nearest_mode="{rounding}">({inputs}) }}"""


@pytest.mark.parametrize(
    "form",
    [
        ("x, , , size",),
        ("x, , odd",),
        ("x, , , size", "half_pixel", "round_prefer_floor"),
        ("x, , odd", "pytorch_half_pixel", "round_prefer_ceil"),
        ("x, , , size", "align_corners", "ceil"),
    ],
)
def test_growing_one_axis_and_shrinking_another(form):
    feeds = [{"x": normal(1, 2, n, 6)} for n in (5, 2, 11)]
    mended(nearest_resize, parse(resized(*form)), *feeds, refused=False, n=(2, 5, 11))


def test_a_whole_factor_is_left_alone():
    assert left_alone(nearest_resize, resized("x, , two"))
