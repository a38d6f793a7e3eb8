"""Suppression, RoiAlign and deformable convolution, against onnxruntime's own operators."""

import itertools

import numpy as np
import onnx.reference
import pytest

import graph_fixes
import graphs
from graph_fixes.passes.lower.bounded_sizes import bounded_sizes
from graph_fixes.passes.lower.deform_conv import deform_conv
from graph_fixes.passes.lower.roi_align import roi_align
from graphs import normal, parse
from mending import assert_close, integers, mended
from models import HAS_GPU

# With a GPU, the builder aborts the process on an operator that needs a plugin.
ASKS_BUILDER = not HAS_GPU


def boxes(*shape, extent=100, seed=0):
    random = np.random.default_rng(seed)
    corners = random.random((*shape, 2), np.float32) * extent
    sides = (0.05 + 0.4 * random.random((*shape, 2), np.float32)) * extent
    return np.concatenate([corners, corners + sides], -1)


def chain(count):
    """Each box overlaps the next alone, so each one's fate hangs on all before it."""
    left = np.arange(count, dtype=np.float32)[:, None] * [1, 0, 1, 0]
    return (left + [0, 0, 4, 4]).astype(np.float32)[None]


def suppression(shape="1, 1", settings="most, overlap", attributes="", then="y = Identity(kept)"):
    return parse(f"""g (float[{shape[0]}, n, 4] b, float[{shape}, n] s) => (int64[?, ?] y)
        <int64[1] most = {{{2**63 - 1}}}, int64[1] few = {{7}}, float[1] overlap = {{0.5}},
         float[1] sure = {{0.2}}, int64[1] zero = {{0}}> {{
        kept = NonMaxSuppression{attributes}(b, s, {settings})
        {then}
    }}""")


def test_suppression_is_exact_on_crowds_chains_ties_and_no_boxes():
    grid = integers(0, 6, 1, 300, 4).astype(np.float32)  # Swapped corners, and overlaps of 1/2.
    feeds = [
        {"b": boxes(1, 40), "s": normal(1, 1, 40)},
        {"b": boxes(1, 2500, extent=1000), "s": normal(1, 1, 2500)},
        {"b": chain(60), "s": -np.arange(60, dtype=np.float32)[None, None]},
        {"b": grid, "s": integers(0, 3, 1, 1, 300).astype(np.float32)},
        {"b": boxes(1, 2), "s": np.array([[[-np.inf, np.inf]]], np.float32)},
        {"b": boxes(1, 0), "s": normal(1, 1, 0)},
    ]
    mended(bounded_sizes, suppression(), *feeds, n=(0, 40, 2500))


def test_suppression_by_image_and_class_with_a_limit_a_threshold_and_centres():
    model = suppression("k, 3", "few, overlap, sure", "<center_point_box=1>")
    feeds = [{"b": boxes(k, n), "s": normal(k, 3, n)} for k, n in ((2, 50), (1, 3), (3, 200))]
    feeds.append({"b": boxes(2, 9), "s": np.zeros((2, 3, 9), np.float32)})
    mended(bounded_sizes, model, *feeds, k=(1, 2, 3), n=(1, 50, 200))


def test_suppression_with_a_limit_and_a_threshold_that_are_inputs():
    model = parse("""g (float[1, 30, 4] b, float[1, 2, 30] s, int64[1] most, float[1] overlap)
        => (int64[?, 3] y) { y = NonMaxSuppression(b, s, most, overlap) }""")
    feeds = [
        {"b": boxes(1, 30), "s": normal(1, 2, 30), "most": np.array([most]), "overlap": overlap}
        for most, overlap in zip((3, 0, 99), np.float32([[0.1], [0.5], [0]]), strict=True)
    ]
    mended(bounded_sizes, model, *feeds)


@pytest.mark.parametrize(
    ("then", "room"),
    [
        ("y = Slice(kept, zero, few)", 7),
        ("y = Slice(kept, few, most)", 90),
        ("head = Slice(kept, zero, few) y = Concat<axis=0>(head, kept)", 90),
    ],
)
def test_suppression_stops_once_it_has_all_that_is_read(then, room):
    model = suppression(then=then)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 90
    model.graph.input[1].type.tensor_type.shape.dim[2].dim_value = 90
    result = graphs.fixed(model, {"b": boxes(1, 90), "s": normal(1, 1, 90)})

    [loop] = [node for node in graph_fixes.load(result).graph.nodes if node.op == "Loop"]
    assert loop.inputs[3].shape[2] - (loop.inputs[2].shape[2] - 90) == room


def regions(mode, ratio, coordinates):
    return f"""{mode}_{ratio}_{coordinates} = RoiAlign<mode="{mode}", sampling_ratio={ratio},
        coordinate_transformation_mode="{coordinates}", output_height=3, output_width=2,
        spatial_scale=0.5>(x, b, i)"""


def region_feed(k, h, w, n):
    """Boxes inside, across the edges, far larger than the image, tiny and empty."""
    odd = np.float32([[-90, -70, 131, 97], [3, 3, 3.2, 3.1], [4, 4, 4, 4], [-9, 2, -5, 7]])
    found = np.concatenate([boxes(n, extent=2 * max(h, w)) - 3, odd])[:n]
    found[-min(n // 2, 4) or n :] = odd[: n // 2]
    return {"x": normal(k, 3, h, w), "b": found, "i": integers(0, k - 1, n)}


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_in_every_mode(mode):
    forms = list(itertools.product([mode], (0, 2), ("half_pixel", "output_half_pixel")))
    outputs = ", ".join(f"float[n, 3, 3, 2] {'_'.join(map(str, form))}" for form in forms)
    model = parse(f"""g (float[k, 3, h, w] x, float[n, 4] b, int64[n] i) => ({outputs}) {{
        {" ".join(regions(*form) for form in forms)} }}""")
    feeds = [region_feed(*sizes) for sizes in ((2, 9, 14, 30), (1, 1, 2, 9), (3, 20, 5, 1))]
    mended(
        roi_align,
        model,
        *feeds,
        refused=ASKS_BUILDER,
        k=(1, 2, 3),
        h=(1, 9, 20),
        w=(1, 14, 14),
        n=(1, 30, 30),
    )


def test_deformable_convolution_with_every_attribute():
    model = parse(
        """g (float[k, 6, h, 9] x, float[k, 36, r, 6] offset, float[k, 18, r, 6] mask)
        => (float[k, 4, r, 6] y) {
        y = DeformConv<group=2, offset_group=3, strides=[2, 1], dilations=[1, 2],
            pads=[1, 0, 2, 1]>(x, w, offset, bias, mask) }""",
        19,
        w=normal(4, 3, 2, 3),
        bias=normal(4),
    )
    feeds = [
        {"x": normal(k, 6, h, 9), "offset": 2 * normal(k, 36, r, 6), "mask": normal(k, 18, r, 6)}
        for k, h, r in ((2, 5, 4), (1, 2, 2))
    ]
    oracle = onnx.reference.ReferenceEvaluator(model)
    ranges = {"k": (1, 2, 2), "h": (2, 5, 5), "r": (2, 4, 4)}
    mended(
        deform_conv,
        model,
        *feeds,
        refused=ASKS_BUILDER,
        expected=lambda **feed: oracle.run(None, feed),
        **ranges,
    )


def test_deformable_convolution_of_a_volume_by_whole_steps_is_a_shifted_convolution():
    weights = {"w": normal(2, 3, 2, 1, 2)}
    deformed = parse(
        """g (float[1, 3, 4, 3, 5] x, float[1, 12, 3, 3, 4] offset) => (float[1, 2, 3, 3, 4] y) {
        y = DeformConv(x, w, offset) }""",
        19,
        **weights,
    )
    plain = parse("g (float[1, 3, 4, 3, 5] x) => (float[] y) { y = Conv(x, w) }", **weights)
    x, offset = normal(1, 3, 4, 3, 5), np.zeros((1, 12, 3, 3, 4), np.float32)
    offset[:, 1::3] = 1
    shifted = np.pad(x[:, :, :, 1:], [(0, 0)] * 3 + [(0, 1), (0, 0)])

    actual = graphs.run(graphs.fixed(deformed), {"x": x, "offset": offset})
    assert_close(actual, graphs.run(plain, {"x": shifted}), 1e-5)
