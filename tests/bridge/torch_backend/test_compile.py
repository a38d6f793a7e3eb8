import contextlib
import copy
import inspect
import subprocess
import sys
import warnings

import core_patterns
import pytest
import torch
import transformers
from torch import nn

import bridge
from bridge import torch_backend
from models import BACKEND, DEVICE, HAS_GPU, cases_of, moved


@torch.library.custom_op("bridge_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1) + 1


opaque.register_fake(torch.empty_like)


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The engine of each call that a compiled model has made."""
    torch.compiler.reset()
    seen, call = [], bridge.Engine.__call__
    monkeypatch.setattr(
        bridge.Engine, "__call__", lambda self, *args: seen.append(self) or call(self, *args)
    )
    return seen


def compiled(model, dynamic=None, **options):
    options = {"backend": BACKEND, "strict": True, "cache": False, **options}
    return torch.compile(model, backend="onnx_bridge", dynamic=dynamic, options=options)


def assert_same(fast, model, *args):
    args = moved(args)
    own = copy.deepcopy(args)
    with torch.no_grad():
        torch.testing.assert_close(fast(*args), model(*own), rtol=1e-2, atol=1e-2)
    torch.testing.assert_close(args, own, rtol=1e-2, atol=1e-2)


def layers():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(DEVICE).eval()


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    return f"test_compile.py:{first + next(i for i, line in enumerate(lines) if words in line)}"


@contextlib.contextmanager
def fallback_warnings():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in caught if w.category is torch_backend.FallbackWarning]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow] * (n != "lstm_static"))
        for n in cases_of(core_patterns)
    ],
)
def test_core_pattern(name, calls):
    case = getattr(core_patterns, name)()
    model = case.model.to(DEVICE).eval()
    # A GPU checks every point. Each may be a graph of its own, and here time is short.
    with torch._dynamo.config.patch(allow_rnn=True):
        fast = compiled(model, dynamic=bool(case.ranges))
        for sizes in case.points()[: None if HAS_GPU else 1]:
            calls.clear()
            assert_same(fast, model, *case.inputs(**sizes))
            assert calls


@pytest.mark.slow
def test_generate_builds_at_most_four_engines(calls):
    config = transformers.GPT2Config(
        n_layer=2, n_embd=64, n_head=4, vocab_size=200, initializer_range=0.2, eos_token_id=None
    )
    model = transformers.GPT2LMHeadModel(config).to(DEVICE).eval()
    prompt = torch.randint(200, (1, 5), device=DEVICE)
    settings = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 50, "pad_token_id": 0}
    expected = model.generate(prompt, **settings)
    model.forward = compiled(model.forward)
    assert model.generate(prompt, **settings).tolist() == expected.tolist()
    assert len(calls) == 50
    assert len(set(calls)) <= 4


def test_a_size_outside_the_range_builds_a_wider_engine(calls):
    model = layers()
    fast = compiled(model)
    for rows in (3, 5, 9, 1000, 7, 1500):
        assert_same(fast, model, torch.randn(rows, 8))
    fixed, first, _, wider, *_ = calls
    assert calls == [fixed, first, first, wider, wider, wider]
    assert wider in torch_backend.engines()


def test_marks_bound_the_range(calls):
    model, x = layers(), torch.randn(4, 8, device=DEVICE)
    torch._dynamo.mark_dynamic(x, 0, min=3, max=700)
    fast = compiled(model)
    for rows in (x, torch.randn(700, 8)):
        assert_same(fast, model, rows)
    assert [list(engine.profiles[0].ranges.values()) for engine in set(calls)] == [[(3, 4, 700)]]


def test_options_of_export_and_build(calls, tmp_path):
    model, asked = layers(), []
    fast = compiled(
        model,
        dynamic=True,
        dynamic_shapes=({0: "batch"},),
        profiles=[{"batch": (1, 4, 20)}, {"batch": 6}],
        make_inputs=lambda batch: asked.append(batch) or (torch.randn(batch, 8),),
        precision="fp16",
        output_dir=tmp_path,
    )
    assert_same(fast, model, torch.randn(5, 8))
    (folder,) = tmp_path.iterdir()
    engine = bridge.load(folder, BACKEND)
    assert [list(p.ranges.values()) for p in engine.profiles] == [[(2, 4, 20)], [(6, 6, 6)]]
    assert engine.report.precision == "fp16"
    assert 20 in asked


def test_engines_come_from_the_cache_for_the_same_graph_alone(calls):
    for function in (lambda x: x * x.shape[0], lambda x: x * 5):
        for is_known in (False, True):
            torch.compiler.reset()
            fast = compiled(function, dynamic=True, cache=True)
            for rows in (5, 7):
                assert_same(fast, function, torch.randn(rows, 3))
            assert any("From the cache" in note for note in calls[-1].report.notes) == is_known


def test_exported_program_module(calls):
    model, batch = layers(), torch.export.Dim("batch", max=64)
    example = (torch.randn(4, 8, device=DEVICE),)
    fast = compiled(torch.export.export(model, example, dynamic_shapes=({0: batch},)).module())
    for rows in (4, 9, 64):
        assert_same(fast, model, torch.randn(rows, 8))
    assert len(calls) == 3
    assert len(set(calls)) == 2


def with_opaque(x):
    for _ in range(2):
        x = opaque(x.sin() * 2).view(x.shape[0], -1) + x
    return x.cos()


@pytest.mark.slow
def test_an_unknown_operator_stays_in_pytorch_with_one_warning(calls):
    fast = compiled(with_opaque, strict=False)
    with fallback_warnings() as messages:
        for rows in (3, 5, 6):
            assert_same(fast, with_opaque, torch.randn(rows, 8))
    (message,) = messages
    assert message.startswith("onnx_bridge: opaque")
    assert line_of(with_opaque, "opaque(x.sin") in message
    assert len(calls) == 3 * 3


def test_strict_raises_with_the_line():
    with pytest.raises(bridge.BridgeError, match=line_of(with_opaque, "opaque(x.sin")):
        compiled(with_opaque)(torch.randn(3, 8, device=DEVICE))


def test_random_numbers_are_pytorchs(calls):
    def noisy(x):
        return nn.functional.dropout(x.exp(), 0.5) + 1

    x = torch.randn(4, 8, device=DEVICE)
    with fallback_warnings() as messages:
        torch.manual_seed(1)
        actual = compiled(noisy, strict=False)(x)
    torch.manual_seed(1)
    torch.testing.assert_close(actual, noisy(x), rtol=1e-3, atol=1e-3)
    assert ["random" in message for message in messages] == [True]
    assert len(calls) == 2


def test_a_disabled_submodule_stays_in_pytorch(calls):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.kept, self.last = layers(), layers(), layers()
            self.kept.forward = torch.compiler.disable(self.kept.forward)

        def forward(self, x):
            return self.last(self.kept(self.first(x)))

    model = Model()
    assert_same(compiled(model), model, torch.randn(2, 8))
    assert len(calls) == 2


def test_writes_views_and_strides_are_as_in_pytorch():
    def function(x):
        x.mul_(2)
        y = (x + 1).t()
        return x[1], y, y.sum()

    x = torch.randn(3, 4, device=DEVICE)
    assert_same(fast := compiled(function), function, x)
    row, y, _ = fast(x)
    assert row.data_ptr() == x[1].data_ptr()
    assert y.stride() == (1, 4)


def test_numbers_as_arguments_and_results(calls):
    def function(x, count, scale):
        return x[:, :1].repeat(1, count) * scale, x.shape[0] * 2

    fast = compiled(function, dynamic=True)
    for rows, count, scale in ((3, 4, 0.5), (5, 7, 0.5), (5, 7, 1.5), (4, 6, 2.5)):
        assert_same(fast, function, torch.randn(rows, 2), count, scale)
    assert len(set(calls)) <= 2


def test_engines_follow_their_weights(calls):
    first, second, x = layers(), layers(), torch.randn(2, 8)
    for model in (first, second, first):
        assert_same(compiled(model), model, x)
    assert calls[0] is calls[2] is not calls[1]
    for _ in range(5):
        first.load_state_dict(layers().state_dict())
        assert_same(compiled(first), first, x)
    assert calls[-1] is calls[-3]


def test_backward_is_an_error_and_inference_mode_is_not():
    model, x = layers(), torch.randn(2, 8, device=DEVICE)
    with pytest.raises(bridge.RunError, match="no gradients"):
        compiled(model)(x).relu_().sum().backward()
    with torch.inference_mode():
        assert_same(compiled(model), model, x.clone())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precison": "fp16"}, "precison"),
        ({"precision": "int3"}, "int3"),
        ({"backend": "cpu"}, "onnxruntime"),
        ({"profiles": {"batch": 4}}, "dynamic_shapes"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(bridge.UsageError, match=words):
        compiled(layers(), strict=False, **options)(torch.randn(2, 8, device=DEVICE))


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_no_silent_fallback_without_a_gpu():
    with pytest.raises(bridge.RunError, match='backend="onnxruntime"'):
        torch.compile(layers(), backend="onnx_bridge")(torch.randn(2, 8))


def test_the_entry_point_registers_the_backend(tmp_path, pytestconfig):
    metadata = tmp_path / "stand_in-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: stand-in\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[torch_dynamo_backends]\nonnx_bridge = bridge.torch_backend:compile_graph\n"
    )
    code = (
        f"import sys, torch; sys.path.append({str(tmp_path)!r}); "
        "torch.compile(abs, backend='onnx_bridge')"
    )
    subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath, check=True)
