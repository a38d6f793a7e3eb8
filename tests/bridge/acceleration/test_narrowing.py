"""Ranges that were guessed, and over which the model does not convert."""

import pytest
import torch
from torch import nn

import bridge
from bridge.export.sides import explore
from models import BACKEND, DEVICE

OPTIONS = bridge.Options(backend=BACKEND, buckets=False, cache=False)


class Scaled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight, self.gain = function, nn.Parameter(torch.randn(4, 4)), 1.0

    def forward(self, x):
        return self.function(self, x)


def accelerated(function, *shapes, **settings):
    model = Scaled(function).eval().to(DEVICE)
    calls = [torch.randn(shape, device=DEVICE) for shape in shapes]
    run = torch.no_grad()(lambda: [model(x) for x in calls])
    return model, bridge.accelerate(model, run, options=OPTIONS, **settings)


def reads_data_at_both_ends(model, x):
    x = x @ model.weight
    return x if 3 <= x.shape[1] <= 100 or x.sum() > 0 else -x


def rescales_once_long(model, x):
    if x.shape[1] > 100:
        model.gain = 100 / x.shape[1]
    return x @ model.weight * model.gain


@pytest.mark.parametrize(
    ("function", "span"), [(reads_data_at_both_ends, (3, 100)), (rescales_once_long, (1, 100))]
)
def test_a_refused_side_that_run_never_took_is_left_out(function, span):
    model, fast = accelerated(function, (2, 8, 4), (2, 12, 4))
    assert [profile.ranges["seq"][::2] for profile in fast.engines[""].profiles] == [span]
    assert model.gain == 1
    with torch.no_grad():
        x = torch.randn(3, 100, 4, device=DEVICE)
        torch.testing.assert_close(model(x), function(model, x), atol=2e-2, rtol=0)
        with pytest.warns(bridge.FallbackWarning, match="seq"):
            model(torch.randn(3, 101, 4, device=DEVICE))
    assert fast.calls == {"engine": 1, "pytorch": 1}


@pytest.mark.parametrize(
    ("longest", "profiles"), [(120, None), (12, {"seq": (3, 8, 120)})], ids=["seen", "given"]
)
def test_one_that_the_user_needs_is_not(longest, profiles):
    with pytest.warns(bridge.FallbackWarning, match="(?s)Nothing was swapped.*depends on its data"):
        accelerated(reads_data_at_both_ends, (2, 8, 4), (2, longest, 4), profiles=profiles)


def branches_in_each_stage(model, x):
    for _ in range(3):
        x = x * 2 if x.shape[2] % 2 else x
        x = x * 3 if x.shape[3] % 2 else x
        x = x[..., ::2, ::2]
    return torch.einsum("bchw,cd->bd", x, model.weight)


def test_a_guess_at_other_pictures_is_soon_given_up(monkeypatch):
    traces, trace = [], explore.trace
    monkeypatch.setattr(explore, "trace", lambda *args: traces.append(args) or trace(*args))
    _, fast = accelerated(branches_in_each_stage, (2, 4, 32, 32))
    assert list(fast.engines[""].profiles[0].ranges) == ["batch"]
    assert len(traces) < 8
