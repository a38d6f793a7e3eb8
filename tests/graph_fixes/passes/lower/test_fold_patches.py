import pytest

from graph_fixes.passes.lower.fold_patches import fold_patches
from graphs import normal, parse
from mending import left_alone, mended


@pytest.mark.parametrize(
    ("attributes", "count"), [("pads=[1,1,1,1], strides=[2,2]", 24), ("dilations=[2,1]", 36)]
)
def test_overlapping_patches_are_summed(attributes, count):
    model = parse(f"""g (float[n,12,{count}] x) => (float[n,2,8,10] y)
        <int64[2] image = {{8, 10}}, int64[2] patch = {{3, 2}}> {{
        y = Col2Im<{attributes}>(x, image, patch) }}""")
    mended(fold_patches, model, *({"x": normal(n, 12, count)} for n in (2, 1)), n=(1, 2, 3))


def test_a_patch_size_from_an_input_is_left_alone():
    text = """g (float[1,4,4] x, int64[2] patch) => (float[1,1,3,3] y) <int64[2] image = {3, 3}> {
        y = Col2Im(x, image, patch) }"""
    assert left_alone(fold_patches, text)
