"""version_1 is Sequential(Linear(20, 16), ReLU()) in the first format. Never write it again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import bridge
from bridge import trt
from models import BACKEND, HAS_GPU

FOLDER = Path(__file__).with_name("version_1")


def test_it_loads_and_gives_what_pytorch_gave():
    output = bridge.load(FOLDER, "onnxruntime")(np.ones((1, 20), np.float32))
    np.testing.assert_allclose(output[0, :6], [0, 0, 0, 0.79358876, 0, 0], atol=1e-6)
    assert bridge.verify_bundle(FOLDER, "onnxruntime").passed("graph")


def test_it_is_rebuilt_for_this_machine(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "bundle")
    assert bridge.rebuild_bundle(folder).passed("engine") == HAS_GPU
    assert bridge.verify_bundle(folder, BACKEND).passed("engine" if HAS_GPU else "graph")


def test_its_plan_loads_under_its_own_release_and_else_the_error_names_rebuild():
    if trt.library(trt.choose()).version != "1.5.0.114":
        with pytest.raises(bridge.BundleError, match=r"1\.5\.0\.114(.|\n)*onnx-bridge rebuild"):
            bridge.load(FOLDER)
        return
    assert bridge.load(FOLDER).report.precision == "fp32"
    assert bridge.verify_bundle(FOLDER).passed("engine") == HAS_GPU
