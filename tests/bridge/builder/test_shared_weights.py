import numpy as np
import onnx
import pytest
import torch
from torch import nn

import graph_fixes
from bridge.builder.buckets.graph import bucket_graph
from bridge.builder.buckets.weights import weights_as_inputs
from bridge.fix import target_for
from bridge.options import Options
from bridge.runtime.weights import laid_out
from graphs import run
from models import convert


@pytest.fixture(scope="module")
def converted():
    model = nn.Sequential(nn.Linear(128, 131), nn.ReLU(), nn.Linear(131, 136, bias=False))
    settings = {"dynamic_shapes": ({1: "seq"},), "profiles": {"seq": (1, 1, 3)}}
    return model, convert(model, (torch.randn(1, 2, 128),), **settings, precision="fp16")


def in_bucket(engine, x, folder, **sizes):
    """The result, the weights as they are stored, and the shapes that the plan takes them in."""
    file, target = engine.path / "model.onnx", target_for(engine.profiles, Options())
    box = {name: (size, size) for name, size in sizes.items()}
    graph, _ = bucket_graph(graph_fixes.load(file), box, target, ())
    stored = weights_as_inputs(graph, file).stored
    shapes = {tensor.name: tensor.shape for tensor in graph.graph.inputs if tensor.name in stored}
    feed = {
        name: laid_out(engine.path, stored[name]).view(np.float16).reshape(shape)
        for name, shape in shapes.items()
    }
    graph_fixes.save(graph, own := folder / "bucket.onnx")
    [actual] = run(onnx.load(own), {graph.graph.inputs[0].name: x.numpy(), **feed})
    return actual, stored, list(shapes.values())


def test_weights_that_are_laid_out_as_inputs_give_the_same(converted, tmp_path):
    (model, engine), shared = converted, {}
    for tokens, spares in [(1, [5, 0]), (3, [0, 0])]:
        x = torch.randn(1, tokens, 128)
        actual, stored, _ = in_bucket(engine, x, tmp_path, seq=tokens)

        np.testing.assert_allclose(actual, model(x).detach(), atol=5e-3)
        assert [w.spare for w in sorted(stored.values(), key=lambda w: w.shape)] == spares
        assert all(shared.setdefault(name, weight) == weight for name, weight in stored.items())


def test_a_step_of_few_rows_takes_its_weights_in_parts(tmp_path):
    model = nn.Sequential(nn.Linear(384, 768), nn.Tanh(), nn.Linear(768, 61))
    settings = {"dynamic_shapes": ({0: "batch"},), "profiles": {"batch": (1, 1, 16)}}
    engine = convert(model, (torch.randn(2, 1, 384),), **settings, precision="fp16")
    for batch, parts in [(1, [[2], [4]]), (8, [[2], [4]]), (16, [[], []])]:
        x = torch.randn(batch, 1, 384)
        actual, _, shapes = in_bucket(engine, x, tmp_path, batch=batch)

        np.testing.assert_allclose(actual, model(x).detach(), atol=5e-3)
        assert [shape[:-2] for shape in shapes] == parts


@pytest.mark.gpu
def test_plans_that_take_weights_in_parts_pass_their_checks():
    model = nn.Sequential(nn.Linear(768, 2304), nn.Tanh(), nn.Linear(2304, 61))
    engine = convert(
        model,
        (torch.randn(2, 1, 768),),
        dynamic_shapes=({0: "batch"},),
        profiles={"batch": (1, 1, 16)},
        precision="fp16",
        options={"buckets": {"batch": [1, 8]}},
    )
    assert [each.steps for each in engine.report.buckets] == [[1, 8, 16]], engine.report
