import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import bridge
from models import BACKEND, HAS_GPU, assert_matches, convert

ROOT = Path(bridge.__file__).parent.parent
PROFILES = [{"batch": (1, 2, 8), "seq": (1, 4, 16)}, {"batch": 1, "seq": 4}]


class Tagger(torch.nn.Module):
    """Fused attention beside a loop, which TensorRT's builder cannot take as it is."""

    def __init__(self):
        super().__init__()
        self.encoder = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.rnn = torch.nn.LSTM(16, 8, batch_first=True)

    def forward(self, x):
        return self.rnn(self.encoder(x))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    model = Tagger().eval()
    engine = convert(
        model,
        (torch.randn(2, 4, 16),),
        dynamic_shapes=({0: "batch", 1: "seq"},),
        profiles=PROFILES,
        precision="fp16",
        output_dir=tmp_path_factory.mktemp("bundle"),
    )
    return model, engine


def test_a_moved_bundle_gives_the_same_in_a_new_process_without_torch(converted, tmp_path):
    _, engine = converted
    x = np.random.default_rng(0).standard_normal((3, 7, 16), np.float32)
    np.save(tmp_path / "x.npy", x)
    script = (
        "import sys, numpy, bridge\n"
        "engine = bridge.load(sys.argv[1] + '/moved', sys.argv[2])\n"
        "y, (h, c) = engine(numpy.load(sys.argv[1] + '/x.npy'))\n"
        "numpy.save(sys.argv[1] + '/y.npy', y)\n"
        "assert 'torch' not in sys.modules"
    )
    shutil.copytree(engine.path, tmp_path / "moved")
    subprocess.run([sys.executable, "-c", script, tmp_path, BACKEND], cwd=ROOT, check=True)

    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), engine(x)[0], atol=1e-3, strict=True)


def test_the_bundle_holds_no_absolute_path(converted):
    _, engine = converted
    for path in engine.path.iterdir():
        for folder in (ROOT, engine.path, os.environ["ONNX_BRIDGE_CACHE"]):
            assert f"{folder}/".encode() not in path.read_bytes(), path.name
    assert json.loads((engine.path / "manifest.json").read_text())["format_version"] == 1


def test_a_call_runs_on_the_tightest_profile(converted):
    model, engine = converted
    choose = engine.signature.choose_profile
    assert [choose({"batch": 1, "seq": seq}, engine.profiles) for seq in (4, 5)] == [1, 0]
    assert sorted(path.name for path in engine.path.glob("*.plan")) == [
        "model.plan",
        "profile1.plan",
    ]
    for seq in (4, 5):
        assert_matches(engine, model, torch.randn(1, seq, 16))


def test_a_call_outside_every_profile(converted):
    with pytest.raises(bridge.CallError, match=r"x has size 17 on axis 1 \(seq\).* 1 to 16"):
        converted[1](torch.randn(2, 17, 16))


def test_the_report_is_a_short_table(converted):
    text = str(converted[1].report)
    assert all(word in text for word in ("lstm_weights", "batch=8, seq=16", "export", "build"))
    assert len(text.splitlines()) < 25


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_with_no_gpu_the_engine_says_so(converted):
    engine = bridge.load(converted[1].path)
    assert "built but not run" in str(engine.report)
    with pytest.raises(bridge.RunError, match='backend="onnxruntime"'):
        engine(torch.randn(2, 4, 16))


def test_progress_shows_on_a_terminal_and_nothing_else_is_printed_or_left(tmp_path):
    script = (
        "import torch, bridge; bridge.export_and_build(torch.nn.GRU(2, 2), (torch.ones(3, 2),))"
    )
    ours, terminal = pty.openpty()
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TERM": "xterm"}
    environment.update(ONNX_BRIDGE_CACHE=str(tmp_path / "cache"), ONNX_BRIDGE_CACHE_GB="0")
    command = [sys.executable, "-c", script]
    child = subprocess.Popen(
        command, stdout=terminal, stderr=terminal, cwd=tmp_path, env=environment
    )
    os.close(terminal)
    shown = b""
    with (
        open(ours, "rb", buffering=0) as screen,
        pytest.raises(OSError),
    ):  # Linux's end of a terminal
        while True:
            shown += screen.read(65536) or b""

    assert child.wait() == 0
    assert b"exporting to ONNX" in shown
    assert b"Warning" not in shown and b"torchvision" not in shown
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "int8"}, "choose one of"),
        ({"options": {"skip_passes": ["lstm"]}}, "the passes are"),
        ({"options": {"target_gpu": "sm1"}}, "choose one of"),
    ],
)
def test_wrong_settings(settings, message):
    with pytest.raises(bridge.UsageError, match=message):
        convert(torch.nn.ReLU(), (torch.ones(2),), **settings)
