"""Size arithmetic that passes through tensors with no axes, or through ratios of sizes."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bridge.export.scaled_sizes import scaled
from graph_fixes import formulas, spans
from models import assert_matches, runnable


def trimmed(x):
    exact = torch.as_tensor(160 * x.shape[0] / 441)
    return x[: torch.ceil(exact).long()], x[: exact.long()]


def test_a_length_is_rounded_as_float32_rounds_it():
    lengths = torch.arange(1, 10**6)
    floats = (160 * lengths.double() / 441).float()
    up, down = floats.ceil() != -(-160 * lengths // 441), floats.floor() != 160 * lengths // 441
    sizes = {"dynamic_shapes": ({0: "n"},), "profiles": {"n": (1, 50, 10**6)}}
    with runnable(trimmed, (torch.randn(50),), **sizes) as engine:
        assert not any(output.trims for output in engine.signature.outputs)
        for odd in (lengths[up], lengths[down]):
            for n in (1, 441, 442, *odd[:: len(odd) // 6], *odd[:: len(odd) // 6] + 1):
                assert_matches(engine, trimmed, torch.randn(n))


class Frames(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("hop", torch.tensor(4))

    def forward(self, x):
        count = torch.ceil((len(x) - 6 + self.hop) / self.hop + 1).to(torch.int64)
        extra = max(count * self.hop - len(x), self.hop - 1)
        return F.pad(x, (self.hop // 2, extra)) * (2 if count > self.hop else 1)


class Cursor(nn.Module):
    """Its buffer is state, and so no number that tracing may rely on."""

    def __init__(self):
        super().__init__()
        self.register_buffer("place", torch.tensor(1))

    def forward(self, x):
        y = torch.arange(200, device=x.device)[self.place] + x
        self.place += len(x) % 3
        return y


@pytest.mark.parametrize("make", [Frames, Cursor])
def test_a_buffer_that_holds_a_size_is_right_at_every_length(make):
    model, sizes = make(), {"dynamic_shapes": ({0: "n"},), "profiles": {"n": (1, 5, 30)}}
    with runnable(model, (torch.randn(5),), **sizes) as engine:
        for n in range(1, 31):
            assert_matches(engine, model, torch.randn(n))


@pytest.mark.parametrize(
    "text",
    ["int(h * min(800 / min(h, w), 1333 / max(h, w)))", "int(h * (1 / w))", "int(w / h * h)"],
)
def test_integers_give_what_float64_does_at_every_size(text):
    tree, ranges = formulas.parse(text), {"h": (1, 700), "w": (1, 700)}
    same = scaled(tree, ranges)
    assert not formulas.has_floats(same)
    assert spans.find(("ne", same, tree), ranges) is None


def letterboxed(image):
    scale = min(64 / min(image.shape[2:]), 96 / max(image.shape[2:]))
    image = F.interpolate(image, scale_factor=scale, mode="bilinear", recompute_scale_factor=True)
    height, width = image.shape[2:]
    padded = image.new_zeros(1, 2, *(int(math.ceil(n / 8.0) * 8.0) for n in (height, width)))
    padded[..., :height, :width] = image
    features = F.avg_pool2d(padded, 4)
    stride = 2 ** float(torch.tensor(height / features.shape[2]).log2().round())
    return image, F.max_pool2d(F.avg_pool2d(features, 2), 1, 2) * stride


def test_an_image_that_is_scaled_by_its_sides_is_right_with_one_side():
    axes, ranges = {2: "h", 3: "w"}, {"h": (40, 50, 110), "w": (40, 60, 110)}
    example = (torch.rand(1, 2, 50, 60),)
    with runnable(letterboxed, example, dynamic_shapes=(axes,), profiles=ranges) as engine:
        assert not engine.signature.deciding_sizes
        assert int(49 * (64 / 49)) == 63
        for shape in [(49, 49), (49, 60), (98, 103), (110, 40), (64, 96)]:
            assert_matches(engine, letterboxed, torch.rand(1, 2, *shape))


def test_poolings_that_round_up_have_no_sides():
    model = nn.Sequential(*(nn.MaxPool2d(3, 2, ceil_mode=True) for _ in range(3)))
    sizes = {"dynamic_shapes": ({2: "h", 3: "w"},), "profiles": dict.fromkeys("hw", (30, 40, 50))}
    with runnable(model, (torch.randn(1, 1, 40, 40),), **sizes) as engine:
        for side in range(30, 51):
            assert_matches(engine, model, torch.randn(1, 1, side, 80 - side))
