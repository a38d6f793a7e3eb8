"""A setting that the example does not reach still changes the key."""

import importlib
import json
import os
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

import bridge
from bridge.export import Request
from bridge.pipeline.reuse import Entry
from models import Lambda, assert_matches, convert

WINDOW = 0
package = ModuleType("package")
package.settings = ModuleType("package.settings")


class Slotted:
    __slots__ = ("window",)


class OnTheClass:
    window = 0


def nested(window):
    config = SimpleNamespace(window=window)
    for _ in range(12):
        config = SimpleNamespace(inner={"config": [config]})
    return config


def innermost(config):
    return innermost(config.inner["config"][0]) if hasattr(config, "inner") else config.window


def imported(self):
    from window_settings import WINDOW

    return WINDOW


def from_file(self):
    with open(self.file) as file:
        return int(file.read())


READERS = {
    "nested": lambda self: innermost(self.config),
    "slots": lambda self: self.config.window,
    "class": lambda self: self.config.window,
    "held module": lambda self: self.config.WINDOW,
    "global": lambda self: WINDOW,
    "package": lambda self: package.settings.WINDOW,
    "import": imported,
    "environment": lambda self: int(os.environ["WINDOW"]),
    "computed name": lambda self: int(os.getenv("window".upper())),
    "file": from_file,
    "json": lambda self: json.loads(self.file.read_text()),
}


def key(model):
    found = Entry(model, Request((torch.ones(2, 8),)), None, bridge.Options())._key()
    assert not found.startswith("None")
    return found


@pytest.mark.parametrize("source", READERS)
@pytest.mark.parametrize("is_read", [True, False], ids=["read", "on another branch"])
def test_the_key_follows_the_window(source, is_read, tmp_path, monkeypatch):
    if not is_read and source in ("computed name", "file", "json"):
        pytest.skip("known only by running the line")
    read = READERS[source]

    class Model(torch.nn.Module):
        def forward(self, x):
            return x[:, : min(x.shape[1], read(self))] if is_read or x.shape[1] > 16 else x

    def made(window):
        model = Model()
        model.file = tmp_path / "window"
        model.file.write_text(str(window))
        if source == "nested":
            model.config = nested(window)
        elif source == "slots":
            model.config = Slotted()
            model.config.window = window
        elif source == "class":
            model.config, OnTheClass.window = OnTheClass(), window
        elif source == "held module":
            model.config = package.settings
        monkeypatch.setitem(globals(), "WINDOW", window)
        monkeypatch.setitem(sys.modules, "window_settings", package.settings)
        package.settings.WINDOW = window
        if source in ("environment", "computed name"):
            monkeypatch.setenv("WINDOW", str(window))
        return model

    assert key(made(32)) == key(made(32)) != key(made(48))


def test_an_installed_model_is_keyed_by_its_globals_and_environment(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/windowed.py").write_text(
        "import os, torch\nMOST = 32\nclass Model(torch.nn.Module):\n"
        "    def forward(self, x): return x[:, : min(8, MOST, int(os.getenv('LIMIT', 64)))]\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    library = importlib.import_module("windowed")
    keys = {key(library.Model())}
    library.MOST = 48
    keys.add(key(library.Model()))
    monkeypatch.setenv("LIMIT", "40")
    assert len(keys | {key(library.Model())}) == 3


def test_a_changed_window_gives_a_new_engine(monkeypatch):
    model = Lambda(lambda x: x[:, : min(x.shape[1], int(os.environ["WINDOW"]))] + 1)
    sizes = {"dynamic_shapes": ({1: "seq"},), "profiles": {"seq": (2, 8, 64)}}
    for window in ("32", "48"):
        monkeypatch.setenv("WINDOW", window)
        engine = convert(model, (torch.randn(2, 8, 4),), **sizes, options={"cache": True})
        assert_matches(engine, model, torch.randn(2, 60, 4))
