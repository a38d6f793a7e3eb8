"""Models and calls as users bring them."""

import collections
import copy
import dataclasses

import onnx
import pytest
import torch
from torch import nn

import bridge
from bridge.export import Request, export
from models import Lambda, assert_matches, convert, moved

BATCH = {"dynamic_shapes": ({0: "batch"},), "profiles": {"batch": (1, 2, 6)}}
Pair = collections.namedtuple("Pair", "low high")


def exported(model, *args, kwargs=None, dynamic_shapes=None, profiles=None):
    model = model if isinstance(model, nn.Module | torch.export.ExportedProgram) else Lambda(model)
    return export(model, Request(args, kwargs, dynamic_shapes, profiles))


def test_training_mode_an_example_of_size_one_and_the_model_left_as_it_was():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    model[0].eval()
    before = copy.deepcopy(model.state_dict())
    engine = convert(model, (torch.randn(1, 4),), **BATCH)

    assert [module.training for module in model.modules()] == [True, False, True, True]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert "training mode" in str(engine.report)
    assert_matches(engine, model.eval(), torch.randn(5, 4))


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    parts: dict


def nested(pair, extras, unused, *, scale=1.0, mask=None):
    pair.low.add_(1)
    total = (pair.low + pair.high) * extras["gain"][0] * scale
    return Result(
        total, {"same": pair.high, "rows": total.shape[0], "top": total.max(1), "none": None}
    )


def test_nested_and_keyword_arguments_and_results():
    def call(n):
        pair = Pair(torch.randn(n, 3), torch.randn(n, 3))
        return pair, {"gain": [torch.randn(3)]}, torch.zeros(2)

    shapes = {"pair": ({0: "n"}, {0: "n"})}
    engine = convert(
        nested, call(2), {"scale": 2.0}, dynamic_shapes=shapes, profiles={"n": (1, 2, 5)}
    )
    graph = onnx.load(engine.path / "model.onnx").graph
    assert [value.name for value in graph.input] == [
        "pair_low",
        "pair_high",
        "extras_gain_0",
        "unused",
    ]
    assert [value.name for value in graph.output][:2] == ["total", "parts_same"]

    pair, extras, unused = moved(call(4))
    low = pair.low.clone()
    result = engine(pair, unused=unused, extras=extras, scale=2.0, mask=None)
    assert torch.equal(pair.low, low)
    expected = nested(pair, extras, unused, scale=2.0)
    torch.testing.assert_close(result.total, expected.total)
    torch.testing.assert_close(result.parts["top"].indices, expected.parts["top"].indices)
    assert (result.parts["rows"], result.parts["none"]) == (4, None)
    with pytest.raises(bridge.CallError, match="scale is 1.0, but the engine was built with 2.0"):
        engine(pair, extras, unused)


def last_rows(x, count):
    return x[-count.shape[0] :] if x.dim() else x


torch.fx.wrap("last_rows")


class Variadic(nn.Module):
    def forward(self, *features):
        return last_rows(features[0], features[1]) * features[1]


@pytest.mark.parametrize("grouped", [False, True])
def test_an_fx_module_with_star_args_and_a_wrapped_helper(grouped):
    traced, axes = torch.fx.symbolic_trace(Variadic()), ({0: "n"}, {0: "n"})
    example = torch.randn(3, 2), torch.randn(3, 2)
    engine = convert(
        traced, example, dynamic_shapes=(axes,) if grouped else axes, profiles={"n": (1, 3, 5)}
    )
    assert_matches(engine, traced, torch.randn(5, 2), torch.randn(5, 2))


def test_a_half_precision_model_keeps_its_types():
    for dtype, name in [(torch.float16, "fp16"), (torch.bfloat16, "bf16")]:
        model = nn.Linear(8, 8).to(dtype)
        engine = convert(model, (torch.randn(2, 8, dtype=dtype),), **BATCH)
        assert engine.report.precision == name
        assert_matches(engine, model, torch.randn(3, 8, dtype=dtype), tolerance=3e-2)


def test_bounds_on_marks_and_dims_are_a_profile():
    x = torch.randn(3, 4)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=9)
    assert exported(nn.ReLU(), x).profiles[0].ranges == {"input_0": (2, 3, 9)}

    rows = torch.export.Dim("rows", max=7)
    both = exported(
        lambda a, b: torch.cat((a, b)),
        x.clone(),
        torch.randn(6, 4),
        dynamic_shapes=({0: rows}, {0: 2 * rows}),
    )
    assert both.profiles[0].ranges == {"rows": (1, 3, 7)}
    assert both.signature.inputs[1].shape == ("2 * rows", 4)


def test_a_program_a_pt2_file_and_an_onnx_file(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.Tanh()).eval(), torch.randn(2, 4)
    shapes = ({0: torch.export.Dim("batch", max=6)},)
    program = torch.export.export(model, (x,), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")

    first = convert(program, profiles=BATCH["profiles"])
    second = convert(tmp_path / "model.pt2")
    third = convert(str(first.path / "model.onnx"), profiles=BATCH["profiles"])
    for engine in (first, second, third):
        assert_matches(engine, model, torch.randn(6, 4))
    assert third.report.reference == "the original ONNX graph"


def test_a_size_that_is_a_sum_of_others():
    def step(past, new, mask):
        return torch.cat((past, new)) * mask

    shapes = ({0: "past"}, {0: "seq"}, {0: "past+seq"})
    example = torch.randn(3), torch.randn(2), torch.randn(5)
    engine = convert(
        step, example, dynamic_shapes=shapes, profiles={"past": (0, 3, 8), "seq": (1, 2, 4)}
    )

    assert_matches(engine, step, torch.randn(0), torch.randn(4), torch.randn(4))
    with pytest.raises(bridge.CallError, match=r"mask has size 6 on axis 0.*past \+ seq = 5"):
        engine(*example[:2], torch.randn(6))


def test_a_script_module_is_refused():
    with pytest.raises(bridge.ExportError, match="ScriptModule"):
        exported(torch.jit.script(nn.ReLU()), torch.randn(2))


def test_a_frozen_size_is_refused_at_its_line():
    def loop(x):
        return sum(x[:row].sum() for row in range(x.shape[0]))

    with pytest.raises(
        bridge.ExportError, match=r"(?s)freezes batch.*test_forms.py:\d+.*range\(x.shape"
    ):
        exported(loop, torch.randn(3, 2), **BATCH | {"profiles": {"batch": (1, 2, 60)}})


def test_a_size_that_the_model_treats_specially_is_traced_elsewhere():
    def resize(x):
        return x if x.shape[-1] == 8 else nn.functional.interpolate(x, size=8)

    shapes = {"dynamic_shapes": ({2: "width"},), "profiles": {"width": (4, 8, 16)}}
    assert_matches(
        convert(resize, (torch.randn(1, 2, 8),), **shapes), resize, torch.randn(1, 2, 16)
    )


def test_a_model_that_keeps_state_is_unchanged_and_cached_with_that_state():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            return x + self.calls.add_(1)

    model = Counter()
    x = torch.zeros(2)
    for start, is_cached in [(0, False), (0, True), (5, False)]:
        model.calls.fill_(start)
        engine = convert(model, (x,), options={"cache": True})
        assert model.calls.item() == start
        assert any("From the cache" in note for note in engine.report.notes) == is_cached
        assert [engine(x)[0].item() for _ in range(2)] == [start + 1, start + 2]
