import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import bridge
import graphs
import models
import planted
from bridge.cli import COMMANDS
from bundles import start_python

SOURCE = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.wide = torch.nn.Linear(8, 2048)
        self.narrow = torch.nn.Linear(2048, 2048)

    def forward(self, x, mask=None):
        y = self.wide(x)
        y = self.narrow(y)
        return y if mask is None else y * mask

def make():
    print("noise from the user's code")
    return Net(), (torch.randn(2, 8), torch.ones(2, 1))

def settings():
    model, args = make()
    shapes = ({0: "n"}, {0: "n"})
    return dict(model=model, args=args, dynamic_shapes=shapes, profiles={"n": (1, 2, 3)})

def broken():
    return 1 / 0
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "my_net.py"
    path.write_text(SOURCE)
    return path


@pytest.fixture(scope="module")
def bundle(source):
    folder = source.with_name("bundle")
    ran = planted.command("build", f"{source}:make", "-o", folder, "--size=batch=1:4:64", "--json")
    assert ran.status == 0 and "matches PyTorch" in ran.json["verdict"], ran
    return folder


def profiles_of(folder):
    return planted.command("inspect", folder, "--json").json["profiles"]


def in_new_process(*words):
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    env = {**os.environ, "PYTHONPATH": search_path}
    return subprocess.run(
        [sys.executable, *map(str, words)], capture_output=True, text=True, env=env
    )


@pytest.mark.parametrize("words", [[], *([name] for name in COMMANDS)])
def test_help_has_examples_and_imports_nothing_heavy(words):
    ran = in_new_process("-X", "importtime", "-m", "bridge", *words, "--help")
    assert ran.returncode == 0 and f"  onnx-bridge {''.join(words)}" in ran.stdout
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert imported.isdisjoint({"numpy", "torch", "onnx", "tensorrt_rtx", "polygraphy", "rich"})


@pytest.mark.parametrize("words", [[], ["frobnicate"], ["build", "m.onnx"], ["fix", "--what"]])
def test_wrong_usage(words):
    ran = planted.command(*words, "--json")
    assert (ran.status, ran.json["ok"]) == (2, False) and "--help" in ran.err


def test_standard_output_is_the_json_alone(tmp_path):
    (tmp_path / "loud.py").write_text(
        "import os\ndef make():\n os.write(1, b'a'); print('b'); 1 / 0"
    )
    ran = in_new_process("-m", "bridge", "check", f"{tmp_path}/loud.py:make", "--json")
    assert ran.returncode == 1 and "Traceback" not in ran.stderr
    assert json.loads(ran.stdout)["error"]["places"][0]["origin"]["line"] == 3


def test_a_reader_that_leaves_early_is_no_error(bundle):
    code = "import sys, bridge.cli; sys.exit(bridge.cli.main())"
    with start_python(code, "inspect", bundle, stderr=subprocess.PIPE) as command:
        command.stdout.close()
        assert (command.stderr.read(), command.wait()) == ("", 0)


def test_inspect(bundle):
    found = planted.command("inspect", bundle, "--json").json
    assert [spec["shape"] for spec in found["inputs"]] == [["batch", 8], ["batch", 1]]
    assert (found["profiles"], found["precision"]) == ([{"batch": [1, 4, 64]}], "fp32")
    assert found["can_run"] == models.HAS_GPU and found["checks"]
    assert "batch=1:4:64" in planted.command("inspect", bundle).out


def test_a_bundle_is_not_built_over_its_own_source(bundle):
    ran = planted.command("build", bundle / "model.onnx", "-o", bundle, "--size=batch=1")
    assert ran.status == 2 and "would replace" in ran.err


def test_bench_names_the_slowest_line(bundle):
    words = "bench", bundle, "--backend=onnxruntime", "--seconds=0.1"
    found = planted.command(*words, "--shapes=x:64x8", "--json").json
    latency = found["latency"]
    assert found["sizes"] == {"batch": 64} and 0 < latency["p50_ms"] <= latency["p99_ms"]
    assert found["items_per_second"] == pytest.approx(64_000 / latency["mean_ms"])
    assert found["slowest"][0]["origin"]["text"] == "y = self.narrow(y)"
    assert "takes 1 to 64" in planted.command(*words, "--size=batch=2000000000").err


def test_compare_a_function_with_its_bundle(source, bundle):
    ran = planted.command("compare", f"{source}:make", f"{bundle}@{models.BACKEND}")
    assert ran.status == 0 and "matches" in ran.out


def test_shape_flags_make_axes_dynamic(source, tmp_path):
    flags = "--minShapes=x:1x8", "--trt-max-shapes", "x:[5,8]"
    assert planted.command("build", f"{source}:Net", "-o", tmp_path, *flags).status == 0
    engine = bridge.load(tmp_path, "onnxruntime")
    assert engine(graphs.normal(3, 8)).shape == (3, 2048)


def test_a_function_may_bring_its_own_sizes(source):
    ran = planted.command("check", f"{source}:settings")
    assert ran.status == 0 and "n 1 to 3" in ran.out


@pytest.mark.parametrize(
    "suffix, status, cause",
    [("", 2, "Name the function"), (":nope", 2, "no function nope"), (":broken", 1, "1 / 0")],
)
def test_functions_that_give_no_model(source, suffix, status, cause):
    ran = planted.command("check", f"{source}{suffix}")
    assert ran.status == status and cause in ran.err


@pytest.mark.parametrize(
    "flags",
    [["--size=batch=1:2:6"], ["--minShapes=*:1x4", "--optShapes=*:2x4", "--maxShapes=*:6x4"]],
)
def test_build_a_saved_program(tmp_path, flags):
    example, axes = (torch.randn(2, 4),), ({0: torch.export.Dim("b")},)
    program = torch.export.export(torch.nn.Linear(4, 2), example, dynamic_shapes=axes)
    torch.export.save(program, tmp_path / "net.pt2")
    ran = planted.command("build", tmp_path / "net.pt2", "-o", tmp_path / "out", *flags)
    assert ran.status == 0, ran
    assert list(profiles_of(tmp_path / "out")[0].values()) == [[1, 2, 6]]


def test_build_a_hugging_face_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 50}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    ran = planted.command("build", tmp_path / "bert", "-o", tmp_path / "out", "--size=seq=1:9:20")
    assert ran.status == 0, ran
    assert profiles_of(tmp_path / "out") == [{"batch": [1, 1, 8], "seq": [1, 9, 20]}]


def test_an_onnx_file_needs_ranges_in_the_commands_own_words(tmp_path):
    path = planted.saved(planted.chain(blocks=1), tmp_path / "model.onnx")
    ran = planted.command("build", path, "-o", tmp_path / "out")
    assert ran.status == 2 and "--size batch=MIN:OPT:MAX" in ran.err


def test_check_lists_every_refusal_with_its_line(tmp_path):
    text = """g (float[4, 4] x) => (float[4, 4] y) {
        a = Tanh(x) b = my.Odd(a) c = my.Odder(a) y = Add(b, c) }"""
    model = graphs.parse(text)
    model.opset_import.add(domain="my", version=1)
    ran = planted.command("check", planted.saved(model, tmp_path / "m.onnx"), "--json")
    assert ran.status == 1
    assert sorted(place["origin"]["line"] for place in ran.json["refused"]) == [2, 3]


def test_check_goes_on_past_the_first_refusal_of_tensorrt(tmp_path):
    text = """g (float[4, 4] x) => (float[4, 4] y) {
        q = QuantizeLinear(x, scale, zero) a = DequantizeLinear(q, scale, zero) y = Tanh(a) }"""
    model = graphs.parse(text, scale=np.array(0.1, np.float32), zero=np.array(3, np.int8))
    ran = planted.command(
        "check",
        planted.saved(model, tmp_path / "m.onnx"),
        "--json",
        "--skip-pass",
        "float_quantization",
    )
    assert [place["origin"]["line"] for place in ran.json["refused"]] == [1, 2]


def test_check_tells_what_the_passes_mend(tmp_path):
    text = "g (float[2, 5000] x) => (float[2, 5000] y) { a = Tanh(x) y, i = TopK(a, k) }"
    path = planted.saved(graphs.parse(text, k=np.array([5000])), tmp_path / "m.onnx")
    ran = planted.command("check", path, "--json")
    assert (ran.status, ran.json["refused"]) == (0, [])
    assert ran.json["mended"][0]["origin"]["line"] == 2 and ran.json["passes"]
