import json
import math

import model_code_patterns
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bridge
import size_models
from bridge.export import Request, export
from bridge.export.sides import explore
from bridge.signature import Signature
from bridge.verify.points import points
from models import HAS_GPU, Lambda, assert_matches, convert, moved
from size_models import graph_of, wrong_sizes

BATCH_SEQ = ({0: "batch", 1: "seq"},)
RANGES = {"batch": (1, 2, 3), "seq": (1, 8, 40)}


def inputs(batch, seq):
    return (torch.randn(batch, seq, 4),)


def right_everywhere(model, ranges=RANGES, make_inputs=inputs, axes=BATCH_SEQ):
    model = model if isinstance(model, nn.Module) else Lambda(model)
    example = make_inputs(**{name: span[1] for name, span in ranges.items()})
    with graph_of(model, example, axes, ranges) as (exported, graph, run):
        assert wrong_sizes(run, model, make_inputs, ranges) == []
    return exported, [node.op for node in graph.nodes()]


def right_as_an_engine(model, ranges, *lengths):
    """TensorRT computes sizes in a machine of its own, which takes fewer forms."""
    if HAS_GPU:
        sizes = {"dynamic_shapes": BATCH_SEQ, "profiles": ranges}
        engine = convert(model, inputs(2, 8), options={"verify": False, "buckets": False}, **sizes)
        for seq in lengths:
            assert_matches(engine, model, *inputs(2, seq))


def refusal(function, ranges=RANGES):
    model = function if isinstance(function, nn.Module) else Lambda(function)
    with pytest.raises(bridge.ExportError) as caught:
        export(model, Request(inputs(2, 8), None, BATCH_SEQ, ranges))
    return str(caught.value)


@pytest.mark.parametrize(
    "test", [lambda n: 20 // n > 3, lambda n: 20 % n > 1, lambda n: -20 // n < -3]
)
def test_a_condition_that_divides_by_a_size_is_right_where_that_is_zero(test):
    def model(x):
        rest = x.shape[1] - 7
        return x * 2 if rest > 0 and test(rest) else x + 1

    right_everywhere(model, {"batch": (2, 2, 2), "seq": (1, 8, 40)})


def test_interpolating_between_corners_to_a_single_entry():
    right_everywhere(
        lambda x: F.interpolate(x.mT, x.shape[1] // 2 + 1, mode="linear", align_corners=True)
    )


def test_a_band_of_sizes_is_listed_checked_and_right():
    def model(x):
        return x * 2 if 16 < x.shape[1] < 32 else x + 1

    engine = convert(model, inputs(2, 8), dynamic_shapes=BATCH_SEQ, profiles=RANGES)
    for seq in (16, 17, 31, 32) if HAS_GPU else range(1, 41):
        assert_matches(engine, model, *inputs(2, seq))
    line = model.__code__.co_firstlineno + 1
    assert any(
        "seq >= 17 and seq <= 31" in note and f"sides.py:{line}" in note
        for note in engine.report.notes
    )
    assert any(16 < check.sizes["seq"] < 32 for check in engine.report.checks)


def test_a_product_of_sizes():
    exported, _ = right_everywhere(lambda x: -x if x.shape[0] * x.shape[1] == 93 else x)
    assert {"batch": 3, "seq": 31} in points(exported)


def test_a_side_runs_where_its_reshape_and_its_index_are_invalid():
    def model(x):
        if x.shape[1] % 4 == 0 and x.shape[1] > 4:
            return x.reshape(x.shape[0], -1, 16)[:, 1:] * x[:, 6, :1, None]
        return x[:, :3].cumsum(1)

    right_everywhere(model)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.both, self.after = nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 5)

    def forward(self, x):
        h = self.before(x).relu()
        if x.shape[1] == 1:
            h = self.both(h.sin())
        elif x.shape[1] > 9:
            h = self.both(h[:, ::2]).softmax(1)
        return self.after(h).view(x.shape[0], -1).tanh()


def test_shared_work_and_weights_are_there_once():
    model = Blocks()
    exported, ops = right_everywhere(model)
    assert len(exported.sides) == 3
    assert (ops.count("Relu"), ops.count("Tanh"), "If" in ops) == (1, 1, False)
    assert ops.count("MatMul") <= 4
    tensors = exported.model.graph.tensors().values()
    stored = sum(t.values.size for t in tensors if hasattr(t, "values") and t.dtype == np.float32)
    assert stored == sum(weight.numel() for weight in model.parameters())
    relu = next(node for node in exported.model.nodes() if node.op == "Relu")
    assert relu.outputs[0].shape == ["batch", "seq", 64]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 4, batch_first=True),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    ],
    ids=["lstm", "encoder"],
)
def test_torchs_own_questions_about_layout_cost_no_trace(make, monkeypatch):
    monkeypatch.setattr(explore, "MOST_TRACES", 1)
    right_everywhere(make(), {"batch": (1, 2, 3), "seq": (1, 3, 5)})


def test_a_side_that_makes_the_same_calls_costs_nothing():
    def model(x):
        steps = torch.arange(x.shape[1])[None]
        if x.shape[0] != 1:
            steps = steps.expand(x.shape[0], -1)
        return x * steps[..., None]

    exported, ops = right_everywhere(model)
    assert not exported.sides
    assert "Where" not in ops


def test_a_branch_on_one_after_torch_asked_the_same():
    def model(x):
        y = x.transpose(0, 1).contiguous()
        return y * torch.tensor(3.0 if x.shape[0] == 1 else 2.0)

    right_everywhere(model)


def test_sizes_that_torch_assumes_without_a_guard():
    def model(x):
        tail = x[:, : -(x.shape[1] % 3)]
        return x + (2 if x.shape[1] == 0 else 1), x.new_full((1,), tail.shape[1] // 2), tail

    right_everywhere(model, {"batch": (2, 2, 2), "seq": (0, 8, 13)})


def test_a_loop_with_few_counts_and_a_size_that_is_returned():
    def model(x):
        for _ in range(x.shape[1] // 16):
            x = x * 2
        return x + 1 if x.shape[0] > 1 else x, x.shape[0]

    example = inputs(2, 8)
    with graph_of(Lambda(model), example, BATCH_SEQ, RANGES) as (exported, _, run):
        assert len(exported.sides) == 6
        for batch, seq in [(1, 15), (1, 32), (3, 16), (2, 40)]:
            expected, rows = model(*(x := inputs(batch, seq)))
            torch.testing.assert_close(run(*x), [expected, torch.tensor(rows)])


def test_a_size_that_one_side_freezes_is_refused_after_few_traces(monkeypatch):
    def model(x):
        return x if x.shape[1] < 4 else sum(x[:, :i].sum() for i in range(x.shape[1])) + x

    monkeypatch.setattr(explore, "MOST_TRACES", 4)
    assert "freezes seq" in refusal(model)


def test_sizes_that_must_be_equal_on_one_side_alone():
    right_everywhere(
        lambda x, y: x + y if x.shape[0] < 5 else x * y.sum(),
        {"a": (1, 3, 7), "b": (1, 3, 7)},
        lambda a, b: (torch.randn(a), torch.randn(b)),
        ({0: "a"}, {0: "b"}),
    )


def test_a_size_that_must_match_a_constant_is_frozen():
    assert "freezes seq=8" in refusal(lambda x: x + torch.ones(8, 4))


def test_a_squeeze_that_changes_the_rank_of_a_result_is_refused():
    message = refusal(lambda x: x[:, :1].expand(-1, abs(x.shape[1] - 20) + 1, -1).squeeze(1))
    assert "return different things" in message
    assert "batch 1 to 3, seq 1 to 19" in message
    assert "test_sides.py:" in message


def test_too_many_sides_are_refused_with_the_line_and_sizes_that_work(monkeypatch):
    def model(x):
        for step in range(4, 40, 4):
            x = x + 1 if x.shape[1] > step else x
        return x

    monkeypatch.setattr(explore, "MOST_TRACES", 3)
    message = refusal(model)
    assert "more than 3 sides" in message
    assert "x.shape[1] > step" in message
    assert "A profile within batch 1 to 3, seq 5 to" in message


def test_hundreds_of_sides_are_refused_after_two_traces(monkeypatch):
    def model(x):
        for bit in range(9):
            x = x + 1 if x.shape[1] // 2**bit % 2 else x
        return x

    traces, trace = [], explore.trace
    monkeypatch.setattr(explore, "trace", lambda *args: traces.append(args) or trace(*args))
    assert "more than 32 sides" in refusal(model, {**RANGES, "seq": (1, 8, 600)})
    assert len(traces) == 2


def test_a_side_that_cannot_be_exported_is_refused_with_sizes_that_work():
    message = refusal(lambda x: x if x.shape[1] < 30 or x.sum() > 0 else -x)
    assert "depends on its data" in message
    assert "seq 1 to 29" in message


def test_state_that_one_side_keeps_is_refused_with_that_side():
    class Rescaling(nn.Module):
        gain = 1.0

        def forward(self, x):
            if x.shape[1] >= 30:
                self.gain = 0.5
            return x * self.gain

    message = refusal(Rescaling())
    assert "forward changes" in message and "That is where seq >= 30." in message


def test_a_side_on_which_the_model_raises_is_a_call_error(tmp_path):
    def model(x):
        if x.shape[1] % 4:
            raise ValueError("no multiple of four")
        return x.reshape(x.shape[0], -1, 16)

    convert(
        model, inputs(2, 8), dynamic_shapes=BATCH_SEQ, profiles=RANGES, output_dir=tmp_path / "b"
    )
    for backend in ("onnxruntime", "tensorrt")[: 1 + HAS_GPU]:
        engine = bridge.load(tmp_path / "b", backend=backend)
        torch.testing.assert_close(engine(x := inputs(2, 36)[0]), model(x))
        with pytest.raises(bridge.CallError, match=r"seq=9.*sides.py:\d+.*no multiple of four"):
            engine(*inputs(2, 9))
    assert engine.profiles[0].ranges["seq"] == (4, 8, 40)
    assert all(check.sizes["seq"] % 4 == 0 for check in engine.report.checks)
    older = json.loads(json.dumps(engine.signature.to_json()))
    del older["rejections"]
    assert Signature.from_json(older).rejections == ()


def test_a_profile_whose_max_the_model_rejects_still_builds():
    def model(x):
        return F.pad(x.flatten(0, 1), (0, 0, 0, 64)).narrow(0, x.shape[0] * x.shape[1] * 2, 1) + x

    engine = convert(model, inputs(2, 8), dynamic_shapes=BATCH_SEQ, profiles=RANGES)
    assert_matches(engine, model, *inputs(3, 21))
    with pytest.raises(bridge.CallError, match="does not run at batch=2, seq=32"):
        engine(*inputs(2, 32))


class Positions(nn.Module):
    def __init__(self, find):
        super().__init__()
        self.table, self.find = nn.Embedding(32, 4), find

    def forward(self, x):
        return x + self.find(self.table, x)


@pytest.mark.parametrize(
    ("find", "longest"),
    [
        (lambda table, x: table(torch.arange(x.shape[1])), 32),
        (lambda table, x: table.weight[: x.shape[1]], 32),
        (lambda table, x: table.weight[torch.arange(x.shape[1]) + 2], 30),
        (lambda table, x: table((m := (x[..., 0] != 9).int()).cumsum(1) * m + 1), 30),
    ],
    ids=["looked up", "sliced", "shifted", "counted along a mask"],
)
def test_a_range_longer_than_the_position_table(find, longest):
    exported, _ = right_everywhere(Positions(find))
    assert exported.profiles[0].ranges["seq"] == (1, 8, longest)
    assert any(f"seq 1 to {longest}" in note for note in exported.notes)


def test_results_whose_sizes_depend_on_the_data():
    def model(x):
        kept = x[x > 0]
        return kept * 2 if x.shape[1] > 9 else x[x < 0], kept.sum()

    right_everywhere(model, {"batch": (2, 2, 2), "seq": (7, 8, 12)})


def test_a_branch_on_data_beside_one_on_sizes():
    def model(x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return y[:, 1:] if x.shape[1] > 9 else y

    right_everywhere(model, {"batch": (2, 2, 2), "seq": (7, 8, 12)})


def test_size_arithmetic_is_pythons():
    def model(x):
        n = x.shape[1]
        lengths = [
            -(-n // 8) * 8,
            (3 - n) % 7,
            n % -7 + 7,
            (n - 50) // -3 + 60,
            math.floor(n * 0.7),
            math.ceil(n * 0.1 * 3),
            int((n - 50) / 4) + 20,
            int(n * 1.1),
            round(n / 4),
            round(n * 0.35),
            int(math.sqrt(n)),
            math.ceil(n**1.5 / 100),
            (n & 3) + (1 << n % 4),
            int(n / len(x) * 0.7),
        ]
        padded = F.pad(x, (0, 0, 0, -(-n // 8) * 8 - n))
        return [x.new_ones(length) for length in lengths], padded / math.sqrt(n)

    exported, ops = right_everywhere(model, {"batch": (2, 2, 3), "seq": (4, 8, 400)})
    assert not exported.sides
    assert not {"Floor", "Ceil", "Round"} & set(ops)
    # From 231 on one length is negative, and PyTorch raises.
    right_as_an_engine(model, {"batch": (2, 2, 3), "seq": (4, 8, 400)}, 4, 90, 170, 230)


def test_resizing_at_every_length():
    def model(x):
        line, image = x.transpose(1, 2), x[:, None]
        return [
            F.interpolate(line, size=224),
            F.interpolate(line, size=46, mode="nearest-exact"),
            F.interpolate(x, size=x.shape[1] * 3 + 2),
            F.interpolate(line, scale_factor=41),
            *(F.interpolate(line, scale_factor=f) for f in (0.7, 1.05, 3)),
            *(F.interpolate(line, scale_factor=f, mode="linear") for f in (0.7, 1.05, 0.5)),
            F.interpolate(line, scale_factor=0.7, mode="linear", align_corners=True),
            F.interpolate(image, scale_factor=(2.03, 1.05)),
            F.interpolate(image, scale_factor=(0.7, 1.5), mode="bicubic"),
            F.interpolate(image, scale_factor=0.7, mode="bilinear", antialias=True),
            F.interpolate(image, scale_factor=0.7, mode="bilinear", recompute_scale_factor=True),
        ]

    right_everywhere(model, {"batch": (1, 1, 1), "seq": (4, 8, 300)})
    right_as_an_engine(model, {"batch": (2, 2, 2), "seq": (4, 8, 300)}, 4, 90, 300)


def test_a_shape_that_the_graph_gets_wrong_between_the_checked_sizes_is_refused(monkeypatch):
    monkeypatch.setattr("bridge.export.arithmetic.set_aside", lambda *_: {})
    message = refusal(lambda x: x.new_ones(-(-x.shape[1] // 8)))
    assert "wrong shape at batch=1, seq=1" in message
    assert "new_ones" in message


@pytest.mark.parametrize(
    "name", ["attention_kind_chosen_by_length", "position_table_resized_by_factor"]
)
def test_model_code(name):
    case = getattr(model_code_patterns, name)()
    example = case.inputs(**case.points()[0])
    engine = convert(case.model, example, dynamic_shapes=case.axes, profiles=case.ranges)
    ranges = {**case.ranges, "batch": (2, 2, 2)}
    for sizes in case.points():
        assert_matches(engine, case.model, *case.inputs(**sizes))
    assert HAS_GPU or wrong_sizes(engine, case.model, case.inputs, ranges) == []


@pytest.mark.parametrize("seed", [3, 8, 11])
def test_random_models_at_every_size(seed):
    model, source, ranges = size_models.random_model(seed)
    # On a GPU each size costs a compile.
    ranges["seq"] = (*ranges["seq"][:2], 24 if HAS_GPU else ranges["seq"][2])
    example = size_models.inputs(2, ranges["seq"][1])
    engine = convert(model, example, dynamic_shapes=size_models.AXES, profiles=ranges)

    def run(*tensors):
        return engine(*moved(tensors))

    tolerance = 1e-2 if HAS_GPU else 2e-4
    assert wrong_sizes(run, model, size_models.inputs, ranges, tolerance) == [], source
