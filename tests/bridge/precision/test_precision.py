import onnx
import pytest
import torch
from torch import nn

import bridge
import graph_fixes
from bridge import precision
from bridge.export import Request, export
from bridge.report import Report
from bridge.verify import Verifier
from bridge.verify.graph_runner import running
from graph_fixes import Target
from models import HAS_GPU, Lambda, assert_matches, convert


class Block(nn.Module):
    """As in T5: a norm by hand, a feed-forward past 65504, and a mask of finfo.min."""

    def __init__(self):
        super().__init__()
        self.first, self.up, self.down = nn.Linear(32, 32), nn.Linear(32, 64), nn.Linear(64, 32)
        self.up.weight.data *= 300
        self.down.weight.data *= 3000

    def forward(self, x, mask):
        x = self.first(x)
        scores = x @ x.transpose(1, 2) + (1 - mask[:, None]) * torch.finfo(torch.float32).min
        x = scores.softmax(-1) @ x
        x = x + self.down(self.up(x).relu())
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def kept_text(engine):
    return "\n".join(node.line.text for node in engine.report.kept_float32)


def weight_types(engine):
    graph = onnx.load(engine.path / "model.onnx").graph
    return {tuple(each.dims): each.data_type for each in graph.initializer if len(each.dims) == 2}


def test_just_the_nodes_that_need_it_stay_in_float32():
    model, x = Block(), torch.randn(2, 6, 32)
    engine = convert(model, (x, torch.ones(2, 6)), precision="fp16")

    half, full = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    assert weight_types(engine) == {(32, 32): half, (32, 64): half, (64, 32): full}
    for text in ("finfo", "self.down", "rsqrt"):
        assert text in kept_text(engine)
    # The example masked nothing; a row that is masked whole must still be right.
    assert_matches(engine, model, x, torch.tensor([[1.0] * 3 + [0] * 3, [0] * 6]), tolerance=3e-2)


def test_a_module_that_the_model_keeps_in_float32_may_exceed_a_tame_example():
    class Stream(nn.Module):
        _keep_in_fp32_modules = ["wo"]

        def __init__(self):
            super().__init__()
            self.wi, self.wo, self.last = nn.Linear(8, 16), nn.Linear(16, 8), nn.Linear(8, 4)
            self.wo.weight.data *= 1000

        def forward(self, x):
            x = x + self.wo(self.wi(x).relu())
            x = x + x.tanh()
            return self.last(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True)))

    model, x = Stream(), torch.randn(4, 8)
    engine = convert(model, (x,), precision="fp16")
    half, full = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    assert weight_types(engine) == {(16, 8): half, (8, 16): full, (4, 8): half}
    large, graph = 1000 * x, graph_fixes.load(engine.path / "model.onnx")
    assert model.wo(model.wi(large).relu()).abs().max() > 65504
    with running(graph, engine.signature, engine.profiles) as run:
        actual = torch.from_numpy(run([large.numpy()])[0])
    torch.testing.assert_close(actual, model(large).detach(), atol=1e-2, rtol=0)


def test_a_plain_conversion_that_overflows_is_caught_without_a_gpu():
    exported = export(Lambda(lambda x: x * 1000 / 1000), Request((torch.full((4,), 100.0),)))
    verifier, report = Verifier(exported, None, None), Report("overflow", precision="fp16")
    verifier.check_graph(exported.model, exported.signature, Target(), [], report)
    plain = precision.converted(exported.model, "fp16")

    with pytest.raises(bridge.VerificationError, match="NaN or infinity") as caught:
        verifier.check_precision(plain, exported.signature, verifier.tolerance("fp16"), report)
    assert caught.value.stage == "precision"


class Cancelling(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, x):
        wave = torch.sin(x * 900)
        return self.linear(wave)


@pytest.mark.parametrize("name", ["fp16", "bf16"])
def test_lost_digits_are_found_by_the_error_at_the_output(name):
    engine = convert(Cancelling(), (torch.randn(16, 32),), precision=name)
    assert engine.report.precision == name
    assert set(kept_text(engine).splitlines()) == {"wave = torch.sin(x * 900)"}


def test_an_overflow_at_the_largest_size_alone():
    def model(x):
        return x.sum(0) / x.shape[0]

    shapes = {"dynamic_shapes": ({0: "n"},), "profiles": {"n": (1, 2, 4000)}}
    engine = convert(model, (torch.rand(2, 4) + 50,), precision="fp16", **shapes)
    assert_matches(engine, model, torch.rand(4000, 4) + 50)


def test_positions_are_not_counted_in_half_precision():
    def model(x):
        return x + torch.sin(torch.arange(x.shape[0]).float())

    engine = convert(model, (torch.randn(5000),), precision="fp16")
    assert not engine.report.kept_float32
    assert_matches(engine, model, torch.randn(5000))


def test_auto_and_a_tolerance_of_ones_own():
    model, x = nn.Linear(32, 32), torch.randn(16, 32)
    report = convert(model, (x,), precision="auto").report
    assert "Precisions timed" in str(report) if HAS_GPU else report.precision == "fp16"

    strict = {"tolerance": bridge.Tolerance(rtol=1e-5)}
    if not HAS_GPU:  # On a GPU, TF32 itself is further off than this.
        assert convert(model, (x,), precision="auto", options=strict).report.precision == "fp32"


def test_fp32_widens_a_half_model_and_keeps_its_types():
    model, x = nn.Linear(8, 8).half(), torch.randn(2, 8).half()
    engine = convert(model, (x,), precision="fp32")
    assert weight_types(engine) == {(8, 8): onnx.TensorProto.FLOAT}
    assert_matches(engine, model, x)


class Tied(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.table, self.head = nn.Embedding(5000, 64), nn.Linear(64, 5000, bias=False)
        self.table.weight.data *= scale
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids).tanh())


def stored_tables(engine):
    graph = onnx.load(engine.path / "model.onnx").graph
    return sorted(each.data_type for each in graph.initializer if 5000 in each.dims)


@pytest.mark.parametrize(
    ("name", "stored"), [("fp16", onnx.TensorProto.FLOAT16), ("bf16", onnx.TensorProto.BFLOAT16)]
)
def test_a_tied_weight_is_stored_once(name, stored):
    model, ids = Tied(), torch.randint(5000, (2, 6))
    engine = convert(model, (ids,), precision=name)

    assert stored_tables(engine) == [stored]
    assert_matches(engine, model, ids, tolerance=0.2)


def test_a_tied_weight_keeps_float32_for_a_layer_that_needs_it():
    engine = convert(Tied(scale=1000), (torch.randint(5000, (2, 6)),), precision="fp16")

    assert "self.head" in kept_text(engine)
    assert stored_tables(engine) == [onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16]
