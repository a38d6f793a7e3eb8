"""What is decided or freed only on a GPU."""

import pytest
import torch
from torch import nn

import bridge
from bridge.acceleration import conversion

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def kept_whatever_the_speed():
    """Here the speed decides."""


def many_small_layers():
    layers = (layer for _ in range(24) for layer in (nn.Linear(256, 256), nn.LayerNorm(256)))
    model, x = nn.Sequential(*layers).cuda().eval(), torch.randn(4, 256, device="cuda")
    return model, torch.no_grad()(lambda: model(x))


def accelerated(model, run, **more):
    return bridge.accelerate(model, run, profiles={"batch": 4}, **more)


def test_a_faster_engine_is_kept_and_the_originals_memory_can_be_freed():
    model, run = many_small_layers()
    wanted = run()
    with accelerated(model, run, free_originals=True) as fast:
        torch.testing.assert_close(run(), wanted, rtol=2e-2, atol=2e-2)
        assert fast.calls == {"engine": 1, "pytorch": 0}
        assert "ms in PyTorch" in str(fast.report)
        while_freed = torch.cuda.memory_allocated()
        fast.suspend()
        assert torch.cuda.memory_allocated() - while_freed > 23 * 256 * 256 * 4
    assert torch.equal(run(), wanted)


def test_an_engine_that_is_no_faster_is_dropped(monkeypatch):
    monkeypatch.setattr(conversion, "is_worth_it", lambda *_: False)
    model, run = many_small_layers()
    with pytest.warns(bridge.FallbackWarning, match="no faster"):
        fast = accelerated(model, run)
    assert not fast.engines and "forward" not in vars(model)
