import os
import shutil
import subprocess
import sys

import pytest
import torch

import bridge
import graphs
from bridge import cache
from bridge.pipeline import evidence
from bridge.pipeline.reuse import store
from models import assert_matches, convert


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX_BRIDGE_CACHE", str(tmp_path))
    return tmp_path


def old_notes(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "notes.txt").write_text("keep")
    os.utime(folder, (0, 0))
    return folder / "notes.txt"


def test_only_the_work_of_a_killed_process_is_cleared(root):
    script = "import os, bridge.cache as c; kept = c.Workspace(); print(kept.path); os._exit(0)"
    left = subprocess.check_output([sys.executable, "-u", "-c", script], text=True).strip()
    copy = shutil.copytree(os.path.dirname(left), root / "workspaces" / "copy")
    notes, live = old_notes(root / "workspaces" / "thesis"), cache.Workspace()
    with cache.Workspace():
        assert not os.path.exists(os.path.dirname(left))
    assert notes.exists() and live.path.exists() and (copy / "files").exists()


def test_eviction_leaves_the_users_folders_and_bundles(root, monkeypatch):
    theirs = convert(lambda x: x + 1, (torch.ones(2),), output_dir=root / "bundles/my-model").path
    earlier = shutil.copytree(theirs, root / "bundles" / f"{'a' * 24}-{'b' * 24}")
    store.put("a-1", theirs)
    notes = [old_notes(root / "bundles" / name) for name in ("my-notes", "a-1")]
    size = sum(path.stat().st_size for path in theirs.iterdir())
    monkeypatch.setenv("ONNX_BRIDGE_CACHE_GB", str(1.5 * size / 1e9))
    store.put("b-1", theirs)

    assert all(path.exists() for path in notes) and (theirs / "model.plan").exists()
    assert not earlier.exists() and os.listdir(root / "bundles/a-1") == ["notes.txt"]


def test_old_failures_go_and_the_users_folders_stay(root, monkeypatch):
    model = graphs.parse("g (float[4] x) => (float[4] y) { y = my.Odd(x) }")
    model.opset_import.add(domain="my", version=1)
    monkeypatch.setattr(evidence, "_MOST_KEPT", 1)
    notes = old_notes(root / "failures" / "lab")
    for _ in range(2):
        with pytest.raises(bridge.FixError):
            convert(model)
    assert notes.exists() and len(os.listdir(root / "failures")) == 2


def test_a_hit_keeps_its_folder_while_others_clear_up():
    model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    engine = [convert(model, (x,), options={"cache": True}) for _ in range(2)][1]
    assert "From the cache" in str(engine.report)
    for folder in (engine.path, engine.path.parent):
        os.utime(folder, (0, 0))
    with cache.Workspace():
        assert (engine.path / "model.plan").exists()
    assert_matches(engine, model, x)
