"""PyTorch's quantized models."""

import model_code_patterns
import pytest
import torch
from torch import nn
from torch.ao import quantization

import bridge
from models import assert_matches, convert, convert_case

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
BATCH = {"dynamic_shapes": ({0: "batch"},), "profiles": {"batch": (1, 4, 16)}}


class Head(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x).relu()


def is_in_floats(engine):
    return any("same quantized values in floats" in note for note in engine.report.notes)


def test_a_fake_quantized_convolution_runs_in_floats_and_says_so():
    case = model_code_patterns.fake_quantised_convolution()
    engine = convert_case(case, options={"buckets": False})

    assert is_in_floats(engine)
    for sizes in case.points():
        assert_matches(engine, case.model, *case.inputs(**sizes))


def test_a_network_from_quantization_aware_training():
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(128, 16)
    model = nn.Sequential(quantization.QuantStub(), *layers)
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model = quantization.prepare_qat(model)
    model(torch.randn(64, 3, 8, 8))
    model.apply(quantization.disable_observer).eval()
    x = torch.randn(4, 3, 8, 8)
    engine = convert(model, (x,), **BATCH)

    assert any("tip its rounding" in note for note in engine.report.notes)
    assert [each.count for each in engine.report.passes if each.name == "level_products"] == [3]
    assert_matches(engine, model, x, tolerance=1e-4)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: quantization.quantize_dynamic(Head(nn.Linear(4, 4))), "packed for a CPU"),
        (lambda: Head(quantization.FakeQuantize()), "disable_observer"),
    ],
)
def test_what_cannot_be_traced_is_refused_at_the_line_that_calls_it(make, why):
    with pytest.raises(bridge.ExportError, match=why) as caught:
        convert(make(), (torch.randn(4, 4),))
    assert caught.value.places[0].origin.text == "return self.layer(x).relu()"


@pytest.mark.parametrize(("kind", "share"), [("int8", 0.35), ("int4", None), ("float8", None)])
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_torchaos_weights_stay_narrow_or_the_report_says_so(kind, share, precision, tmp_path):
    ao = pytest.importorskip("torchao.quantization")
    configs = {
        "int8": ao.Int8WeightOnlyConfig(),
        "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(64)),
        "float8": ao.Float8WeightOnlyConfig(),
    }
    model, x = Head(nn.Linear(1024, 1024)).eval(), torch.randn(4, 1024)
    ao.quantize_(model, configs[kind])
    engine = convert(model, (x,), **BATCH, precision=precision, output_dir=tmp_path)

    assert_matches(engine, model, x)
    assert is_in_floats(engine) == (share is None)
    for name in ("model.plan", "model.onnx.data") if share else ():
        assert (tmp_path / name).stat().st_size < share * 4 * 1024**2
