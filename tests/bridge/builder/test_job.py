import os
import signal
import time

import psutil
import pytest

import bridge
import graph_fixes
from bridge import bundle
from bridge.builder.engine_graph import engine_graph
from bridge.builder.job import BuildJob
from bundles import contents, copy_of_tagger, start_python

EXPORT = """
import signal, sys, bridge
# Tests that run in the background inherit an ignored Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
bridge.export_and_build(
    sys.argv[1], profiles={"batch": (1, 2, 4), "seq": (1, 2, 4)}, output_dir=sys.argv[2]
)
"""


@pytest.fixture
def folder(tmp_path):
    return copy_of_tagger(tmp_path / "bundle")


def job_for(folder, **options):
    manifest = bundle.Manifest.read(folder)
    stored, chosen = folder / "model.onnx", bridge.Options(**options)
    graph = engine_graph(graph_fixes.load(stored), manifest.signature, manifest.profiles, chosen)
    return BuildJob(graph, stored, folder / "new.plan", manifest.signature, [0, 1], chosen)


def builder_of(parent):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        for child in psutil.Process(parent).children():
            if child.status() != "zombie" and "bridge.builder.child" in child.cmdline():
                return child
        time.sleep(0.005)
    raise TimeoutError("no builder started")


@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGSEGV, "Segmentation fault"), (signal.SIGKILL, "memory")]
)
def test_crash_becomes_an_error(folder, number, message):
    before = contents(folder)
    with pytest.raises(bridge.BuildError, match=message), job_for(folder) as job:
        builder_of(os.getpid()).send_signal(number)
        job.result()
    assert contents(folder) == before


def test_hang_becomes_an_error_and_the_builder_is_ended(folder):
    with pytest.raises(bridge.BuildError, match="within 1 seconds"):  # noqa: SIM117
        with job_for(folder, build_timeout=1) as job:
            builder = builder_of(os.getpid())
            builder.suspend()
            job.result()
    assert not builder.is_running()


def test_full_disk_is_named(folder):
    (folder / "new.plan").symlink_to("/dev/full")
    with pytest.raises(bridge.BuildError, match="No space left"), job_for(folder) as job:
        job.result()


def test_ctrl_c_stops_promptly_and_leaves_nothing(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX_BRIDGE_CACHE", str(tmp_path / "cache"))
    with start_python(EXPORT, folder / "model.onnx", tmp_path / "out", process_group=0) as user:
        builder = builder_of(user.pid)
        builder.suspend()
        os.killpg(user.pid, signal.SIGINT)
        try:
            assert user.wait(timeout=10) == -signal.SIGINT
        finally:
            user.kill()
    assert not builder.is_running()
    assert not contents(tmp_path / "cache")
    assert not list(tmp_path.glob("*out*"))
