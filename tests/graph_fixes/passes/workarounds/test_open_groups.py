import numpy as np
import pytest
import torch
from torch import nn

from graph_fixes.passes.workarounds.open_groups import open_groups
from graphs import normal, ops, parse, rewritten, run
from models import assert_matches, convert


def group_norm(source):
    text = f"""g (float[n, 4, 3, 3] x) => (float[n, 2, 18] y) {{
        {source}
        groups = Reshape(image, shape)
        y = InstanceNormalization<epsilon = 0.1>(groups, scale, bias)
    }}"""
    weights = {"w": normal(4, 4, 1, 1), "scale": normal(2), "bias": normal(2, seed=1)}
    return parse(text, shape=np.int64([0, 2, -1]), **weights)


@pytest.mark.parametrize("source", ["image = Relu(x)", "image = MatMul(x, x)"])
def test_it_gives_the_same(source):
    model, feed = group_norm(source), {"x": normal(2, 4, 3, 3) + 5}
    result = rewritten(open_groups, model)

    assert "InstanceNormalization" not in ops(result)
    np.testing.assert_allclose(*run(result, feed), *run(model, feed), atol=1e-5, strict=True)


def test_after_a_convolution_the_operator_stays():
    model = group_norm("c = Conv(x, w) image = Add(c, x)")
    assert "InstanceNormalization" in ops(rewritten(open_groups, model))


@pytest.mark.gpu
def test_an_engine_loads_where_the_pass_misses_one():
    model, image = nn.GroupNorm(32, 320), torch.randn(2, 320, 16, 16)
    engine = convert(model, (image,), options={"skip_passes": ["open_groups"]})
    assert_matches(engine, model, image)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_engine_that_begins_with_one_loads(precision):
    model = nn.Sequential(nn.GroupNorm(32, 320), nn.SiLU(), nn.Conv2d(320, 8, 1))
    image = torch.randn(2, 320, 16, 16)
    assert_matches(convert(model, (image,), precision=precision), model, image)
