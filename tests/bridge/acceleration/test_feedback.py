import pytest
import torch
from torch import nn

import bridge
from bridge.acceleration.variant import Variant
from models import BACKEND, DEVICE

OPTIONS = bridge.Options(backend=BACKEND, buckets=False)


@pytest.fixture(scope="module")
def layer():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 256), nn.Tanh()).to(DEVICE).eval().requires_grad_(False)


def chaotic(layer, *, feeds_back):
    start = torch.randn(12, 4, 256, device=DEVICE)

    def run():
        x = start[0]
        for fresh in start:
            x = torch.sin(200 * layer(x if feeds_back else fresh))
        return x if feeds_back else torch.sin(200 * x)

    return run


def accelerate(layer, run):
    return bridge.accelerate(layer, run, precision="fp16", profiles={"batch": 4}, options=OPTIONS)


def test_a_loop_that_magnifies_rounding_is_checked_call_by_call(layer):
    with accelerate(layer, run := chaotic(layer, feeds_back=True)) as fast:
        run()
        assert fast.calls == {"engine": 12, "pytorch": 0}
        assert "magnifies rounding" in str(fast.report)


def test_without_a_loop_another_result_is_refused(layer):
    with pytest.raises(bridge.VerificationError, match="does not give what it gave before"):
        accelerate(layer, chaotic(layer, feeds_back=False))
    assert "forward" not in vars(layer)


def test_a_loop_excuses_no_call_that_is_wrong(layer, monkeypatch):
    right, calls = Variant.run, []

    def wrong_after_the_first_checks(variant, inputs):
        return [output + 0.5 * (len(calls) > 3) for output in right(variant, inputs)]

    def run():
        calls.append(None)
        return loop()

    loop = chaotic(layer, feeds_back=True)
    monkeypatch.setattr(Variant, "run", wrong_after_the_first_checks)
    with pytest.raises(bridge.VerificationError, match="does not give what it gave before"):
        accelerate(layer, run)
