import json
import random
import shutil

import numpy as np
import onnx
import pytest
import torch

import bridge
from bridge import bundle
from bundles import contents, copy_of_tagger, edit_manifest, reseal, tagger, with_plans
from models import BACKEND, HAS_GPU, assert_matches


@pytest.fixture
def folder(tmp_path):
    return copy_of_tagger(tmp_path / "moved here")


def test_moved_bundle_runs_and_holds_no_path_of_its_origin(folder):
    model, origin = tagger()
    assert_matches(bridge.load(folder, BACKEND), model, torch.randn(3, 7, 8), torch.ones(3))
    assert not [name for name, data in contents(folder).items() if bytes(origin.parent) in data]


def test_manifest_says_what_was_verified_where(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    verified = {entry["stage"]: entry for entry in manifest["verified"]}

    assert set(manifest["files"]) == set(contents(folder)) - {"manifest.json"}
    assert manifest["versions"]["torch"] == torch.__version__
    assert (verified["graph"]["status"], verified["graph"]["device"]) == ("passed", "CPU")
    assert verified["engine"]["status"] == ("passed" if HAS_GPU else "not run")
    assert verified["engine"]["device"] == (torch.cuda.get_device_name() if HAS_GPU else None)


def flipped(data, chooser):
    at = chooser.choice([i for i, byte in enumerate(data) if byte not in b" \n"])
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
def test_damage_to_any_file_is_reported(folder, backend):
    chooser = random.Random(0)
    for name, data in contents(folder).items():
        if name == "report.html":
            continue
        for damaged in [
            None,
            b"",
            data[:-2],
            data + b"x",
            *(flipped(data, chooser) for _ in "abc"),
        ]:
            (folder / name).unlink() if damaged is None else (folder / name).write_bytes(damaged)
            with pytest.raises(bridge.BundleError, match=name):
                bridge.load(folder, backend)
        (folder / name).write_bytes(data)


def test_manifest_with_a_changed_number_is_damaged(folder):
    edit_manifest(folder, profiles=[{"batch": [1, 4, 17], "seq": [1, 6, 12]}])
    with pytest.raises(bridge.BundleError, match="manifest.json is damaged"):
        bridge.load(folder)


def test_reformatted_manifest_and_missing_page_do_no_harm(folder):
    path = folder / "manifest.json"
    text = json.dumps(json.loads(path.read_text()), indent=4, sort_keys=False)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    (folder / "report.html").unlink()
    assert bridge.load(folder, BACKEND).report.passed("graph")


def test_manifest_with_sorted_keys_is_refused_for_that(folder):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    with pytest.raises(bridge.BundleError, match="order of its keys"):
        bridge.load(folder)


def test_kernels_are_read_only_where_a_checksum_covers_them(folder):
    manifest, report = bundle.checked(folder)
    plan = manifest.plans[0]
    (folder / plan.kernel_file).unlink(missing_ok=True)
    bundle.seal(folder, manifest, report)
    (folder / plan.kernel_file).write_bytes(b"left by another bundle")
    assert plan.read_kernels(folder, bundle.checked(folder)[0].files) == b""

    bundle.seal(folder, manifest, report)
    assert plan.read_kernels(folder, bundle.checked(folder)[0].files) == b"left by another bundle"


def test_later_format_is_refused(folder):
    (folder / "manifest.json").write_text('{"format_version": 3}')
    with pytest.raises(bridge.BundleError, match=r"format_version 3(.|\n)*Upgrade"):
        bridge.load(folder)


@pytest.mark.parametrize("path", ["", "missing", "moved here/model.onnx"])
def test_what_is_no_bundle_is_refused(folder, path):
    with pytest.raises(bridge.BundleError, match="is not a bundle"):
        bridge.load(folder.parent / path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"version": "1.0.0.21"}, "but this machine has"), ({"library": "tensorrt"}, "tensorrt ")],
)
def test_plan_of_another_tensorrt_is_refused_with_the_way_out(folder, changes, cause):
    with_plans(folder, **changes)
    with pytest.raises(bridge.BundleError, match=cause) as caught:
        bridge.load(folder)
    assert "onnx-bridge rebuild" in caught.value.advice
    assert bundle.obstacle(folder).cause == caught.value.cause
    assert bridge.load(folder, "onnxruntime").backend.name == "onnxruntime"


def test_only_a_missing_gpu_is_in_the_way_of_a_whole_bundle(folder):
    obstacle = bundle.obstacle(folder)
    assert obstacle is None if HAS_GPU else "no NVIDIA GPU" in obstacle.cause


@pytest.mark.gpu
def test_plan_that_tensorrt_refuses_names_rebuild(folder):
    (folder / "model.plan").write_bytes(b"for another GPU" * 100)
    reseal(folder)
    with pytest.raises(bridge.BundleError, match="onnx-bridge rebuild"):
        bridge.load(folder)


@pytest.mark.parametrize("is_absolute", [False, True])
def test_paths_that_leave_the_bundle_are_refused(folder, is_absolute):
    def outside(name):
        shutil.copy(folder / name, folder.parent)
        return str(folder.parent / name) if is_absolute else f"../{name}"

    graph = onnx.load(folder / "model.onnx", load_external_data=False)
    weight = next(tensor for tensor in graph.graph.initializer if tensor.external_data)
    weight.external_data[0].value = outside("model.onnx.data")
    (folder / "model.onnx").write_bytes(graph.SerializeToString())
    reseal(folder)
    with pytest.raises(bridge.BundleError, match="outside the bundle"):
        bridge.load(folder, "onnxruntime")

    with_plans(folder, file=outside("model.plan"))
    with pytest.raises(bridge.BundleError, match="outside the bundle"):
        bridge.load(folder)


def test_link_out_of_the_bundle_is_refused_but_a_link_to_it_is_not(folder):
    (folder.parent / "link").symlink_to(folder)
    bridge.load(folder.parent / "link")
    (folder / "model.plan").symlink_to((folder / "model.plan").rename(folder.parent / "plan"))
    with pytest.raises(bridge.BundleError, match="link to a file outside"):
        bridge.load(folder)


def test_reference_cases_are_pytorchs_and_cover_every_profile(folder):
    manifest = bundle.Manifest.read(folder)
    assert all(any(p.holds(case.sizes) for case in manifest.cases) for p in manifest.profiles)
    for index in range(len(manifest.cases)):
        inputs, (scores, _) = bundle.read_case(folder, manifest, index)
        expected = tagger()[0](*map(torch.from_numpy, inputs))["scores"].detach()
        np.testing.assert_allclose(scores, expected, atol=1e-6)
