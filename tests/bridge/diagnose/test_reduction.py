import shlex

import numpy as np
import onnx
import pytest
import torch

import bridge
import graph_fixes
import graphs
import models
import planted
from bridge.diagnose import reduce
from bridge.pipeline import evidence


def assert_shows_failure(script):
    assert "bridge" not in script.read_text()
    ran = planted.run_alone(script)
    assert ran.status == 1 and "FAILURE REPRODUCED" in ran.out, ran


@pytest.mark.parametrize("line, op", [(3, "Sin"), (112, "Sub")])
def test_a_mismatch_in_200_nodes_is_reduced_to_its_node(tmp_path, line, op):
    good = planted.chain()
    first = planted.saved(good, tmp_path / "good.onnx")
    second = planted.saved(planted.with_op(good, line, op), tmp_path / "bad.onnx")
    ran = planted.command("reduce", first, second, "-o", tmp_path / "out", "--json")
    assert (ran.status, ran.json["nodes_before"], ran.json["script_confirmed"]) == (0, 200, True)
    assert [node["origin"]["line"] for node in ran.json["nodes"]] == [line]
    small = onnx.load(tmp_path / "out/model.onnx")
    onnx.checker.check_model(small, full_check=True)
    assert graphs.ops(small) == [op] and b"model.py" not in small.SerializeToString()
    assert_shows_failure(tmp_path / "out/reproduce.py")

    (tmp_path / "out/model.onnx").write_bytes((tmp_path / "out/reference.onnx").read_bytes())
    assert planted.run_alone(tmp_path / "out/reproduce.py").status == 0


@pytest.mark.parametrize("op", ["Det", "Frobnicate"])
def test_an_operator_that_the_parser_refuses(tmp_path, op):
    model = planted.chain(blocks=10, width=4)
    extra = [
        onnx.helper.make_node(op, ["t20"], ["odd"], domain="" if op == "Det" else "custom"),
        onnx.helper.make_node("Add", ["t40", "odd"], ["y"]),
    ]
    model.graph.node.extend(extra)
    model.graph.output[0].name = "y"
    model.opset_import.append(onnx.helper.make_opsetid("custom", 1))
    result = reduce(model, output=tmp_path / "small.onnx", sizes={"batch": 4})
    assert (result.kind, [node[0] for node in result.nodes]) == ("build", [op])
    assert_shows_failure(tmp_path / "small_reproduce.py")


def test_a_graph_that_parses_and_does_not_build(tmp_path):
    text = """g (float[n, 5000] x) => (float[n, 4000] y) {
        a = Tanh(x) b = Exp(a) c = Add(a, b) v, i = TopK(c, k) d = Neg(v) y = Relu(d) }"""
    model = graphs.parse(text, k=np.array([4000]))
    result = reduce(model, output=tmp_path, sizes={"n": (1, 2, 4)})
    assert [node[0] for node in result.nodes] == ["TopK"] and result.script_confirmed


def test_nothing_to_reduce_and_nothing_overwritten(tmp_path):
    path = planted.saved(planted.chain(blocks=1), tmp_path / "model.onnx")
    before = path.read_bytes()
    ran = planted.command("reduce", path, path, "-o", tmp_path / "out")
    assert ran.status == 1 and "nothing to reduce" in ran.err
    other = planted.saved(planted.chain(blocks=1), tmp_path / "other.onnx")
    for output in (tmp_path, path):
        assert planted.command("reduce", path, other, "-o", output).status == 2
        assert planted.command("reduce", other, other, "-o", output).status == 2
    assert path.read_bytes() == before


def follow_advice(error, folder, monkeypatch):
    monkeypatch.chdir(folder)
    words = shlex.split(str(error).splitlines()[-1])
    assert words[:2] == ["onnx-bridge", "reduce"]
    ran = planted.command(*words[1:], "--json")
    assert ran.status == 0, ran
    return [node["op"] for node in ran.json["nodes"]]


def test_a_refusal_says_how_to_reduce_it(tmp_path, monkeypatch):
    text = "g (float[n, 4] x) => (float[n, 4] y) { a = Tanh(x) b = my.Odd(a) y = Add(b, x) }"
    model = graphs.parse(text)
    model.opset_import.append(onnx.helper.make_opsetid("my", 1))
    path = planted.saved(model, tmp_path / "it's odd.onnx")
    with pytest.raises(bridge.BridgeError) as caught:
        models.convert(path, profiles={"n": (1, 2, 4)}, options={"verify": False})
    assert follow_advice(caught.value, tmp_path, monkeypatch) == ["Odd"]


def test_a_wrong_pass_says_how_to_reduce_it(tmp_path, monkeypatch):
    @graph_fixes.rule("Cos")
    def wrong(node, edit):
        return edit.op("Sin", node.inputs[0])

    with pytest.raises(bridge.VerificationError) as caught:
        models.convert(
            lambda x: torch.cos(x.exp() + 1) * x,
            (torch.randn(2, 4),),
            dynamic_shapes=({0: "batch"},),
            profiles={"batch": (1, 2, 4)},
            options={"extra_passes": [wrong]},
        )
    assert follow_advice(caught.value, tmp_path, monkeypatch) == ["Sin"]


def test_only_the_latest_failures_are_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX_BRIDGE_CACHE", str(tmp_path / "cache"))
    model = graphs.parse("g (float[4] x) => (float[4] y) { y = my.Odd(x) }")
    model.opset_import.append(onnx.helper.make_opsetid("my", 1))
    monkeypatch.setattr(evidence, "_MOST_KEPT", 2)
    for _ in range(3):
        with pytest.raises(bridge.BridgeError) as caught:
            models.convert(model, options={"verify": False})
    kept = list((tmp_path / "cache/failures").iterdir())
    assert len(kept) == 2 and any(str(folder) in str(caught.value) for folder in kept)
