"""Buckets as a user meets them. The rules for padding are tested with the graph tools."""

import functools
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import bridge
from bridge import bundle
from bridge.builder.buckets import choice
from bridge.runtime.copies import levels
from bridge.shapes import Profile
from bucket_models import AXES, LAYERS, inputs, random_model, warped
from bundles import converted
from graph_fixes.padded.padder import Padder
from models import BACKEND, HAS_GPU, assert_matches, convert, moved
from padding import assert_padding_changes_nothing, every_size, fixed_graph

RANGES = {"batch": (1, 2, 3), "seq": (1, 5, 12)}
SEEDS = range(int(os.environ.get("ONNX_BRIDGE_SEEDS", "5")))


def steps_of(report):
    return {each.size: each.steps for each in report.buckets}


def bucketed(model, buckets=None, **settings):
    settings = {"dynamic_shapes": AXES, "profiles": RANGES, **settings}
    return convert(model, inputs(2, 5), options={"buckets": buckets}, **settings)


@functools.cache
def encoder():
    """With weights that are large enough for the buckets to share."""
    torch.manual_seed(0)
    wide = [nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 512), nn.Linear(512, 8)]
    model = nn.Sequential(
        LAYERS["masked"](), *wide, LAYERS["last states"](), LAYERS["mean"]()
    ).eval()
    options = {"buckets": {"batch": [1], "seq": [4, 8, 100]}}
    settings = {"dynamic_shapes": AXES, "profiles": RANGES, "options": options}
    return model, converted("encoder", model, inputs(2, 5), precision="fp16", **settings)


def test_listed_steps_are_reported_and_checked():
    model, folder = encoder()
    engine = bridge.load(folder, BACKEND)

    assert steps_of(engine.report) == {"batch": [1, 3], "seq": [4, 8, 12]}
    assert "seq is padded to 4, 8, 12" in str(engine.report)
    assert engine.report.passed("padding") and engine.report.passed("buckets") == HAS_GPU
    for sizes in every_size({"batch": (1, 3), "seq": (1, 12)}):
        assert_matches(engine, model, *inputs(**sizes))


def test_buckets_share_the_graphs_weights():
    buckets = bundle.Manifest.read(encoder()[1]).buckets
    assert [(w.file, sorted(w.shape)) for w in buckets.weights.values()] == [
        ("model.onnx.data", [256, 512])
    ]


@pytest.mark.gpu
def test_a_very_large_weight_of_odd_width_is_read_where_it_lies(tmp_path):
    model = nn.Linear(1024, 16387)
    settings = {"dynamic_shapes": ({0: "batch"},), "profiles": {"batch": (1, 2, 3)}}
    settings |= {"options": {"buckets": {"batch": [1]}}, "output_dir": tmp_path}
    engine = convert(model, (torch.randn(2, 1024),), precision="fp16", **settings)

    scratch = [slot.plan.scratch_size for slot in engine.on_gpu.buckets.calls.slots]
    assert len(scratch) == 2 and max(scratch) < model.weight.numel()
    for batch in (1, 2, 3):
        assert_matches(engine, model, torch.randn(batch, 1024))


@pytest.mark.slow
def test_a_rebuild_keeps_the_buckets_or_takes_others(tmp_path):
    folder = shutil.copytree(encoder()[1], tmp_path / "bundle")
    shutil.rmtree(folder / "buckets")
    fewer = bridge.Options(buckets={"batch": [3], "seq": [6]})
    assert steps_of(bridge.rebuild_bundle(folder, options=fewer)) == {"batch": [3], "seq": [6, 12]}
    assert steps_of(bridge.rebuild_bundle(folder)) == {"batch": [3], "seq": [6, 12]}
    assert bridge.verify_bundle(folder, BACKEND).passed("buckets") == HAS_GPU
    assert bridge.rebuild_bundle(folder, options=bridge.Options(buckets=False)).buckets == []
    assert not (folder / "buckets").exists()


def test_a_damaged_bucket_is_named(tmp_path):
    folder = shutil.copytree(encoder()[1], tmp_path / "bundle")
    (folder / "buckets" / "0.plan").write_bytes(b"")
    with pytest.raises(bridge.BundleError, match=r"buckets/0.plan(.|\n)*rebuild"):
        bridge.load(folder)


def test_a_size_with_no_rule_stays_exact_and_its_line_is_shown():
    engine = bucketed(warped)
    batch, seq = engine.report.buckets

    assert batch.steps == [3] and not seq.steps
    assert "GridSample" in seq.why and "F.grid_sample" in seq.line.text
    for sizes in [(1, 5), (3, 5), (2, 7)]:
        assert_matches(engine, warped, *inputs(*sizes))


def test_a_rule_that_lets_padding_through_costs_the_buckets_and_not_the_result(monkeypatch):
    monkeypatch.setattr(Padder, "filled", lambda self, value, *_: value.tensor)
    model = LAYERS["mean"]()
    engine = bucketed(model)

    assert all("with padding the check" in each.why for each in engine.report.buckets)
    assert not (engine.path / "buckets").exists()
    assert_matches(engine, model, *inputs(1, 3))


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        ({"length": [4]}, "the dynamic sizes are: batch, seq"),
        ({"seq": [0]}, "whole number"),
        ({"seq": "32,64"}, "whole number"),
        ([32, 64], "give False"),
        ({"seq": range(1, 300)}, "the most is 256"),
    ],
)
def test_wrong_steps_are_named(buckets, message):
    with pytest.raises(bridge.UsageError, match=message):
        bucketed(nn.ReLU(), buckets)


def test_the_more_work_padding_wastes_the_more_buckets(all_buckets):
    def rooms(width):
        model = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, width))
        ranges = {"batch": (1, 2, 32), "seq": (1, 100, 512)}
        _, fixed = fixed_graph(model, inputs(2, 5), AXES, ranges)
        given = fixed.signature, [Profile(ranges)], fixed.target, bridge.Options()
        return [
            (box["batch"][1], box["seq"][1]) for box in choice.choose(fixed.model, *given).boxes
        ]

    assert rooms(8) == [(32, 512)]
    assert 8 < len(many := rooms(2048)) <= choice.MOST_CHOSEN
    assert many[-1] == (32, 512) and many[0][0] * many[0][1] <= 512


@pytest.mark.parametrize("seed", SEEDS)
def test_bucketed_and_exact_results_agree_at_every_size(seed):
    model, names = random_model(seed)
    print(names)
    if not HAS_GPU:
        graph = fixed_graph(model, inputs(2, 5), AXES, RANGES)
        for box in ({"batch": (1, 3), "seq": (1, 12)}, {"batch": (1, 1), "seq": (1, 4)}):
            assert_padding_changes_nothing(*graph, box, inputs)
        return
    engine = bucketed(model, {"batch": [1], "seq": [4]})
    assert steps_of(engine.report) == {"batch": [1, 3], "seq": [4, 12]}
    exact = bridge.load(engine.path, "onnxruntime")
    for sizes in every_size({"batch": (1, 3), "seq": (1, 12)}):
        assert_matches(engine, exact, *inputs(**sizes))


def test_axes_are_joined_where_no_padding_lies_between():
    assert levels([2, 5, 8], [4, 5, 8], 4) == [(320, 640)]
    assert levels([2, 3, 8], [4, 5, 8], 2) == [(48, 80), (2, 4)]
    assert levels([1, 3, 6, 7], [1, 3, 8, 9], 1) == [(7, 9), (6, 8), (3, 3)]
    assert levels([2, 1, 3], [2, 4, 5], 1) == [(3, 20), (2, 2)]


@pytest.mark.gpu
def test_tensors_padded_on_many_axes_come_and_go_whole():
    def model(x, keep):
        return x.permute(3, 1, 0, 2) + 1, ~keep

    def example(*sizes):
        return torch.randn(sizes), torch.rand(sizes) > 0.5

    axes = dict(enumerate("abcd"))
    ranges = {name: (1, 2 + axis, 5 + axis) for axis, name in axes.items()}
    engine = convert(
        model,
        example(2, 3, 4, 5),
        dynamic_shapes=(axes, axes),
        profiles=ranges,
        options={"buckets": None},
    )
    assert all(each.steps for each in engine.report.buckets)
    for sizes in [(1, 1, 1, 1), (2, 3, 4, 5), (5, 6, 7, 8), (3, 1, 7, 3), (4, 6, 2, 8)]:
        assert_matches(engine, model, *example(*sizes), tolerance=0)


@pytest.mark.gpu
def test_no_call_prepares_anything_while_another_thread_waits_for_the_gpu(capfd):
    model, folder = encoder()
    engine, done = bridge.load(folder), threading.Event()
    calls = [inputs(**sizes) for sizes in every_size({"batch": (1, 3), "seq": (1, 12)})] * 5

    def keep_waiting():
        while not done.is_set():
            torch.cuda.synchronize()
            time.sleep(1e-4)

    assert engine.backend.graph_count == 6 and "compiling" not in capfd.readouterr().err
    with ThreadPoolExecutor(5) as pool:
        waiting = pool.submit(keep_waiting)
        try:
            results = list(pool.map(lambda call: engine(*moved(call)).cpu(), calls))
        finally:
            done.set()
        waiting.result()
    assert engine.backend.graph_count == 6 and not engine.backend.lanes
    for call, result in zip(calls, results, strict=True):
        np.testing.assert_allclose(result, model(*call).detach(), 1e-2, 1e-2)


@pytest.mark.gpu
def test_kernels_for_another_gpu_are_compiled_at_load_and_then_kept(tmp_path, capfd):
    model, source = encoder()
    folder = shutil.copytree(source, tmp_path / "bundle")
    manifest, report = bundle.checked(folder)
    for kernels in folder.rglob("*.kernels"):
        kernels.write_bytes(b"for some other GPU")
    bundle.seal(folder, manifest, report)

    assert_matches(bridge.load(folder), model, *inputs(2, 7))
    assert "6 of 6" in capfd.readouterr().err
    assert_matches(bridge.load(folder), model, *inputs(2, 7))
    assert "compiling" not in capfd.readouterr().err
