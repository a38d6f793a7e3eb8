import json

import numpy as np
import pytest
import torch

import bridge
from bridge import bundle
from bridge.deploy import rebuild_bundle, verify_bundle
from bundles import contents, copy_of_tagger, reseal, start_python, tagger, with_plans
from models import BACKEND, HAS_GPU, assert_matches

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from bridge.cli import main
sys.exit(main([*sys.argv[1:], "--json"]))
"""


@pytest.fixture
def folder(tmp_path):
    return copy_of_tagger(tmp_path / "bundle")


def command(*words):
    with start_python(WITHOUT_TORCH, *words) as process:
        result = json.load(process.stdout)
    assert result["ok"] == (process.returncode == 0)
    return result


def statuses(result):
    return {check["stage"]: check["status"] for check in result["checks"]}


def spoil_weights(folder):
    weights = np.fromfile(folder / "model.onnx.data", np.float32)
    (weights * 1.5).tofile(folder / "model.onnx.data")
    reseal(folder)


def test_verify_needs_no_torch_and_passes_no_engine_that_it_did_not_run(folder):
    before = contents(folder)
    result = command("verify", folder)

    assert result["ok"] == HAS_GPU
    assert statuses(result) == (
        {"engine": "passed"} if HAS_GPU else {"graph": "passed", "engine": "not run"}
    )
    assert contents(folder) == before


def test_rebuild_mends_a_foreign_and_damaged_plan_without_torch(folder):
    with_plans(folder, version="1.0.0.21")
    (folder / "model.plan").write_bytes(b"cut short")
    (folder / "notes.txt").write_text("mine")

    assert statuses(command("rebuild", folder))["engine"] == ("passed" if HAS_GPU else "not run")
    assert bridge.load(folder).report.passed("engine") == HAS_GPU
    assert_matches(bridge.load(folder, BACKEND), tagger()[0], torch.randn(2, 30, 8), torch.ones(2))
    assert (folder / "notes.txt").read_text() == "mine"
    assert "notes.txt" not in bundle.Manifest.read(folder).files


def test_rebuild_for_another_gpu_records_it_and_leaves_the_source(folder, tmp_path):
    if HAS_GPU:
        pytest.skip("a plan for another GPU cannot be checked on this one")
    before = contents(folder)
    rebuild_bundle(folder, tmp_path / "new", options=bridge.Options(target_gpu="sm89"))

    assert bundle.checked(tmp_path / "new")[0].target_gpu == "sm89"
    assert contents(folder) == before


def test_wrong_results_fail_verify_and_are_not_written_by_rebuild(folder):
    spoil_weights(folder)
    before = contents(folder)
    with pytest.raises(bridge.VerificationError, match="differs from PyTorch at batch=1"):
        verify_bundle(folder, "onnxruntime")
    with pytest.raises(bridge.VerificationError, match="Output .* is off by"):
        rebuild_bundle(folder)
    assert contents(folder) == before


def test_record_notes_this_machine(folder):
    reseal(folder, verified=())
    report = verify_bundle(folder, BACKEND, record=True)

    (entry,) = bundle.checked(folder)[0].verified
    assert (entry.status, entry.device) == ("passed", report.gpu or "CPU")
    assert entry.passed == len(report.checks) > 3


def test_bundle_without_cases_is_never_called_verified(folder):
    reseal(folder, cases=())
    with pytest.raises(bridge.BundleError, match="no reference cases"):
        verify_bundle(folder)
    assert rebuild_bundle(folder).verdict.startswith("Not verified")
    assert not bridge.load(folder).report.passed("engine")


def test_rebuild_refuses_a_damaged_graph(folder):
    (folder / "model.onnx.data").write_bytes(b"")
    with pytest.raises(bridge.BundleError, match="model.onnx.data"):
        rebuild_bundle(folder)
