import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import Comparator

import bridge
import graphs
import models
import planted
from bridge.diagnose import EngineRunner, ToleranceCompareFunc, TorchRunner, compare, tensor_files
from bridge.diagnose.differences import measure


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 3)

    def forward(self, x, extras, scale=1.0):
        hidden = self.first(x).tanh() + extras["bias"]
        return {"logits": self.second(hidden) * scale, "total": hidden.sum(-1)}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    torch.manual_seed(1)
    model, folder = Net(), tmp_path_factory.mktemp("compare") / "bundle"
    args = torch.randn(2, 8), {"bias": torch.randn(8)}, 2.0
    settings = {"dynamic_shapes": {"x": {0: "batch"}}, "profiles": {"batch": (1, 4, 8)}}
    return model, args, models.convert(model, args, output_dir=folder, **settings), folder


def test_a_model_a_file_a_bundle_and_an_engine_agree(converted):
    model, _, engine, folder = converted
    result = compare(model, folder / "model.onnx", f"{folder}@onnxruntime", engine, per_layer=True)
    assert result and result.first_difference is None
    assert {output.name for output in result.matches[0].outputs} == {"logits", "total"}
    assert model.training


def test_other_weights_are_found_at_their_module(converted):
    model, _, engine, _ = converted
    other = Net()
    other.first = model.first
    result = compare(other, engine, sizes={"batch": 5}, per_layer=True)
    assert not result and result.inputs[0]["x"].shape == (5, 8)
    assert result.location.origin.module == "second"


@pytest.mark.skipif(models.HAS_GPU, reason="there is a GPU")
def test_a_lone_bundle_needs_a_gpu_and_says_so(converted):
    ran = planted.command("compare", converted[3], "--json")
    assert ran.status == 1 and "@onnxruntime" in ran.json["error"]["advice"]


def test_our_runners_work_in_polygraphy(converted):
    model, args, engine, folder = converted
    runners = [
        TorchRunner(model, args),
        EngineRunner(engine),
        EngineRunner(folder, "onnxruntime"),
        OnnxrtRunner(SessionFromOnnx(str(folder / "model.onnx"))),
    ]
    feeds = [{"x": graphs.normal(n, 8), "extras_bias": graphs.normal(8)} for n in (1, 3)]
    results = Comparator.run(runners, data_loader=feeds)
    assert Comparator.compare_accuracy(results, compare_func=ToleranceCompareFunc())
    results = Comparator.run([TorchRunner(Net(), args), runners[1]])
    assert not Comparator.compare_accuracy(results, compare_func=ToleranceCompareFunc())
    assert compare(runners[3], runners[0], inputs=feeds)


def test_figures():
    expected = np.array([3, 4, np.nan, np.inf, 0], np.float32)
    actual = np.array([4, 3, np.nan, np.nan, 0], np.float16)
    found = measure("y", expected, actual, bridge.Tolerance(1e-3))
    assert not found and (found.nan, found.inf) == ((1, 2), (1, 0))
    assert (found.max_abs_error, found.mean_abs_error) == (1, pytest.approx(2 / 3))
    assert found.max_rel_error == pytest.approx(1 / 3)
    assert found.cosine_similarity == pytest.approx(24 / 25)
    for array in (expected, np.zeros(0), np.zeros(3), np.array(True), np.array([1j, 2])):
        assert measure("y", array, array, bridge.Tolerance(0)).cosine_similarity == pytest.approx(1)
    assert "shape" in measure("y", expected, expected[None], bridge.Tolerance(1)).problem
    assert not measure("y", np.array([2**60]), np.array([2**60 + 1]), bridge.Tolerance(1))


def test_json_holds_no_nan(tmp_path):
    text = "g (float[8] x) => (float[8] y) {{ y = {}(x) }}"
    paths = [planted.saved(graphs.parse(text.format(op)), tmp_path / op) for op in ("Abs", "Log")]
    ran = planted.command("compare", *paths, "--json")
    output = ran.json["comparisons"][0]["outputs"][0]
    assert ran.status == 1 and output["nan"][0] == 0 < output["nan"][1]


def test_a_missing_output_is_a_mismatch():
    first = graphs.parse("g (float[4] x) => (float[4] y, float[4] z) { y = Abs(x) z = Neg(x) }")
    second = graphs.parse("g (float[4] x) => (float[4] y) { y = Abs(x) }")
    assert compare(first, second).first_difference == "z"


@pytest.mark.parametrize(
    "inputs, cause",
    [
        ({"a": np.zeros(4), "b": np.zeros(4)}, "takes x; the inputs are a, b"),
        ((np.zeros((2, 2)),), r"x is \[2, 2\], but g takes \[4\]"),
        ((np.full(4, 0.5),), "holds float64 values, but g takes int64"),
        ((), "holds no tensor"),
    ],
)
def test_inputs_that_do_not_fit(inputs, cause):
    model = graphs.parse("g (int64[4] x) => (int64[4] y) { y = Abs(x) }")
    with pytest.raises(bridge.UsageError, match=cause):
        compare(model, model, inputs=inputs)


def polygraphy(*words):
    tool = "import sys, polygraphy.tools; sys.exit(polygraphy.tools.main())"
    return subprocess.run([sys.executable, "-c", tool, *words], capture_output=True, text=True)


def test_polygraphy_reads_our_files_and_we_read_its(tmp_path):
    good = planted.saved(planted.chain(blocks=2), tmp_path / "good.onnx")
    bad = planted.saved(planted.with_op(planted.chain(blocks=2), 3, "Sin"), tmp_path / "bad.onnx")

    def flags(verb, owner):
        names = [
            (f"--{verb}-{what}", tmp_path / f"{owner}-{what}.json")
            for what in ("inputs", "outputs")
        ]
        return [word for pair in names for word in pair]

    assert planted.command("compare", good, "--shapes=x:3x16", *flags("save", "our")).status == 0
    ran = polygraphy("run", good, "--onnxrt", *flags("load", "our"))
    assert ran.returncode == 0 and "PASSED" in ran.stdout, ran.stdout + ran.stderr
    ran = polygraphy("run", bad, "--onnxrt", *flags("load", "our"))
    assert ran.returncode == 1 and "FAILED" in ran.stdout + ran.stderr

    own = ["--input-shapes", "x:[5,16]", "--iterations", "2", "--onnx-outputs", "mark", "all"]
    assert polygraphy("run", good, "--onnxrt", *own, *flags("save", "its")).returncode == 0
    ran = planted.command("compare", good, *flags("load", "its"), "--json")
    assert (ran.status, ran.json["inputs"]) == (0, [{"x": [5, 16]}] * 2)
    assert planted.command("compare", bad, *flags("load", "its")).status == 1
    ran = planted.command("compare", bad, *flags("load", "its"), "--per-layer", "--json")
    assert ran.json["first_difference"] == "t3"


def test_npz_files_keep_any_name_and_type(tmp_path):
    feed = {"file": np.array(3), "a/b:0": np.array([1.5], ml_dtypes.bfloat16)}
    tensor_files.write_inputs(tmp_path / "in.NPZ", [feed])
    with np.load(tmp_path / "in.NPZ") as found:
        assert {name: found[name].tolist() for name in found} == {"file": 3, "a/b:0": [1.5]}
    assert list(tensor_files.read_inputs(tmp_path / "in.NPZ")[0]) == list(feed)


def test_saved_npz_outputs_are_a_side(tmp_path):
    good = planted.chain(blocks=1)
    paths = {"save_inputs": tmp_path / "in.npz", "save_outputs": tmp_path / "out.npz"}
    compare(good, **paths)
    assert compare(tmp_path / "out.npz", good, inputs=tmp_path / "in.npz")
    assert not compare(
        tmp_path / "out.npz", planted.with_op(good, 3, "Sin"), inputs=tmp_path / "in.npz"
    )
    with pytest.raises(bridge.UsageError, match="would change"):
        compare(good, good, inputs=tmp_path / "in.npz", save_outputs=tmp_path / "in.npz")


@pytest.mark.parametrize(
    "name, content", [("a.npz", b"PK\3\4"), ("a.json", b'{"x": [1]}'), ("a.json", b"[")]
)
def test_unreadable_inputs_get_one_line(tmp_path, name, content):
    model = planted.saved(planted.chain(blocks=1), tmp_path / "model.onnx")
    (tmp_path / name).write_bytes(content)
    ran = planted.command("compare", model, model, "--load-inputs", tmp_path / name)
    assert ran.status == 2 and name in ran.err and ran.err.count("\n") == 1
