"""A library, driver or option that cannot work is named before the export starts."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import bridge
from bridge import trt
from bridge.trt.gpus import Gpu
from bundles import start_python
from graph_fixes import quirks
from models import HAS_GPU, convert

H100 = Gpu("NVIDIA H100", (9, 0), 13)


@pytest.fixture
def library():
    return trt.library(trt.choose())


class NeverRun(torch.nn.Module):
    def forward(self, x):
        raise AssertionError("the export started")


def test_a_release_that_refuses_the_gpu_is_named(library, monkeypatch):
    trt.require_fit(library, H100)
    monkeypatch.setattr(library, "quirks", quirks.of("tensorrt_rtx", "1.7.1.3"))
    trt.require_fit(library, replace(H100, capability=(8, 9)))
    with pytest.raises(bridge.UsageError, match=f"H100(.|\n)*pip install {quirks.RECOMMENDED}"):
        trt.require_fit(library, H100)


def test_a_driver_that_is_too_old_is_named(library):
    with pytest.raises(bridge.UsageError, match="CUDA 13, which needs NVIDIA driver 580"):
        trt.require_fit(library, replace(H100, newest_cuda=12))


def test_a_release_with_no_row_is_noted_in_the_report(library, monkeypatch):
    monkeypatch.setattr(library, "quirks", quirks.CAUTIOUS)
    notes = convert(torch.nn.ReLU(), (torch.ones(2),)).report.notes
    assert any("every workaround is applied" in note for note in notes)


def test_a_package_named_tensorrt_that_does_not_import_is_passed_over(tmp_path):
    (tmp_path / "tensorrt.py").write_text("raise OSError('libnvinfer.so.10: no such file')")
    script = "from bridge import trt; print(trt.choose())"
    with start_python(script, cwd=tmp_path) as child:
        assert child.stdout.read().strip() == "tensorrt_rtx"


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_a_library_that_builds_for_the_gpu_that_it_finds_needs_one(library, monkeypatch):
    monkeypatch.setattr(library, "quirks", quirks.CLASSIC)
    with pytest.raises(bridge.UsageError, match="needs a GPU to build"):
        trt.choose.__wrapped__(library.name)


def test_plugins_are_refused_by_a_library_that_takes_none():
    with pytest.raises(bridge.UsageError, match="takes no plugins"):
        convert(NeverRun(), (torch.ones(2),), options={"plugins": sys.executable})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("build_timeout", "60"),
        ("device", "gpu"),
        ("device", -1),
        ("max_cuda_graphs", 1.5),
        ("max_data_size", True),
        ("skip_passes", [1]),
        ("extra_passes", [print]),
        ("plugins", 3),
        ("target_gpu", object()),
        ("verify", "no"),
        ("backend", ["tensorrt"]),
        ("tolerance", 0.1),
    ],
)
def test_an_option_of_a_wrong_type_is_named(name, value):
    with pytest.raises(bridge.UsageError, match=name):
        bridge.Options(**{name: value})


def test_options_as_people_write_them_mean_the_same():
    assert {bridge.Options(target_gpu=gpu).target_gpu for gpu in (89, 8.9, (8, 9))} == {"sm89"}
    devices = "cuda:1", torch.device("cuda", 1), np.int64(1)
    assert {bridge.Options(device=device).device for device in devices} == {1}
    options = {"target_gpu": None if HAS_GPU else 89, "build_timeout": None, "skip_passes": None}
    assert convert(torch.nn.ReLU(), (torch.ones(2),), options=options).report.passed("graph")
