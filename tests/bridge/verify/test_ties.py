import numpy as np
import pytest
import torch

import bridge
from bridge.export import Request, export
from bridge.verify import Verifier
from bridge.verify.cases import Case, judge, set_typical_magnitudes
from bridge.verify.ties import NearTies, _Evidence
from graph_fixes import rule
from models import convert

ROWS = 200


class Router(torch.nn.Module):
    """The input's columns are the scores."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mix", torch.eye(8))
        self.experts = torch.nn.Embedding(8, 4)

    def forward(self, x):
        scores = x @ self.mix
        return scores.argmax(-1), self.experts(scores.topk(1).indices[:, 0]), torch.tanh(scores)


def scores():
    """Column 2 wins by far, but in the first half of the rows column 6 all but ties with it."""
    x = torch.rand(ROWS, 8)
    x[:, 2] = 3
    x[: ROWS // 2, 6] = 3 - 1e-5
    return x


@pytest.fixture(scope="module")
def status():
    model, x = Router(), scores()
    exported = export(model, Request((x,)))
    names = [spec.name for spec in exported.signature.outputs]
    outputs = exported.reference(exported.example)
    case = Case({}, exported.example, dict(zip(names, outputs, strict=True)))
    set_typical_magnitudes([case])
    ties = NearTies(lambda: exported.model, exported.signature, exported.profiles)
    default = Verifier(exported, None, None).tolerance("fp32")

    def judged(output, rows, column, tolerance=default):
        result = [array.copy() for array in outputs]
        result[output][rows] = (column, model.experts.weight[column].detach(), 9)[output]
        return judge("engine", case, result, tolerance, ties).check.status

    return judged


@pytest.mark.parametrize("output", [0, 1], ids=["position", "what it selects"])
def test_only_the_other_side_of_a_near_tie_is_excused(status, output):
    assert status(output, slice(ROWS // 2), 6) == "passed"
    assert status(output, -1, 6) == "failed"


def test_a_near_tie_excuses_no_third_position_and_no_other_output(status):
    assert status(0, 0, 5) == "failed"
    assert status(2, 0, 0) == "failed"


def test_a_tolerance_of_ones_own_keeps_its_meaning(status):
    assert status(0, 0, 6, bridge.Tolerance(1e-2)) == "failed"
    assert status(0, -1, 5, bridge.Tolerance(1e-2, outliers=0.05)) == "passed"


@rule("Tanh")
def one_row_wrong(node, edit):
    shift = np.zeros((ROWS, 1), np.float32)
    shift[0] = 5
    return edit.op(
        "Add", edit.op("Mul", edit.op("Sigmoid", edit.op("Mul", *node.inputs, 2)), 2), shift - 1
    )


def test_an_argmax_does_not_hide_a_wrong_pass():
    options = {"extra_passes": [one_row_wrong]}
    with pytest.raises(bridge.VerificationError, match="one_row_wrong"):
        convert(Router(), (scores(),), precision="fp16", options=options)


def test_ties_that_half_precision_tips_pass_in_the_bundle_too(tmp_path):
    x = scores()
    x[: ROWS // 2, 6] = 3 + 1e-5
    engine = convert(Router(), (x,), precision="fp16", output_dir=tmp_path)
    assert "MatMul" not in [kept.op for kept in engine.report.kept_float32]
    assert "Near ties account for" in str(engine.report)
    assert bridge.bundle.Manifest.read(tmp_path).tolerance.outliers == 0
    assert bridge.verify_bundle(tmp_path, "onnxruntime").passed("graph")


def test_a_tie_inside_a_branch_is_found():
    class Branching(Router):
        def forward(self, x):
            picks = (lambda y: y.argmax(-1), lambda y: y.argmin(-1))
            return torch.cond(x.sum() > 0, *picks, (x @ self.mix,))

    exported = export(Branching(), Request((scores(),)))
    case = Case({}, exported.example, {"output": np.full(ROWS, 2)}, typical={"output": 0})
    ties = NearTies(lambda: exported.model, exported.signature, exported.profiles)
    rest = ties(case, {"output": np.full(ROWS, 6)}, bridge.Tolerance(1e-2, ties=1e-3))
    assert rest["output"].tolist() == [2] * (ROWS // 2) + [6] * (ROWS // 2)


def test_a_small_move_and_rounding_are_excused_together_and_no_more():
    tolerance, expected = bridge.Tolerance(rtol=0, atol=1.0), np.zeros(3, np.float32)
    evidence = _Evidence(np.float32([1.2, 1.2, 2.0]), expected, expected, tolerance, 1.0)
    evidence.add(np.float32([0.9, 0.0, 0.9]))
    np.testing.assert_allclose(evidence.excused(), [0, 1.2, 2.0])
