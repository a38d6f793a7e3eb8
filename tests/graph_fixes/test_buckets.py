import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bucket_models import AXES, ENDINGS, LAYERS, Step, inputs, warped
from graph_fixes.padded.buckets import NotPaddedError
from padding import assert_padding_changes_nothing, fixed_graph

RANGES = {"batch": (1, 2, 3), "seq": (1, 5, 9)}
BOX = {"batch": (1, 3), "seq": (1, 7)}


class Each(nn.ModuleList):
    """Several models in one export."""

    def forward(self, x):
        return [model(x) for model in self]


def padded(*models, box=BOX, skipped=()):
    graph = fixed_graph(Each(models), inputs(2, 5), AXES, RANGES)
    return assert_padding_changes_nothing(*graph, box, inputs, skipped)


def ops(model):
    return [node.op for node in model.graph.nodes]


@pytest.mark.parametrize("names", [list(LAYERS)[start::6] for start in range(6)], ids=", ".join)
def test_padding_changes_no_layer(names):
    padded(*(LAYERS[name]() for name in names))


@pytest.mark.parametrize(
    "box", [BOX, {"batch": (1, 1), "seq": (1, 9)}, {"batch": (1, 3), "seq": (5, 5)}]
)
def test_padding_changes_no_ending(box):
    padded(*map(Step, ENDINGS.values()), box=box)


def test_independent_rows_cost_nothing():
    graph = padded(nn.Sequential(LAYERS["rows"](), LAYERS["layer norm"](), nn.GELU()))
    assert not {"Gather", "Where"} & set(ops(graph)) and len(graph.graph.inputs) == 1


def test_causal_attention_needs_no_mask():
    [attention] = (n for n in padded(LAYERS["causal"]()).graph.nodes if n.op == "Attention")
    assert attention.attrs["is_causal"] and len(attention.inputs) == 3


def test_nothing_comes_between_a_softmax_and_its_product():
    graph = padded(LAYERS["spelled attention"](), skipped=["small_products"]).graph
    [softmax] = (node for node in graph.nodes if node.op == "Softmax")
    assert [reader.op for reader in softmax.outputs[0].outputs] == ["MatMul"]


def test_an_image_network():
    block = [nn.Conv2d(3, 8, 5, 2, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 8, 1)]
    block += [nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, padding=1), nn.Upsample(scale_factor=2)]
    features = nn.Sequential(*block)
    segmenter = Step(lambda f, x: F.interpolate(f(x), x.shape[2:], mode="bilinear"), features)
    model = Each([features, nn.Sequential(features, nn.AdaptiveAvgPool2d(1)), segmenter])

    def image(height, width):
        return (torch.randn(2, 3, height, width),)

    ranges = {"height": (5, 9, 20), "width": (5, 11, 20)}
    graph = fixed_graph(model, image(9, 11), ({2: "height", 3: "width"},), ranges)
    assert_padding_changes_nothing(*graph, {"height": (5, 12), "width": (5, 14)}, image)


def test_an_operator_with_no_rule_is_named_with_its_line():
    with pytest.raises(NotPaddedError, match="GridSample") as refusal:
        padded(Step(warped))
    assert "grid_sample" in refusal.value.origin.text
