import shlex

import pytest
import torch

import bridge
import models
import planted
from bridge.diagnose import bench, compare

pytestmark = pytest.mark.gpu


class Likelihood(torch.nn.Module):
    """With large scores it meets a real fault, once `stable_logs` is skipped."""

    def forward(self, x):
        scores = x.tanh() * 300
        totals = scores.logsumexp(-1)
        return totals.sin() + totals


def convert_likelihood(folder, **options):
    options = {"max_cuda_graphs": 0, "skip_passes": ["stable_logs"], **options}
    return models.convert(Likelihood(), (torch.randn(4, 16),), output_dir=folder, options=options)


class Warp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features = torch.nn.Conv2d(3, 8, 3, padding=1)
        self.flow = torch.nn.Conv2d(8, 2, 3, padding=1)
        self.head = torch.nn.Conv2d(8, 4, 1)

    def forward(self, image):
        features = self.features(image).relu()
        grid = self.flow(features).tanh().permute(0, 2, 3, 1)
        warped = torch.nn.functional.grid_sample(features, grid, align_corners=False)
        return self.head(warped + features).sigmoid()


def convert_warp(folder, **options):
    return models.convert(
        Warp(),
        (torch.randn(2, 3, 16, 16),),
        dynamic_shapes=({0: "batch"},),
        profiles={"batch": (1, 2, 4)},
        output_dir=folder,
        options={"max_cuda_graphs": 0, **options},
    )


def test_a_real_fault_is_located(tmp_path):
    convert_likelihood(tmp_path / "bundle", verify=False).close()
    ran = planted.command("compare", tmp_path / "bundle", "--per-layer", "--json")
    location = ran.json["location"]
    assert (ran.status, location["op"], location["confirmed"]) == (1, "ReduceLogSumExp", True)
    assert "scores.logsumexp(-1)" in location["origin"]["text"]


def test_a_real_fault_is_reduced_as_its_error_says(tmp_path, monkeypatch):
    with pytest.raises(bridge.VerificationError) as caught:
        convert_likelihood(None)
    monkeypatch.chdir(tmp_path)
    ran = planted.command(*shlex.split(str(caught.value).splitlines()[-1])[1:], "--json")
    assert [node["op"] for node in ran.json["nodes"]] == ["ReduceLogSumExp"]
    assert ran.json["script_confirmed"]


def test_a_sound_bundle_matches_its_graph_and_its_time_has_source_lines(tmp_path):
    convert_warp(tmp_path / "bundle").close()
    assert compare(tmp_path / "bundle", per_layer=True)
    result = bench(tmp_path / "bundle", seconds=0.2)
    assert 0 < result.latency.p50_ms <= result.latency.p99_ms
    named = {line.origin.text.split()[0] for line in result.slowest if line.origin.file}
    assert named >= {"features", "grid", "warped", "return"}
    assert sum(line.share for line in result.slowest) == pytest.approx(1)


def test_a_planted_fault_is_located_on_tensorrt(tmp_path):
    good = planted.saved(planted.chain(), tmp_path / "good.onnx")
    bad = planted.saved(planted.with_op(planted.chain(), 111, "Sin"), tmp_path / "bad.onnx")
    location = compare(good, f"{bad}@tensorrt", per_layer=True).location
    assert (location.origin.line, location.confirmed) == (111, True)
