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
from bridge.runtime.buckets import laid_out
from graphs import run
from models import convert


@pytest.fixture(scope="module")
def converted():
    model = nn.Sequential(nn.Linear(128, 131), nn.ReLU(), nn.Linear(131, 136, bias=False))
    settings = {"dynamic_shapes": ({1: "seq"},), "profiles": {"seq": (1, 1, 3)}}
    return model, convert(model, (torch.randn(1, 2, 128),), **settings, precision="fp16")


@pytest.mark.parametrize(("tokens", "spares"), [(1, [5, 0]), (3, [0, 0])])
def test_weights_that_are_laid_out_as_inputs_give_the_same(converted, tokens, spares, tmp_path):
    model, engine = converted
    file, target = engine.path / "model.onnx", target_for(engine.profiles, Options())
    graph, _ = bucket_graph(graph_fixes.load(file), {"seq": (tokens, tokens)}, target, ())
    stored = weights_as_inputs(graph, file).stored
    assert [weight.spare for weight in stored.values()] == spares

    x = torch.randn(1, tokens, 128)
    feed = {name: laid_out(engine.path, weight).view(np.float16) for name, weight in stored.items()}
    graph_fixes.save(graph, own := tmp_path / "bucket.onnx")
    [actual] = run(onnx.load(own), {graph.graph.inputs[0].name: x.numpy(), **feed})
    np.testing.assert_allclose(actual, model(x).detach(), atol=5e-3)
