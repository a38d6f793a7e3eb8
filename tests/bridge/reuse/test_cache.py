import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bridge
from bridge import cache
from bridge.export import Request
from bridge.pipeline.reuse import Entry, store
from models import Lambda, assert_matches, convert

SCALE = 2.0
ROOT = Path(bridge.__file__).parent.parent
SCRIPT = """
import sys, time, torch, bridge
torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
model = torch.nn.Sequential(torch.nn.TransformerEncoder(layer, 2), torch.nn.LSTM(32, 8))
torch.seed()
start = time.perf_counter()
engine = bridge.export_and_build(
    model, (torch.randn(2, 5, 32),), precision="fp16", output_dir=sys.argv[1],
    dynamic_shapes=({0: torch.export.Dim("batch", max=4)},),
)
print(time.perf_counter() - start, "From the cache" in str(engine.report))
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX_BRIDGE_CACHE", str(tmp_path / "cache"))


def halved(x):
    return x / 2


def rarely(x):
    return x + 1


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(4, 4)
        self.register_buffer("shift", torch.ones(4), persistent=False)
        self.table = torch.ones(4)
        self.power = 2

    def forward(self, x):
        if x.shape[0] > 100:
            x = rarely(x)
        y = halved(self.linear(x)) * SCALE * float(os.environ.get("GAIN", "1"))
        return (y + self.shift + self.table) ** self.power


def key(model, x=None, settings=None, **options):
    request = Request((torch.randn(2, 4) if x is None else x,))
    return Entry(model, request, settings, bridge.Options(**options))._key()


def is_cached(engine):
    return any("From the cache" in note for note in engine.report.notes)


def test_an_equal_model_has_an_equal_key_whatever_the_examples_values():
    assert key(Model(), torch.zeros(2, 4)) == key(Model(), verbose=True)
    assert not key(Model()).startswith("None")


THIS = sys.modules[__name__]
CHANGES = {
    "weight": lambda model, patch: model.linear.weight.data[1, 2].add_(1e-6),
    "buffer": lambda model, patch: model.shift.mul_(2),
    "plain tensor": lambda model, patch: model.table.mul_(2),
    "attribute": lambda model, patch: setattr(model, "power", 3),
    "hook": lambda model, patch: model.linear.register_forward_hook(lambda m, x, y: -y),
    "global": lambda model, patch: patch.setattr(THIS, "SCALE", 2.0001),
    "environment": lambda model, patch: patch.setenv("GAIN", "1.0001"),
    "helper": lambda model, patch: patch.setattr(THIS, "halved", lambda x: x / 2.0001),
    "helper on another branch": lambda model, patch: patch.setattr(THIS, "rarely", halved),
    "forward": lambda model, patch: patch.setattr(Model, "forward", lambda self, x: x),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_has_another_key(change, monkeypatch):
    before, model = key(Model()), Model()
    CHANGES[change](model, monkeypatch)
    assert key(model) != before


def test_settings_are_in_the_key():
    keys = [
        key(Model()),
        key(Model(), torch.randn(3, 4)),
        key(Model(), settings="fp16"),
        key(Model(), verify=False),
        key(Model(), target_gpu="sm89"),
        key(Model(), tolerance=bridge.Tolerance(1e-4)),
    ]
    assert len(set(keys)) == len(keys)


@pytest.mark.slow
def test_a_language_model_has_one_key_in_every_process():
    script = """
import torch, transformers, bridge
from bridge.export import Request
from bridge.pipeline.reuse import Entry
torch.manual_seed(0)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=24, vocab_size=50))
print(Entry(model, Request((torch.ones(1, 4, dtype=torch.long),)), None, bridge.Options())._key())
"""
    command = [sys.executable, "-c", script]
    first, second = (
        subprocess.check_output(command, cwd=ROOT, env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second
    assert not first.startswith(b"None")


@pytest.mark.slow
@pytest.mark.alone
def test_a_new_process_is_ready_much_sooner(tmp_path):
    runs = []
    for name in ("first", "second"):
        command = [sys.executable, "-c", SCRIPT, str(tmp_path / name)]
        seconds, cached = subprocess.check_output(command, cwd=ROOT, text=True).split()
        runs.append((float(seconds), cached))

    assert [cached for _, cached in runs] == ["False", "True"]
    assert runs[1][0] < runs[0][0] / 2
    assert bridge.load(tmp_path / "second", "onnxruntime")(torch.randn(3, 5, 32))[0].shape[0] == 3


def test_damage_and_an_example_that_overflows_are_misses():
    model, x = Lambda(lambda x: (x * 64) / 128), torch.randn(300)
    settings = {"precision": "fp16", "options": {"cache": True}}
    assert not is_cached(convert(model, (x,), **settings))
    assert is_cached(convert(model, (x + 1,), **settings))

    next((cache.root() / "bundles").glob("*/model.plan")).write_bytes(b"cut")
    assert not is_cached(convert(model, (x,), **settings))

    engine = convert(model, (x * 2000,), **settings)
    assert not is_cached(engine)
    assert_matches(engine, model, x * 2000)


def test_the_least_recently_used_bundles_go_first(tmp_path, monkeypatch):
    folder = convert(halved, (torch.randn(2),), output_dir=tmp_path / "bundle").path
    size = sum(path.stat().st_size for path in folder.iterdir())
    monkeypatch.setenv("ONNX_BRIDGE_CACHE_GB", str(2.5 * size / 1e9))
    store.put("a-1", folder)
    store.put("b-1", folder)
    store.fetch("a-1", tmp_path / "copy")
    store.put("c-1", folder)

    assert [store.has_any(name) for name in "abc"] == [True, False, True]
