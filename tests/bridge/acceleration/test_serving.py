"""One small application, accelerated once: what its calls do afterwards."""

import collections
import contextlib
import copy
import dataclasses
import inspect
import pickle
import shutil
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import bridge
from bridge import pipeline
from models import BACKEND, DEVICE

OPTIONS = bridge.Options(backend=BACKEND, buckets=False)
SETTINGS = {"offset": 0.0}


@dataclasses.dataclass
class Encoded:
    tokens: torch.Tensor
    pooled: torch.Tensor


class Encoder(nn.Module):
    period = 100

    def __init__(self):
        super().__init__()
        self.first, self.second, self.scale = nn.Linear(6, 16), nn.Linear(16, 4), 2.0
        self.table, self.gain_2, self.label, self.count = np.ones(2), 1.0, "unread", 0

    def forward(self, x, step, squash=False):
        self.count += 1
        tokens = self.second((self.first(x) + step / self.period).relu()) * self.scale
        tokens = tokens * getattr(self, f"gain_{len(self.table)}") + SETTINGS["offset"]
        tokens = tokens * torch.from_numpy(self.table).to(tokens).sum()
        tokens = tokens.tanh() if squash else tokens
        return Encoded(tokens, tokens.mean(1))


class Moody(nn.Module):
    """Branches on its data, so only its part converts."""

    def __init__(self):
        super().__init__()
        self.encoder = Encoder()

    def forward(self, x, step):
        return self.encoder(x if x.sum() > 0 else -x, step)


class App:
    def __init__(self):
        torch.manual_seed(0)
        self.models = {"moody": Moody().eval().to(DEVICE)}
        self.encoder = self.models["moody"].encoder

    @torch.no_grad()
    def __call__(self, x):
        return [self.models["moody"](x, step).pooled for step in (1, 5, torch.tensor(9))]


def frames(batch=3, length=5):
    return torch.randn(batch, length, 6, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def accelerated(app, folder, **more):
    settings = {"profiles": {"batch": (1, 3, 4)}, "output_dir": folder, "options": OPTIONS}
    return bridge.accelerate(app, lambda: app(frames()), **settings | more)


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-2, atol=1e-2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fast")
    accelerated(App(), folder).restore()
    return folder


@pytest.fixture
def app():
    return App()


@pytest.fixture
def loading(folder, monkeypatch):
    monkeypatch.delattr(pipeline, "export_and_build")
    return folder


@pytest.fixture
def fast(app, loading):
    with accelerated(app, loading) as fast, warnings.catch_warnings():
        warnings.simplefilter("error", bridge.FallbackWarning)
        yield fast


@contextlib.contextmanager
def falling_back(fast, words, calls=1):
    before = fast.calls
    with pytest.warns(bridge.FallbackWarning, match=words) as caught:
        yield
    assert len(caught) == 1
    assert fast.calls == {"engine": before["engine"], "pytorch": before["pytorch"] + calls}


def test_the_part_of_a_refused_module_is_swapped(app, fast):
    assert list(fast.engines) == ["encoder"]
    assert fast.calls == {"engine": 0, "pytorch": 0}
    assert_close(app(frames(2, 300)), App()(frames(2, 300)))
    assert fast.calls == {"engine": 3, "pytorch": 0}
    with torch.no_grad():
        assert type(app.encoder(x=frames(), step=torch.tensor(3, dtype=torch.int32))) is Encoded


def test_the_report_says_what_stayed_and_why(fast, folder):
    for text in (str(fast.report), fast.report._repr_html_(), (folder / "report.html").read_text()):
        assert "control flow depends on its data" in text
        assert "test_serving.py" in text
        assert "batch 1 to 4" in text
        assert "times as fast" in text
    moody, encoder = fast.report.parts
    assert (moody.place, encoder.place, encoder.calls) == ("PyTorch", "swapped", 3)
    assert 0 < encoder.share <= 1


def test_the_report_claims_no_comparison_where_run_returns_nothing(app, loading):
    def run():
        app(frames())

    profiles = {"batch": (1, 3, 4)}
    with bridge.accelerate(
        app, run, profiles=profiles, output_dir=loading, options=OPTIONS
    ) as fast:
        assert fast.engines and "result was not compared" in str(fast.report)


def test_a_large_batch_is_split(app, fast):
    assert_close(app(frames(501)), App()(frames(501)))
    assert fast.calls == {"engine": 3, "pytorch": 0}


def test_a_length_past_the_range_warns_once_with_the_range_for_it(app, fast):
    with falling_back(fast, r"profiles=\{'seq': \(1, 5, 600\)\}", calls=6):
        assert_close(app(frames(9, 600)), App()(frames(9, 600)))
        app(frames(1, 700))


@pytest.mark.parametrize("arguments", [(1, True), (0.5,)])
def test_a_new_form_of_call_runs_in_pytorch(app, fast, arguments):
    with falling_back(fast, "form that run"), torch.no_grad():
        found, wanted = (each.encoder(frames(), *arguments).tokens for each in (app, App()))
    assert torch.equal(found, wanted)


def test_gradients_come_from_pytorch(app, fast):
    with falling_back(fast, "Gradients"):
        app.encoder(frames(), 1).pooled.sum().backward()
    assert app.encoder.first.weight.grad.any()


def replace_weight(encoder):
    encoder.second.bias = nn.Parameter(encoder.second.bias + 1)


CHANGES = {
    "load_state_dict": lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}),
    "one element through data": lambda m: m.second.weight.data[1, 2].add_(5),
    "new data": lambda m: setattr(m.second.bias, "data", m.second.bias.data + 1),
    "new parameter": replace_weight,
    "new part": lambda m: setattr(m, "second", nn.Sequential(m.second, nn.Tanh()).eval()),
    "setting": lambda m: setattr(m, "scale", 3.0),
    "setting with a computed name": lambda m: setattr(m, "gain_2", 3.0),
    "setting that hides the class's": lambda m: setattr(m, "period", 3),
    "array": lambda m: m.table.fill(3),
    "hook": lambda m: m.first.register_forward_hook(lambda *call: call[2] * 2),
    "training": lambda m: m.second.train(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_module_never_gets_stale_results(app, fast, change):
    plain = App()
    app(frames())
    change(app.encoder), change(plain.encoder)
    with falling_back(fast, "changed|hook|training", calls=3):
        assert all(map(torch.equal, app(frames()), plain(frames())))


@pytest.mark.parametrize("name", ["offset", "period"])
def test_nor_does_one_whose_globals_or_class_have_changed(app, fast, monkeypatch, name):
    if name in SETTINGS:
        monkeypatch.setitem(SETTINGS, name, 5.0)
    else:
        monkeypatch.setattr(Encoder, name, 5)
    with falling_back(fast, name, calls=3):
        assert all(map(torch.equal, app(frames()), App()(frames())))


def test_what_no_call_reads_may_change(app, fast):
    app.encoder.label, app.encoder.latest, app.encoder.count = "new", frames(), 0
    app(frames())
    assert fast.calls == {"engine": 3, "pytorch": 0}
    assert "no longer write count" in str(fast.report)


def test_what_training_writes_is_not_excused(app, fast):
    def learn(*_):
        app.encoder.scale += 1

    hook = app.encoder.first.register_forward_hook(learn)
    with falling_back(fast, "hook", calls=3):
        app(frames())
    hook.remove()
    with falling_back(fast, "scale has changed", calls=3):
        app(frames())


def test_threads_share_the_engine(app, fast):
    found = {}
    threads = [
        threading.Thread(target=lambda n=n: found.update({n: app(frames(n))})) for n in range(1, 9)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(found, {n: App()(frames(n)) for n in range(1, 9)})
    assert fast.calls == {"engine": 24, "pytorch": 0}


def test_an_engine_that_the_run_never_reaches_is_not_reported_as_swapped(app, loading, tmp_path):
    def run():
        app.encoder.scale = 3.0
        result = app(frames())
        app.encoder.scale = 2.0
        return result

    own, profiles = shutil.copytree(loading, tmp_path / "fast"), {"batch": (1, 3, 4)}
    with pytest.warns(bridge.FallbackWarning, match="takes no call of run.*scale has changed"):
        fast = bridge.accelerate(app, run, profiles=profiles, output_dir=own, options=OPTIONS)
    assert not fast.engines and attributes(app) == attributes(App())


def test_an_engine_that_started_ahead_of_the_guard_gives_no_stale_result():
    model, x = torch.nn.Linear(256, 256).to(DEVICE).eval(), torch.randn(4, 256, device=DEVICE)
    with torch.no_grad(), bridge.accelerate(model, lambda: model(x), options=OPTIONS) as fast:
        model(x)
        model.bias += 1
        with pytest.warns(bridge.FallbackWarning, match="bias has changed"):
            actual = model(x)
        torch.testing.assert_close(actual, x @ model.weight.T + model.bias)
        assert fast.calls == {"engine": 1, "pytorch": 1}


def test_the_engine_comes_back_with_its_weights(app, fast):
    saved = copy.deepcopy(app.encoder.state_dict())
    app.encoder.first.weight.data += 1
    with falling_back(fast, "first.weight has changed", calls=3):
        app(frames())
    app.encoder.load_state_dict(saved)
    app.encoder.to(DEVICE).eval()
    app(frames())
    assert fast.calls["engine"] == 3


def test_the_module_looks_and_copies_as_before(app, fast):
    seen = []
    app.encoder.register_forward_hook(lambda *call: seen.append(call[2].pooled))
    assert all(map(torch.equal, app(frames()), seen)) and len(seen) == 3
    app.encoder._forward_hooks.clear()
    assert inspect.signature(app.encoder.forward) == inspect.signature(Encoder().forward)
    for other in (copy.deepcopy(app), pickle.loads(pickle.dumps(app))):
        assert other.encoder.forward.__self__ is other.encoder
        assert_close(other(frames()), seen)
    assert fast.calls == {"engine": 3, "pytorch": 0}


def attributes(app):
    return [sorted(vars(module)) for module in app.models["moody"].modules()]


def test_restore_undoes_it_all(app, loading):
    state = torch.get_rng_state()
    accelerated(app, loading)
    fast = accelerated(app, loading)
    assert torch.equal(state, torch.get_rng_state())
    fast.restore(), fast.restore()
    assert attributes(app) == attributes(App())
    assert all(map(torch.equal, app(frames()), App()(frames())))


@pytest.mark.parametrize("failing_run", [1, 2, 3])
def test_an_interruption_leaves_the_target_as_it_was(app, loading, failing_run):
    runs = collections.Counter()

    def run():
        runs.update("x")
        if runs["x"] == failing_run:
            raise KeyboardInterrupt
        return app(frames())

    with pytest.raises(KeyboardInterrupt):
        profiles = {"batch": (1, 3, 4)}
        bridge.accelerate(app, run, profiles=profiles, output_dir=loading, options=OPTIONS)
    assert attributes(app) == attributes(App())


def test_a_result_that_the_engines_change_is_refused(app, loading):
    def run():
        return app(frames()), type(vars(app.encoder).get("forward")).__name__ == "Swap"

    with pytest.raises(bridge.VerificationError, match=r"result\[1\] is True, not False"):
        profiles = {"batch": (1, 3, 4)}
        bridge.accelerate(app, run, profiles=profiles, output_dir=loading, options=OPTIONS)
    assert attributes(app) == attributes(App())


def test_an_application_that_leaves_gradients_on_gets_engines_and_gradients(app, loading):
    def run(app=app):
        return [app.models["moody"](frames(), step).pooled for step in (1, torch.tensor(9))]

    plain, profiles = App(), {"batch": (1, 3, 4)}
    fast = bridge.accelerate(app, run, profiles=profiles, output_dir=loading, options=OPTIONS)
    loss = run()[0].square().sum()
    assert fast.calls == {"engine": 2, "pytorch": 0}
    with falling_back(fast, "backward"):
        loss.backward()
    run(plain)[0].square().sum().backward()
    assert_close(app.encoder.first.weight.grad, plain.encoder.first.weight.grad)


def test_freed_originals_raise_and_come_back(app, loading):
    with accelerated(app, loading, free_originals=True):
        weight = app.encoder.first.weight
        assert (weight.shape, weight.untyped_storage().nbytes()) == ((16, 6), 4)
        assert_close(app(frames(9)), App()(frames(9)))
        for use in (
            lambda: app(frames(1, 600)),
            lambda: app.encoder.first(frames()),
            app.encoder.state_dict,
            lambda: app.encoder.load_state_dict(App().encoder.state_dict()),
        ):
            with pytest.raises(bridge.RunError, match="freed"):
                use()
    assert all(map(torch.equal, app(frames()), App()(frames())))


def test_other_weights_are_converted_anew_and_replace_the_old(app, folder, tmp_path):
    own = shutil.copytree(folder, tmp_path / "fast")
    (own / "notes.txt").write_text("mine")
    app.encoder.second.bias.data += 1
    wanted = app(frames())
    with accelerated(app, own) as fast:
        assert_close(app(frames()), wanted)
        assert fast.calls["engine"] == 3 and not fast.report.was_loaded
    assert len(list(own.glob("*/manifest.json"))) == 1
    assert (own / "notes.txt").exists()


def test_bad_arguments_are_refused_before_any_conversion(app, loading, tmp_path):
    (tmp_path / "mine.txt").touch()
    count = iter(range(9))
    for target, run, more, words in [
        (app, app(frames()), {}, "cannot be called"),
        ("a name", list, {}, "holds no nn.Module"),
        (app, list, {}, "passes no tensor"),
        (app, lambda: 1 / 0, {}, "ZeroDivisionError"),
        (app, lambda: (app(frames()), next(count)), {}, "does not repeat itself"),
        (app, list, {"precision": "int4"}, "precision"),
        (app, list, {"profiles": {"length": 3}}, "sizes are called"),
        (app, list, {"profiles": {"batch": (4, 2, 1)}}, "out of order"),
        (app, list, {"profiles": {"unet": {"batch": 1}}}, "no module's path"),
        (app, list, {"output_dir": tmp_path}, "mine.txt"),
    ]:
        with pytest.raises(bridge.BridgeError, match=words):
            bridge.accelerate(target, run, options=OPTIONS, **more)
