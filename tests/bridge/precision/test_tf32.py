import numpy as np
import pytest
import torch
from torch import nn

import bridge
import graphs
from bridge.export import Request, export
from bridge.fix import fix
from bridge.pipeline.rounding import Rounding
from bridge.verify import Verifier, metrics
from graph_fixes import PASSES
from models import assert_matches, convert


@pytest.mark.parametrize(("offset", "split"), [(0, 0), (100, 1)])
def test_only_the_product_that_matters_is_split_and_the_tolerance_stays(tmp_path, offset, split):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64))
    # A large part that all outputs share, and that the norm then takes out.
    model[0].weight.data = torch.randn(64, 64) + offset
    engine = convert(model, (torch.randn(64, 64),), output_dir=tmp_path)

    assert len(engine.report.kept_float32) == split
    assert bridge.bundle.Manifest.read(tmp_path).tolerance == metrics.TOLERANCES["fp32"]
    assert_matches(engine, model, torch.randn(64, 64))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.lstm = nn.Conv1d(32, 32, 3), nn.LSTM(32, 32, batch_first=True)

    def forward(self, x):
        heads = self.lstm(self.conv(x).mT)[0].unflatten(2, (2, 16)).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(heads * 9, heads * 9, heads)


def test_a_tolerance_of_float32s_own_size_is_met():
    model, tight = Mixed(), bridge.Tolerance(rtol=3e-5, atol=1e-7)
    engine = convert(
        model,
        (torch.randn(2, 32, 9),),
        dynamic_shapes=({2: "seq"},),
        profiles={"seq": (4, 9, 16)},
        options={"tolerance": tight},
    )
    assert {node.op for node in engine.report.kept_float32} == {"Conv", "LSTM", "MatMul"}
    assert_matches(engine, model, torch.randn(2, 32, 13), tolerance=1e-5)


def test_products_ahead_of_a_predicted_length_are_split_though_the_case_does_not_show_it():
    text = """g (float[8, 8] x) => (int64[?] steps, float[8, 8] y)
        <int64 zero = {0}, int64 one = {1}> {
        durations = MatMul(x, w) whole = Ceil(durations) total = ReduceSum<keepdims=0>(whole)
        length = Cast<to=7>(total) steps = Range(zero, length, one) y = MatMul(w, x) }"""
    model = graphs.parse(text, w=np.full((8, 8), 0.3, "f4"))
    exported = export(model, Request((np.ones((8, 8), "f4"),)))
    fixed, verifier = fix(exported, PASSES, bridge.Options()), Verifier(exported, None, None)
    verifier.gather_valid_cases()
    rounding = Rounding(fixed, verifier, verifier.cases[0], verifier.tolerance("fp32"))

    assert [fixed.model.origins[name].line for name in rounding.products_that_matter()] == [1]
