import functools
import json
import random
from dataclasses import replace

import pytest
import torch

import bridge
from bridge import bundle
from bridge.cli import main
from bridge.deploy import write_triton_repository
from bridge.shapes import Profile
from bundles import contents, converted, copy_of_tagger, reseal, start_python, tagger, with_plans
from triton_server import client, needs_triton, serving

LOAD_AND_LIST_PACKAGES = """
import sys
before = set(sys.modules)
import bridge, bridge.runtime.arrays, bridge.signature
bridge.load(sys.argv[1])
for name in set(sys.modules) - before:
    if "site-packages" in str(getattr(sys.modules[name], "__file__", "")):
        print(name.partition(".")[0])
"""


def odd_types(x, scale, wide, z):
    y = x.float() * scale
    return y[y > 0], wide.sum() * 2, x, z * z


@functools.cache
def odd_bundle():
    """Scalars, bfloat16, float64, complex numbers, and a size that depends on the data."""
    wide, z = torch.ones(5, dtype=torch.float64), torch.randn(1, dtype=torch.complex64)
    example = (torch.randn(5).bfloat16(), torch.tensor(2.0), wide, z)
    axes = ({0: "n"}, None, {0: "n"}, None)
    return converted("odd", odd_types, example, dynamic_shapes=axes, profiles={"n": (1, 4, 9)})


@functools.cache
def running_sum_bundle():
    """Shaped like a batched model, but its first axis is time."""
    settings = {"dynamic_shapes": ({0: "n"},), "profiles": {"n": (1, 4, 9)}}
    return converted("running-sum", lambda x: x.cumsum(0), (torch.randn(4, 3),), **settings)


def classic_tagger(folder, **changes):
    """The tagger, with a manifest that says that TensorRT 10 built it."""
    with_plans(copy_of_tagger(folder), library="tensorrt", version="10.13.3.9")
    reseal(folder, **changes)
    return folder


NESTED_PROFILES = (
    Profile({"batch": (1, 4, 16), "seq": (1, 6, 40)}),
    Profile({"batch": (1, 1, 1), "seq": (6, 6, 6)}),
)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    for folder in (tagger()[1], odd_bundle()):
        write_triton_repository(folder, repository, runtime="onnxruntime")
    with serving(repository, tmp_path_factory.mktemp("server")) as found:
        yield found


def tagger_call(batch, seq):
    return {
        "frames": ("float32", torch.randn(batch, seq, 8).tolist()),
        "gain": ("float32", torch.rand(batch, 1).tolist()),
    }


@needs_triton
def test_server_gives_16_clients_their_own_right_answers(address):
    chooser = random.Random(0)
    # Joined, the long requests fit no profile. Those of length 41 fit none by themselves.
    sizes = [(chooser.randint(1, 3), chooser.choice([1, 6, 6, 30, 30, 41])) for _ in range(320)]
    clients = [[tagger_call(*size) for size in sizes[start::16]] for start in range(16)]

    result = client("infer", {"address": address, "model": "tagger", "clients": clients})

    right = 0
    for calls, answers in zip(clients, result["answers"], strict=True):
        for call, answer in zip(calls, answers, strict=True):
            frames, gain = (torch.tensor(values) for _, values in call.values())
            if frames.shape[1] == 41:
                assert "INVALID_ARGUMENT" in answer and "frames has size 41 on axis 1" in answer
                continue
            expected = tagger()[0](frames, gain[:, 0])
            torch.testing.assert_close(torch.tensor(answer["scores"]), expected["scores"])
            torch.testing.assert_close(torch.tensor(answer["total"]), expected["total"][:, None])
            right += 1
    assert 0 < result["executions"] < right, "no requests were joined"


@needs_triton
def test_server_handles_scalars_trimmed_outputs_and_converted_types(address):
    def call(x):
        return {
            "x": ("float32", x),
            "scale": ("float32", [3]),
            "wide": ("float64", [0.5] * len(x)),
            "z": ("float32", [[1, 2]]),
        }

    clients = [[call([1, -2, 0.5]), call([-1])]]
    (answers,) = client("infer", {"address": address, "model": "odd", "clients": clients})[
        "answers"
    ]

    assert [[answer[name] for name in sorted(answer)] for answer in answers] == [
        [[3, 1.5], [3], [1, -2, 0.5], [[-3, 4]]],
        [[], [1], [-1], [[-3, 4]]],
    ]


@needs_triton
def test_every_config_parses_with_tritons_schema(tmp_path):
    signature = bundle.Manifest.read(tagger()[1]).signature
    name = 'a "b" \\ c\n} é 🙂'
    renamed = replace(
        signature, inputs=(replace(signature.inputs[0], name=name), signature.inputs[1])
    )
    folders = {
        "rtx": tagger()[1],
        "odd": odd_bundle(),
        "classic": classic_tagger(tmp_path / "classic", profiles=NESTED_PROFILES),
        "renamed": classic_tagger(tmp_path / "renamed", signature=renamed, cases=()),
    }
    models = [
        write_triton_repository(folder, tmp_path / "models", key, instances=2)
        for key, folder in folders.items()
    ]
    texts = [(model.path / "config.pbtxt").read_text(encoding="utf-8") for model in models]
    rtx, odd, classic, renamed = client("parse", texts)

    assert (
        rtx["input"]
        == classic["input"]
        == [
            {"name": "frames", "data_type": "TYPE_FP32", "dims": ["-1", "8"]},
            {"name": "gain", "data_type": "TYPE_FP32", "dims": ["1"], "reshape": {}},
        ]
    )
    assert (rtx["backend"], rtx["max_batch_size"], rtx["dynamic_batching"]) == ("python", 16, {})
    assert classic["platform"] == "tensorrt_plan"
    assert classic["instance_group"] == [{"count": 2, "kind": "KIND_GPU", "profile": ["0", "1"]}]
    assert not {"max_batch_size", "dynamic_batching"} & set(odd)
    assert renamed["input"][0]["name"] == name


def test_classic_plan_is_served_as_it_is_unless_it_needs_our_runtime(tmp_path):
    nested = classic_tagger(tmp_path / "nested", profiles=NESTED_PROFILES)
    model = write_triton_repository(nested, tmp_path / "models")
    assert contents(model.path / "1") == {"model.plan": (nested / "model.plan").read_bytes()}
    assert "pip" not in model.dockerfile.read_text()
    for version, line in [
        ("10.9.0.34", "TRITON_RELEASE=25.03\n"),
        ("11.1.0.5", "TRITON_RELEASE\n"),
    ]:
        with_plans(nested, version=version)
        text = write_triton_repository(nested, tmp_path / "models").dockerfile.read_text()
        assert f"ARG {line}" in text and version in text

    model = write_triton_repository(classic_tagger(tmp_path / "ragged"), tmp_path / "models")
    assert (model.backend, model.why_python) == ("python", "a joined batch may fit no profile")
    assert "tensorrt==10.13.3.9" in model.dockerfile.read_text()


def test_requests_are_not_joined_where_rows_depend_on_each_other(tmp_path):
    model = write_triton_repository(running_sum_bundle(), tmp_path)
    assert model.max_batch_size == 0
    assert "depends on the other rows" in str(model)


def test_reference_cases_show_the_batch_axis_where_the_graph_does_not(tmp_path):
    folder = copy_of_tagger(tmp_path / "bundle")
    signature = bundle.Manifest.read(folder).signature
    outputs = tuple(replace(spec, shape=(None, *spec.shape[1:])) for spec in signature.outputs)
    reseal(folder, signature=replace(signature, outputs=outputs))
    assert write_triton_repository(folder, tmp_path / "models").max_batch_size == 16
    reseal(folder, cases=())
    assert write_triton_repository(folder, tmp_path / "models").max_batch_size == 0


def test_dockerfile_installs_the_runtime_for_every_model_and_no_torch(tmp_path):
    repository = tmp_path / "models"
    write_triton_repository(tagger()[1], repository, "cpu", runtime="onnxruntime")
    assert "tensorrt" not in (repository / "Dockerfile").read_text()
    text = write_triton_repository(tagger()[1], repository, "gpu").dockerfile.read_text()
    assert "onnxruntime>=" in text and "tensorrt-rtx==" in text and "torch" not in text


def test_serving_a_plan_imports_only_what_the_dockerfile_installs():
    with start_python(LOAD_AND_LIST_PACKAGES, tagger()[1]) as process:
        imported = set(process.stdout.read().split())
    assert {name for name in imported if not name.startswith(("cuda", "tensorrt"))} == {
        "numpy",
        "ml_dtypes",
    }


def test_writing_again_keeps_what_is_the_users(tmp_path):
    write_triton_repository(tagger()[1], tmp_path)
    (tmp_path / "tagger/2").mkdir()
    mine = {"Dockerfile": b"FROM mine", "tagger/2/model.py": b"# mine"}
    for name, data in mine.items():
        (tmp_path / name).write_bytes(data)

    model = write_triton_repository(tagger()[1], tmp_path, runtime="onnxruntime")
    assert model.dockerfile.name == "Dockerfile.onnx-bridge"
    assert "KIND_CPU" in (model.path / "config.pbtxt").read_text()
    assert contents(tmp_path).items() >= mine.items()

    (model.path / "config.pbtxt").write_text('name: "mine"')
    before = contents(tmp_path)
    with pytest.raises(bridge.BundleError, match="did not write"):
        write_triton_repository(tagger()[1], tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["", "..", "../up", "a b", 'a"'])
def test_name_that_is_no_plain_folder_name_is_refused(tmp_path, name):
    with pytest.raises(bridge.UsageError, match="cannot name a model"):
        write_triton_repository(tagger()[1], tmp_path / "models", name)
    assert not list(tmp_path.iterdir())


def test_command(tmp_path, capfd):
    assert main(["triton", str(tagger()[1]), "-o", str(tmp_path), "--name", "asr", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["max_batch_size"] == 16
    assert bridge.load(tmp_path / "asr/1/bundle").report.model == "Tagger"
