import numpy as np
import pytest
import torch

import bridge
from bridge.export import Request, export
from bridge.verify import Verifier, metrics
from graph_fixes import rule
from models import HAS_GPU, convert

SEQ = {"dynamic_shapes": ({0: "seq"},), "profiles": {"seq": (1, 4, 64)}}


@rule("Tanh")
def planted(node, edit):
    return edit.op("Softsign", node.inputs[0])


def test_a_wrong_pass_is_named_with_the_line_it_rewrote(tmp_path):
    def model(x):
        return torch.tanh(x) + 1

    options = {"extra_passes": [planted]}
    with pytest.raises(bridge.VerificationError, match="The pass planted") as caught:
        convert(model, (torch.randn(4),), **SEQ, options=options, output_dir=tmp_path / "bundle")

    assert caught.value.stage == "pass planted"
    assert "torch.tanh(x) + 1" in str(caught.value)
    assert not (tmp_path / "bundle").exists()


def test_a_model_that_magnifies_rounding_is_told_so():
    layer = torch.nn.Linear(64, 64)

    def model(x):
        for _ in range(14):
            x = torch.sin(6 * layer(x))
        return x

    with pytest.raises(bridge.VerificationError, match="magnifies rounding"):
        convert(model, (torch.randn(4, 64),))


def test_listed_sizes_are_checked_in_place_of_the_profiles():
    def checked(*sizes):
        options = {"check_sizes": [{"seq": size} for size in sizes]}
        report = convert(lambda x: x + 1, (torch.randn(4),), **SEQ, options=options).report
        return {check.sizes["seq"] for check in report.checks}

    assert checked(9, 64) == {4, 9, 64}
    with pytest.raises(bridge.ProfileError, match="no profile holds"):
        checked(65)


def test_inputs_that_the_model_rejects_are_not_run_until_make_inputs_gives_valid_ones():
    def model(x, index):
        return x[index]

    example = torch.randn(4), torch.tensor([3])
    settings = {**SEQ, "dynamic_shapes": {"x": {0: "seq"}}}
    report = convert(model, example, **settings).report
    statuses = {
        check.sizes["seq"]: check.status for check in report.checks if check.stage == "graph"
    }
    assert statuses == {4: "passed", 1: "not run", 64: "passed", 31: "passed"}
    assert "make_inputs" in str(report)

    def make_inputs(seq):
        return torch.randn(seq), torch.tensor([seq - 1])

    report = convert(model, example, make_inputs=make_inputs, **settings).report
    assert {check.status for check in report.checks if check.stage == "graph"} == {"passed"}
    assert {c.status for c in report.checks if c.stage == "engine"} == {
        "passed" if HAS_GPU else "not run"
    }


class Picking(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0].argmax(-1)


@pytest.mark.parametrize("layer", [torch.nn.RNN, torch.nn.GRU, torch.nn.LSTM])
def test_a_pick_after_any_recurrent_layer_may_tip(layer):
    exported = export(Picking(layer(4, 8)), Request((torch.randn(5, 2, 4),)))
    assert Verifier(exported, None, None).tolerance("fp32").ties == 3e-3


def assigned(cache, places, keys):
    cache = cache.clone()
    cache[places] = keys
    return cache


@pytest.mark.parametrize(
    ("model", "status"),
    [
        (assigned, "not run"),
        (lambda cache, places, keys: cache.index_copy(0, places, keys), "not run"),
        (lambda cache, places, keys: cache.scatter(0, places, keys), "not run"),
        (lambda cache, places, keys: assigned(cache, places, keys[0]), "passed"),
        (lambda cache, places, keys: cache.index_put((places,), keys, True), "passed"),
    ],
)
def test_tiled_indices_that_leave_a_write_undefined_are_not_run(model, status):
    example = torch.randn(64), torch.tensor([5, 1, 9, 3]), torch.randn(4)
    settings = {**SEQ, "dynamic_shapes": (None, {0: "seq"}, {0: "seq"})}
    checks = convert(model, example, **settings).report.checks
    statuses = {check.sizes["seq"]: check.status for check in checks if check.stage == "graph"}
    assert statuses == {4: "passed", 1: "passed", 64: status, 31: status}


def test_sorted_integers_stay_sorted_at_other_sizes():
    seen = []

    def model(offsets, lengths):
        if type(offsets) is torch.Tensor:
            seen.append((offsets.tolist(), lengths.tolist()))
        return offsets + lengths

    example = torch.tensor([0, 2, 7, 9]), torch.tensor([8, 8, 3, 1])
    convert(model, example, **{**SEQ, "dynamic_shapes": ({0: "seq"},) * 2})
    assert max(len(offsets) for offsets, _ in seen) == 64
    assert all(up == sorted(up) and down == sorted(down)[::-1] for up, down in seen)


@pytest.mark.parametrize(
    ("actual", "expected", "is_right"),
    [
        ([1.0, 1e-4], [1.0, 0.0], True),
        ([1.01, 0.0], [1.0, 0.0], False),
        ([2e-3, 2e-3], [1e-3, 1e-3], False),
        ([np.nan, np.inf], [np.nan, np.inf], True),
        ([np.nan, 1.0], [0.0, 1.0], False),
        ([-np.inf], [np.inf], False),
        ([-3e38, -3e38, 1.5], [-3e38, -3e38, 1.0], False),
        ([2**60 + 1], [2**60], False),
        ([[1.0]], [1.0], False),
    ],
)
def test_what_counts_as_right(actual, expected, is_right):
    found = metrics.difference(np.array(actual), np.array(expected), metrics.GRAPH_TOLERANCE)
    assert (not found.problem) == is_right
