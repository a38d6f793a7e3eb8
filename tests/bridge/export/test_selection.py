"""Branches on sizes that only pick numbers, as TensorFlow's "same" padding has them."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bridge
from models import Lambda, assert_matches, convert
from size_models import graph_of, wrong_sizes

AXES, RANGES = ({2: "seq"},), {"seq": (1, 40, 140)}


def by_statement(size, kernel, stride):
    if size % stride == 0:  # noqa: SIM108
        pad = max(kernel - stride, 0)
    else:
        pad = max(kernel - size % stride, 0)
    return pad


def by_expression(size, kernel, stride):
    return kernel - (size % stride if size % stride else stride)


def by_cases(size, kernel, stride):
    pad, rest = 0, size % stride
    if not rest or size < 3:
        pad += kernel
    elif 1 <= rest < 2 and size > 9:
        spare, _ = divmod(kernel, 2)
        pad = kernel + spare
    else:
        pad = kernel - 1
    return pad


def by_rounding(size, kernel, stride):
    return max((math.ceil(size / stride) - 1) * stride + kernel - size, 0)


class Strided(nn.Module):
    def __init__(self, padding, layers=((3, 2), (5, 2), (4, 3), (3, 2), (3, 2), (3, 2))):
        super().__init__()
        self.padding = padding
        self.layers = nn.ModuleList(nn.Conv1d(2, 2, *layer, bias=False) for layer in layers)

    def forward(self, x):
        for layer in self.layers:
            pad = self.padding(x.shape[2], layer.kernel_size[0], layer.stride[0])
            x = layer(F.pad(x, (pad // 2, pad - pad // 2))) * 2
        return x


def inputs(seq):
    return (torch.randn(1, 2, seq),)


def right_everywhere(model, ranges=RANGES):
    with graph_of(model, inputs(40), AXES, ranges) as (exported, graph, run):
        assert wrong_sizes(run, model, inputs, ranges) == []
    return exported, graph


@pytest.mark.parametrize("padding", [by_statement, by_expression, by_rounding])
def test_same_padding_makes_no_sides_and_no_long_formula(padding):
    exported, graph = right_everywhere(Strided(padding))
    assert exported.sides == []
    assert str(graph.graph.outputs[0].shape[2]).count("seq") == 1


def test_cases_with_and_or_not_and_variables_of_one_side():
    exported, _ = right_everywhere(Strided(by_cases, [(3, 2), (4, 3), (3, 2)]))
    assert exported.sides == []


def test_a_branch_that_picks_more_than_numbers_keeps_its_sides():
    def model(x):
        n, shape = x.shape[2], (0, 0)
        y = x + 1 if n > 100 else x - 1
        scale = 0.5 if n > 110 else 2
        if n > 120:
            shape = (1, 2, 3)
        count = 100 // (n - 7) if n > 7 else 3
        first = 1 if n > 20 else shape[-1]
        return y * scale + len(shape) + count + first

    exported, _ = right_everywhere(Lambda(model))
    assert len(exported.sides) == 5


def test_a_side_that_raises_still_raises_where_it_is_taken():
    def model(x):
        n, widths = x.shape[2], (1, 2)
        for bound in (10, 20, 30, 130):
            width = widths[bound // 100 * 2] if n > bound else widths[1]
            x = x + width
        return x

    engine = convert(Lambda(model), inputs(40), dynamic_shapes=AXES, profiles=RANGES)
    for seq in (5, 25, 130):
        assert_matches(engine, model, *inputs(seq))
    with pytest.raises(bridge.CallError):
        engine(*inputs(131))


def test_a_picked_number_that_python_needs_whole_makes_sides():
    def model(x):
        for bound in (10, 20, 30, 50):
            repeats = 2 if x.shape[2] > bound else 1
            x = F.avg_pool1d(x, [1, 3][repeats - 1], 1, repeats - 1)
        return x

    exported, _ = right_everywhere(Lambda(model))
    assert len(exported.sides) == 5


def test_an_image_network_with_same_padding_as_an_engine():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Conv2d(4, 4, 3, 2, bias=False) for _ in range(4))

        def forward(self, x):
            for layer in self.layers:
                down, across = (by_statement(size, 3, 2) for size in x.shape[2:])
                pads = across // 2, across - across // 2, down // 2, down - down // 2
                x = layer(F.pad(x, pads)).relu() * 3
            return x

    model, span = Network(), (17, 48, 96)
    engine = convert(
        model,
        (torch.randn(1, 4, 48, 48),),
        dynamic_shapes=({2: "height", 3: "width"},),
        profiles={"height": span, "width": span},
    )
    for size in ((17, 96), (45, 54), (83, 31)):
        assert_matches(engine, model, torch.randn(1, 4, *size))


def resized(x, skip):
    if x.shape != skip.shape:
        x = F.interpolate(x, size=skip.shape[2:], mode="linear")
    return x + skip


def padded(x, skip):
    if x.shape[2:] != skip.shape[2:]:
        lack = skip.size(2) - x.size(2)
        x = F.pad(x, [lack // 2, lack - lack // 2], value=1.0)
    return x + skip


def cropped(x, skip):
    if x.shape[-1] > skip.shape[-1]:
        x = x[..., : skip.shape[-1]].contiguous()
    return x + skip


def cropped_by_one(x, skip):
    if skip.shape[2] % 2:
        x = x[:, :, :-1]
    return x + skip


def written_into(x, skip):
    before = x
    if skip.shape[2] % 2:
        x = F.pad(x, (0, -1))
    x += skip
    return x + before[..., :1]


def more_than_cropped(x, skip):
    if skip.shape[2] % 2:
        x = x[..., 1:]
        skip = skip * 2
    return x + skip


class UNet(nn.Module):
    def __init__(self, join, depth):
        super().__init__()
        self.join, self.depth = join, depth
        self.down, self.up = nn.Conv1d(2, 2, 3, 2, 1), nn.ConvTranspose1d(2, 2, 2, 2)

    def forward(self, x):
        skips = []
        for _ in range(self.depth):
            skips.append(x)
            x = self.down(x)
        for skip in reversed(skips):
            x = self.join(self.up(x), skip)
        return x


@pytest.mark.parametrize("join", [resized, padded, cropped, cropped_by_one])
def test_fitting_a_tensor_to_its_skip_makes_no_sides(join):
    exported, _ = right_everywhere(UNet(join, 4))
    assert exported.sides == []


@pytest.mark.parametrize("join", [written_into, more_than_cropped])
def test_a_branch_that_does_more_than_fit_keeps_its_sides(join):
    exported, _ = right_everywhere(UNet(join, 3), {"seq": (36, 40, 41)})
    assert len(exported.sides) == 6
