import collections
import os
import shutil
import stat
import threading

import pytest

import bridge
from bridge import bundle
from bridge.bundle import folders
from bundles import contents, copy_of_tagger, reseal, start_python

# Forks one writer for each line of input, and kills it at a random moment. A writer publishes two
# bundles in turn without a pause, so that every moment is one of writing.
KILLER = """
import itertools, os, random, signal, sys, time, timeit
from pathlib import Path
from bridge import bundle
first, second, destination = map(Path, sys.argv[1:])
chooser = random.Random(0)
publish = lambda: bundle.publish(first, destination, keep_others=True)
seconds = min(timeit.repeat(publish, number=1, repeat=3))
for _ in sys.stdin:
    if not (writer := os.fork()):
        for source in itertools.cycle([second, first]):
            bundle.publish(source, destination, keep_others=True)
    time.sleep(chooser.uniform(0, 3 * seconds))
    os.kill(writer, signal.SIGKILL)
    print(os.waitstatus_to_exitcode(os.waitpid(writer, 0)[1]), flush=True)
"""

# Publishes with a limit on the size of files, which fails as a full disk does.
WITH_LITTLE_SPACE = """
import resource, sys
from pathlib import Path
from bridge import BundleError, bundle
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
try:
    bundle.publish(*map(Path, sys.argv[1:]), keep_others=True)
except BundleError as error:
    print(error)
"""


@pytest.fixture
def versions(tmp_path):
    """Two bundles, each with a file that the other lacks, and one that differs."""
    made = [copy_of_tagger(tmp_path / name) for name in ("first", "second")]
    for folder in made:
        # No test here runs the plan, and its megabytes would be flushed hundreds of times.
        os.truncate(folder / "model.plan", 50_000)
        (folder / f"{folder.name}.bin").write_bytes(os.urandom(100_000))
        (folder / "version.txt").write_text(folder.name)
        reseal(folder)
    return made


@pytest.fixture(params=["alone", "beside the user's file"])
def destination(request, tmp_path, versions):
    """Holds the first version. With a file of the user's in it, it must be replaced from inside."""
    folder = tmp_path / "out" / "bundle"
    bundle.publish(versions[0], folder)
    if request.param != "alone":
        (folder / "notes.txt").write_text("mine")
    return folder


def users_files(folder):
    return {name: data for name, data in contents(folder).items() if name == "notes.txt"}


def test_a_hundred_kills_lose_no_bundle(versions, destination):
    mine, seen = users_files(destination), collections.Counter()
    with start_python(KILLER, *versions, destination, stdin=-1) as killer:
        for _ in range(100):
            print(file=killer.stdin, flush=True)
            assert killer.stdout.readline() == "-9\n"
            whole = bridge.load(destination, "onnxruntime").path
            version = (whole / "version.txt").read_text()
            assert contents(whole).items() >= contents(versions[0].with_name(version)).items()
            seen[version] += 1
    assert seen["second"], "no writer got far enough to finish"

    bundle.publish(versions[1], destination, keep_others=True)
    assert contents(destination) == contents(versions[1]) | mine
    assert os.listdir(destination.parent) == ["bundle"]


def test_full_disk_leaves_the_earlier_bundle(versions, destination):
    before = contents(destination.parent)
    message, _ = start_python(WITH_LITTLE_SPACE, versions[1], destination).communicate()
    assert "could not be written" in message
    assert contents(destination.parent) == before


def test_readers_and_writers_at_once_see_whole_bundles(versions, destination):
    def write(source):
        for _ in range(10):
            bundle.publish(source, destination, keep_others=True)

    writers = [threading.Thread(target=write, args=[source]) for source in versions]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert bridge.load(destination, "onnxruntime").report.model == "Tagger"
    assert (destination / "version.txt").read_text() in ("first", "second")


def test_file_system_that_cannot_trade_folders(versions, destination, monkeypatch):
    monkeypatch.setattr(folders, "_trade", lambda new, old: False)
    expected = contents(versions[1]) | users_files(destination)
    bundle.publish(versions[1], destination, keep_others=True)
    assert contents(destination) == expected
    assert not list(destination.parent.rglob(".*"))


def test_working_folder_stays_the_same_folder(versions, destination, monkeypatch):
    monkeypatch.chdir(destination)
    bundle.publish(versions[1], destination, keep_others=True)
    assert "second.bin" in os.listdir(".")


@pytest.mark.parametrize("name", ["notes.txt", "model.onnx", "manifest.json", "sub/model.plan"])
def test_folder_with_other_files_is_refused(versions, tmp_path, name):
    mine = tmp_path / "mine" / name
    mine.parent.mkdir(parents=True)
    mine.write_text('{"name": "mine"}')
    with pytest.raises(bridge.BundleError, match="not a bundle's"):
        bundle.publish(versions[0], tmp_path / "mine")
    assert contents(tmp_path / "mine") == {name: b'{"name": "mine"}'}


def test_users_file_is_never_overwritten(versions, destination):
    (destination / "second.bin").write_text("mine")
    before = contents(destination)
    for keep_others in (False, True):
        with pytest.raises(bridge.BundleError, match="second.bin"):
            bundle.publish(versions[1], destination, keep_others=keep_others)
    assert contents(destination) == before


def test_bundle_with_a_damaged_manifest_can_be_replaced(versions, tmp_path):
    damaged = copy_of_tagger(tmp_path / "damaged")
    (damaged / "manifest.json").write_text("{")
    bundle.publish(versions[0], damaged)
    assert contents(damaged) == contents(versions[0])


def test_others_may_read_a_bundle_as_the_umask_allows(versions, tmp_path):
    versions[0].chmod(0o700)
    bundle.publish(versions[0], tmp_path / "published")
    (tmp_path / "plain").mkdir()
    assert len({stat.S_IMODE((tmp_path / n).stat().st_mode) for n in ("published", "plain")}) == 1


def test_file_in_the_way_is_refused(versions, tmp_path):
    shutil.copy(versions[0] / "version.txt", tmp_path / "file")
    for destination in (tmp_path / "file", tmp_path / "file" / "bundle"):
        with pytest.raises(bridge.BundleError, match="is a file"):
            bundle.check_destination(destination)
