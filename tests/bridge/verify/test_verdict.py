import json

import numpy as np
import onnx
import pytest
import torch

import graphs
from bridge.cli import hub_models
from bridge.export.from_onnx import random_example
from bridge.report import Bucket, Check, Report, Side
from bridge.report.page import render
from bridge.signature import Input
from graph_fixes import Origin
from models import convert


def test_a_conversion_with_no_check_warns_at_the_callers_line():
    with pytest.warns(UserWarning, match="not verified") as caught:
        engine = convert(lambda x: x + 1, (torch.ones(2),), options={"verify": False})
    assert "not verified" in engine.report.verdict
    assert caught[-1].filename.endswith("models.py")


def test_sizes_that_the_reference_rejects_are_named():
    example = torch.randn(4), torch.tensor([3])
    settings = {"dynamic_shapes": {"x": {0: "seq"}}, "profiles": {"seq": (1, 4, 8)}}
    report = convert(lambda x, index: x[index], example, **settings).report
    assert "not verified: PyTorch rejected the inputs at seq=1" in report.verdict
    assert "matches" not in report.verdict

    older = {key: value for key, value in report.to_json().items() if key != "rejected"}
    assert Report.from_json(older).verdict == report.verdict


def test_a_file_with_no_example_says_so_and_takes_real_inputs(tmp_path):
    path, x = tmp_path / "m.onnx", np.full((2, 3), 7, np.float32)
    onnx.save(graphs.parse("g (float[2, 3] x) => (float[2, 3] y) { y = Tanh(x) }"), path)
    assert "on random inputs only" in convert(path).report.verdict
    for given in ({"args": {"x": x}}, {"make_inputs": lambda: x}):
        assert "random" not in str(convert(path, **given).report)


def test_a_widened_tolerance_is_in_the_verdict():
    report = Report("Net", gpu="H100", checks=[Check("engine", {}, "passed")], widened=6.0)
    assert "6 times as wide" in report.verdict


def test_every_input_of_a_made_up_example_varies():
    import transformers

    config = transformers.BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=50)
    kwargs = hub_models._example_call(transformers.BertModel(config), "", (1, 8, 8))[0]["kwargs"]
    assert len(kwargs["token_type_ids"].unique()) == 2
    specs = [Input(name, "int64", "int64", (1, 3)) for name in "abcdef"]
    assert all(len(np.unique(array)) == 2 for array in random_example(specs, {}))


def test_sides_and_buckets_are_shown_and_stored():
    line = Origin("net.py", 7, "if seq > 16:")
    buckets = [Bucket("batch", [1, 8]), Bucket("seq", [], "a mean runs over it", line)]
    report = Report("Net", sides=[Side("seq in 17..31", [line])], buckets=buckets)
    assert Report.from_json(json.loads(json.dumps(report.to_json()))) == report
    for shown in (str(report), render(report), report._repr_html_()):
        assert all(part in shown for part in ("seq in 17..31", "1, 8", "a mean runs", "net.py:7"))
