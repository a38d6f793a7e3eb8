"""ONNX files as other tools write them, through `fix` and `build`."""

import importlib.util
import random
from pathlib import Path

import numpy as np
import onnx
import pytest

import bridge
import graph_fixes
import graphs
import planted
from bridge.diagnose import fix_file

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90000000\n"


def old_opset():
    text = """g (float[n, 4] x) => (float[n, 1, 32] y) {
        a = Clip<min=-1.0, max=1.0>(x) b = MatMul(a, w) y = Unsqueeze<axes=[1]>(b) }"""
    return graphs.parse(text, opset=9, w=graphs.normal(4, 32))


def unnamed_axes_and_odd_names():
    model = graphs.parse("g (float[?, 4] x) => (float[?, 4] y) { y = Relu(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "serving/x:0"
    return model


def minus_one_axis():
    return graphs.parse("g (float[-1, 4] x) => (float[-1, 4] y) { y = Relu(x) }")


def free_text_axis():
    model = graphs.parse("g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch-size (N)"
    return model


def initializers_as_inputs():
    text = "g (float[n, 4] x, float[4, 100] w) => (float[n, 100] y) { y = MatMul(x, w) }"
    model = graphs.parse(text, opset=11, w=graphs.normal(4, 100))
    model.ir_version = 3
    return model


def subgraph():
    return graphs.parse("""g (float[n, 4] x) => (float[n, 4] y) {
        count = Constant<value = int64 {3}>() go = Constant<value = bool {1}>()
        y = Loop(count, go, x) <body =
          b (int64 i, bool c, float[n, 4] s) => (bool d, float[n, 4] t) {
            d = Identity(c) u = Tanh(s) t = Add(u, x) }> }""")


def local_function():
    return onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18, "my" : 1]>
        g (float[n, 4] x) => (float[n, 4] y) {
            a = my.Leaky<slope=0.3>(x) y = my.Leaky<slope=2.0>(a) }
        <domain: "my", opset_import: ["" : 18]>
        Leaky <slope> (p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }""")


def quantized():
    text = """g (float[n, 4] x) => (float[n, 4] y) {
        q = QuantizeLinear(x, scale, zero) d = DequantizeLinear(q, scale, zero)
        wq = QuantizeLinear(w, scale, zero) wd = DequantizeLinear(wq, scale, zero)
        vd = DequantizeLinear(v, scale, zero) a = MatMul(d, wd) y = MatMul(a, vd) }"""
    weights = {"w": graphs.normal(4, 4), "v": np.arange(16, dtype=np.int8).reshape(4, 4)}
    return graphs.parse(
        text, scale=np.array(0.05, np.float32), zero=np.array(0, np.int8), **weights
    )


def odd_boundary():
    """An output that is the input, one that is a weight, one read again, and one of no shape."""
    text = """g (float[n, 4] x) => (float[n, 4] a, float[n, 4] x, float[4] w, float[] y) {
        a = Add(x, w) y = Relu(a) }"""
    return graphs.parse(text, w=graphs.normal(4))


def other_types():
    return graphs.parse("""g (float[n, 4] x) => (double[n, 4] y, bool[n, 4] b, int64 k) {
        y = Cast<to=11>(x) b = Cast<to=9>(x) k = Size(x) }""")


def stale_shapes():
    """Inner shapes that are true of the export's example alone."""
    text = """g (float[n, 4] x) => (float[n, 4] y) <float[1, 4] a> {
        a = Relu(x) s = Shape(a) y = Reshape(x, s) }"""
    return graphs.parse(text)


def opset_7():
    text = """g (float[n, 4] x) => (float[n, 2] y) {
        a = Softmax(x) y = Slice<starts=[0], ends=[2], axes=[1]>(a) }"""
    return graphs.parse(text, opset=7)


ORDINARY = [
    odd_boundary,
    other_types,
    stale_shapes,
    opset_7,
    old_opset,
    unnamed_axes_and_odd_names,
    minus_one_axis,
    free_text_axis,
    initializers_as_inputs,
    subgraph,
    local_function,
    quantized,
]


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("make", ORDINARY)
def test_ordinary_files_are_fixed_and_built(tmp_path, make):
    path, fixed = planted.saved(make(), tmp_path / "in.onnx"), tmp_path / "new/out.onnx"
    before = contents(tmp_path)
    name = make().graph.input[0].name
    feed = {name: graphs.normal(3, 4)}
    expected = graphs.run(make(), feed)[0]

    ran = planted.command("fix", path, "-o", fixed, "--json")
    assert (ran.status, ran.json["checked"]) == (0, True), ran
    onnx.checker.check_model(fixed, full_check=True)
    np.testing.assert_allclose(graphs.run(onnx.load(fixed), feed)[0], expected, atol=1e-6)

    flags = f"--minShapes={name}:1x4", f"--maxShapes={name}:[5,4]"
    ran = planted.command("build", path, "-o", tmp_path / "bundle", *flags)
    assert ran.status == 0, ran
    actual = bridge.load(tmp_path / "bundle", "onnxruntime").run([feed[name]])[0]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert contents(tmp_path) == before


def test_quantize_nodes_stay():
    assert sorted(graphs.ops(graph_fixes.fix(quantized()))) == sorted(graphs.ops(quantized()))


@pytest.fixture
def external(tmp_path):
    settings = {"save_as_external_data": True, "location": "out.onnx.data", "size_threshold": 0}
    return planted.saved(planted.chain(2, 32), tmp_path / "in.onnx", **settings)


def test_external_data_follows_to_another_folder(external, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert planted.command("fix", "in.onnx", "-o", "far/fixed.onnx").status == 0
    assert planted.command("build", "in.onnx", "-o", "bundle", "--size=batch=2").status == 0
    (tmp_path / "out.onnx.data").unlink()
    assert bridge.diagnose.compare(planted.chain(2, 32), "far/fixed.onnx", "bundle@onnxruntime")


@pytest.mark.parametrize("output", ["in.onnx", "out.onnx", "link.onnx", "out.onnx.data"])
def test_an_input_is_never_written(external, tmp_path, output):
    (tmp_path / "link.onnx").symlink_to(external)
    before = contents(tmp_path)
    assert planted.command("fix", external, "-o", tmp_path / output).status == 2
    assert contents(tmp_path) == before


@pytest.mark.parametrize("data, cause", [(None, "missing"), (b"12", "cut short"), (LFS, "Git LFS")])
def test_damaged_external_data(external, tmp_path, data, cause):
    path = tmp_path / "out.onnx.data"
    path.unlink() if data is None else path.write_bytes(data)
    ran = planted.command("check", external)
    assert ran.status == 1 and cause in ran.err and "out.onnx.data" in ran.err


@pytest.mark.parametrize(
    "content, cause",
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (LFS, "Git LFS pointer"),
        (b"<!DOCTYPE html>", "web page"),
        (b"PK\3\4 checkpoint", "zip archive"),
        (b"just some text\n", "not an ONNX model"),
        (planted.chain(blocks=1).SerializeToString()[:700], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("name", ["build", "fix", "check", "compare", "reduce"])
def test_what_is_no_model_gets_one_line(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    output = ["-o", tmp_path / "out"] if name in ("build", "fix", "reduce") else []
    ran = planted.command(name, tmp_path / "m.onnx", *output)
    assert ran.status == (2 if content is None else 1)
    assert ran.err.count("\n") == 1 and cause in ran.err and "m.onnx" in ran.err
    assert not (tmp_path / "out").exists()


def test_a_file_cut_anywhere_is_refused_and_a_damaged_one_never_crashes(tmp_path):
    whole, path = planted.chain(blocks=1, width=2).SerializeToString(), tmp_path / "m.onnx"
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(graph_fixes.reading.UnreadableModel):
            graph_fixes.load(path)
    chance = random.Random(0)
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        path.write_bytes(damaged)
        assert planted.command("fix", path, "-o", tmp_path / "out.onnx").status in (0, 1)


def test_a_wrong_pass_writes_nothing(tmp_path):
    @graph_fixes.rule("Tanh")
    def wrong(node, edit):
        return edit.op("Sin", node.inputs[0])

    path = planted.saved(planted.chain(blocks=2), tmp_path / "in.onnx")
    with pytest.raises(bridge.VerificationError, match="model.py:3"):
        fix_file(path, tmp_path / "out.onnx", options=bridge.Options(extra_passes=[wrong]))
    assert list(tmp_path.iterdir()) == [path]


def test_a_graph_that_cannot_run_is_not_called_checked(tmp_path):
    model = graphs.parse("g (float[4] x) => (float[4] y) { y = my.Odd(x) }")
    model.opset_import.add(domain="my", version=1)
    ran = planted.command("fix", planted.saved(model, tmp_path / "m.onnx"), "-o", tmp_path / "o")
    assert ran.status == 0 and "NOT checked" in ran.out


@pytest.mark.slow
def test_a_published_file_is_fixed_and_built(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    name = "Xenova/all-MiniLM-L6-v2"
    try:
        path = hub.hf_hub_download(name, "onnx/model.onnx")
    except Exception as error:
        pytest.skip(f"needs {name} from Hugging Face: {error}")
    assert fix_file(path, tmp_path / "fixed.onnx").is_checked
    sizes = "batch_size=1:2:4", "sequence_length=1:16:64"
    ran = planted.command("build", path, "-o", tmp_path / "bundle", "--size", *sizes)
    assert ran.status == 0, ran
    ids = np.array([[101, 7592, 2088, 102, 0]])
    inputs = ids, (ids > 0).astype(np.int64), np.zeros_like(ids)
    sides = path, tmp_path / "fixed.onnx", f"{tmp_path}/bundle@onnxruntime"
    assert bridge.diagnose.compare(*sides, inputs=inputs)


@pytest.mark.parametrize("constants", [False, True])
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_fix_keeps_the_results_of_the_node_tests_of_onnx(constants):
    path = Path(__file__).parents[3] / "scripts/onnx_node_tests.py"
    spec = importlib.util.spec_from_file_location("onnx_node_tests", path)
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    cases = script.load_model_tests(kind="node")
    outcomes = {case.name: script.outcome(case, constants=constants) for case in cases}
    assert [name for name, outcome in outcomes.items() if outcome == "broken"] == []
    assert list(outcomes.values()).count("kept") > 1000
