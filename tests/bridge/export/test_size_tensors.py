"""Size arithmetic that passes through tensors with no axes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from models import assert_matches, runnable


def trimmed(x):
    exact = torch.as_tensor(160 * x.shape[0] / 441)
    return x[: torch.ceil(exact).long()], x[: exact.long()]


def test_a_length_is_rounded_as_float32_rounds_it():
    lengths = torch.arange(1, 10**6)
    floats = (160 * lengths.double() / 441).float()
    up, down = floats.ceil() != -(-160 * lengths // 441), floats.floor() != 160 * lengths // 441
    sizes = {"dynamic_shapes": ({0: "n"},), "profiles": {"n": (1, 50, 10**6)}}
    with runnable(trimmed, (torch.randn(50),), **sizes) as engine:
        assert not any(output.trims for output in engine.signature.outputs)
        for odd in (lengths[up], lengths[down]):
            for n in (1, 441, 442, *odd[:: len(odd) // 6], *odd[:: len(odd) // 6] + 1):
                assert_matches(engine, trimmed, torch.randn(n))


class Frames(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("hop", torch.tensor(4))

    def forward(self, x):
        count = torch.ceil((len(x) - 6 + self.hop) / self.hop + 1).to(torch.int64)
        extra = max(count * self.hop - len(x), self.hop - 1)
        return F.pad(x, (self.hop // 2, extra)) * (2 if count > self.hop else 1)


class Cursor(nn.Module):
    """Its buffer is state, and so no number that tracing may rely on."""

    def __init__(self):
        super().__init__()
        self.register_buffer("place", torch.tensor(1))

    def forward(self, x):
        y = torch.arange(200, device=x.device)[self.place] + x
        self.place += len(x) % 3
        return y


@pytest.mark.parametrize("make", [Frames, Cursor])
def test_a_buffer_that_holds_a_size_is_right_at_every_length(make):
    model, sizes = make(), {"dynamic_shapes": ({0: "n"},), "profiles": {"n": (1, 5, 30)}}
    with runnable(model, (torch.randn(5),), **sizes) as engine:
        for n in range(1, 31):
            assert_matches(engine, model, torch.randn(n))
