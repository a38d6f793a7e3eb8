import random

import numpy as np
import onnx
import pytest
import torch

import graphs
import planted
from bridge.diagnose import compare, locate, reduce
from bridge.diagnose.pair import first_failing


@pytest.fixture(scope="module")
def good():
    return planted.chain()


@pytest.mark.parametrize("line, op", [(2, "Sub"), (111, "Sigmoid"), (200, "Mul")])
def test_a_planted_operator_is_found_at_its_line(good, tmp_path, line, op):
    assert len(good.graph.node) == 200
    first = planted.saved(good, tmp_path / "good.onnx")
    second = planted.saved(planted.with_op(good, line, op), tmp_path / "bad.onnx")
    ran = planted.command("compare", first, second, "--per-layer", "--json")
    assert (ran.status, ran.json["first_difference"]) == (1, f"t{line}")
    location = ran.json["location"]
    assert (location["op"], location["origin"]["line"]) == (op, line)
    assert location["confirmed"] and location["alone"]


def test_a_slightly_wrong_weight_is_found(good):
    result = compare(good, planted.with_weight(good, "w30", 1.01), per_layer=True)
    assert result.first_difference == "t121"
    assert "model.py:121" in str(result)


def test_a_fault_within_the_tolerance_that_later_nodes_enlarge(good):
    location = compare(good, planted.with_weight(good, "w2", 1.0008), per_layer=True).location
    assert (location.origin.line, location.alone) == (9, False) and location.drift


def test_errors_that_build_up_do_not_hide_a_wrong_node_after_them(good, tmp_path):
    """As TF32 makes them on a GPU."""
    faulty = planted.with_op(good, 171, "Sin")
    for block in range(50):
        faulty = planted.with_weight(faulty, f"w{block}", 1.0004)
    location = compare(good, faulty, per_layer=True).location
    assert (location.origin.line, location.alone) == (171, True)
    assert int(location.drift.removeprefix("t")) < 171
    assert [node[0] for node in reduce(good, faulty, output=tmp_path).nodes] == ["Sin"]


def test_equal_graphs_have_no_first_difference(good, tmp_path):
    path = planted.saved(good, tmp_path / "good.onnx")
    ran = planted.command("compare", path, path, "--per-layer", "--json")
    assert (ran.status, ran.json["first_difference"]) == (0, None)


@pytest.mark.parametrize("wrong_suspect", [None, "t40", "t150"])
def test_bisection_corrects_what_exposing_every_tensor_shows(good, monkeypatch, wrong_suspect):
    """On TensorRT, exposing tensors can hide a fault or move it."""
    suspect = wrong_suspect and locate.TensorDifference(wrong_suspect, "differs", ())
    monkeypatch.setattr(locate, "first_exposed", lambda pair: suspect)
    location = compare(good, planted.with_op(good, 75, "Sin"), per_layer=True).location
    assert (location.difference.name, location.confirmed) == ("t75", True)


def test_a_fault_that_never_reaches_the_output_is_still_found():
    text = "g (float[4] x) => (float[4] y) {{ a = {}(x) b = Abs(a) y = Relu(b) }}"
    first, second = (graphs.parse(text.format(op)) for op in ("Identity", "Neg"))
    assert compare(first, second)
    result = compare(first, second, per_layer=True)
    assert not result and result.first_difference == "a"


def test_graphs_with_other_names_are_matched_at_their_boundary():
    first = graphs.parse("g (float[4] x) => (float[4] y) { a = Abs(x) y = Sqrt(a) }")
    second = graphs.parse("g (float[4] p) => (float[4] q) { r = Abs(p) q = Exp(r) }")
    assert compare(first, second, per_layer=True).location.op == "Exp"


def test_a_fault_inside_a_subgraph_is_found_at_its_node():
    text = """g (float[4] x, bool c) => (float[4] y) {{
        a = Tanh(x)
        b = If(c) <then_branch = t () => (float[4] p) {{ p = {}(a) }},
                   else_branch = e () => (float[4] q) {{ q = Neg(a) }}>
        y = Add(b, x) }}"""
    first, second = (graphs.parse(text.format(op)) for op in ("Exp", "Sin"))
    inputs = graphs.normal(4), np.array(True)
    location = compare(first, second, inputs=inputs, per_layer=True).location
    assert (location.op, location.alone) == ("If", True)


def test_a_fault_in_a_plain_torch_export_leads_to_the_python_line(tmp_path):
    class Net(torch.nn.Module):
        def forward(self, x):
            y = torch.tanh(x)
            y = y + torch.cos(x)
            return y * 3

    path = tmp_path / "net.onnx"
    torch.onnx.export(Net().eval(), (torch.randn(3, 4),), path, dynamo=True, verbose=False)
    model = onnx.load(path)
    faulty = planted.with_op(model, graphs.ops(model).index("Cos") + 1, "Sin")
    for reference in (path, Net()):
        origin = compare(reference, faulty, per_layer=True).location.origin
        assert origin.file.endswith("test_locate.py") and origin.text == "y = y + torch.cos(x)"


class Steps(torch.nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        for step in range(6):
            y = torch.tanh(x)
            if step == 3 and self.fault == "extra":
                y = y * 1.5
            if step == 3 and self.fault == "other":
                x = x - y
                continue
            x = x + y
        return x


def test_a_fault_in_the_python_source_is_found_although_names_shift():
    inputs = (torch.randn(3, 4),)
    other = compare(Steps(), Steps("other"), inputs=inputs, per_layer=True).location
    assert (other.origin.text, other.unmatched) == ("x = x - y", ())
    extra = compare(Steps(), Steps("extra"), inputs=inputs, per_layer=True).location
    assert [place.origin.text for place in extra.unmatched] == ["y = y * 1.5"]


def test_bisection_finds_the_edge_from_any_guess():
    chance = random.Random(0)
    for _ in range(500):
        total = chance.randint(1, 300)
        edge, guess = chance.randint(1, total), chance.choice([None, chance.randint(1, total)])
        tried = []

        def fails(count, edge=edge, tried=tried):
            tried.append(count)
            return count >= edge

        assert first_failing(fails, total, guess) == edge
        assert len(tried) <= (2 if guess == edge else 2 + total.bit_length())
