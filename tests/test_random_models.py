"""Random small models, composed of the kinds that other tools refuse, on random dynamic axes.

ONNX_BRIDGE_SEEDS=200 pytest -n 8 tests/test_random_models.py tries more of them.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from models import HAS_GPU, assert_matches, convert

SEEDS = range(int(os.environ.get("ONNX_BRIDGE_SEEDS", "12")))


def written(x, where, values):
    x = x.clone()
    x[where] = values
    return x


def slots(x):
    return x.abs().long() % 2


# Each takes a matrix of whole numbers, at least 2 x 2, and gives another. Being exact, they may
# compare and sort without a rounding error flipping a result.
EXACT = {
    "masked write": lambda x: written(x, x > 0, -2.0),
    "read, modify, write": lambda x: written(x, x < 0, x[x < 0] * 2 + 1),
    "rows written": lambda x: written(x, x[:, 0] > 0, x[x[:, 0] > 0].flip(0)),
    "masked scatter": lambda x: x.masked_scatter(x > 1, -x),
    "index add": lambda x: x.index_add(0, slots(x[:, 0]), x),
    "scatter add": lambda x: x.scatter_add(1, slots(x), x),
    "scatter max": lambda x: x.scatter_reduce(0, slots(x), x, "amax"),
    "accumulate": lambda x: x.index_put((slots(x[:, 0]), slots(x[:, 1])), x[:, 0], accumulate=True),
    "sum of selected": lambda x: x + x[x > 2].sum() % 3,
    "count of unique": lambda x: x - torch.unique(x).numel(),
    "inverse of unique": lambda x: torch.unique(x, return_inverse=True)[1].float(),
    "slice by item": lambda x: x - x[: (x[:, 0] > 0).sum().item()].sum(0),
    "cond": lambda x: torch.cond(x.sum() > 0, lambda t: t + 1, lambda t: -t, (x,)),
    "sort": lambda x: x.sort(0).values,
    "stable order": lambda x: x.argsort(dim=1, descending=True, stable=True).float(),
    "top two": lambda x: x.topk(2, dim=1).values,
    "running maximum": lambda x: x.cummax(0).values,
    "running count": lambda x: (x > 0).cumsum(1).float(),
    "search": lambda x: torch.searchsorted(x.sort(1).values, x).float(),
    "uint8": lambda x: (x.abs().long().to(torch.uint8) * 77).flip(1).float() % 7,
    "int16": lambda x: (x.to(torch.int16) * 9001 // 4096).float(),
    "bits": lambda x: ((x.long() ^ 5) & (x.long().flip(0) | 9)).float(),
    "large integers": lambda x: ((x.long() + 2**55) % 11).float(),
    "booleans": lambda x: x * ((x > 0) + (x < -1) * (x > 1).any(0)),
    "float64": lambda x: (x.double() * 2 - 1).float(),
    "reflect": lambda x: F.pad(x[None], (1, 1), mode="reflect")[0],
    "roll": lambda x: x.roll(1, 0),
    "transpose": lambda x: x.T,
}
# These end a model: they round, or give a size that depends on the data.
ENDINGS = {
    "as it is": lambda x: x,
    "selected": lambda x: x[x > 0],
    "selected rows": lambda x: x[x[:, 0] > 0].softmax(0),
    "nonzero": torch.nonzero,
    "unique": lambda x: torch.unique(x, return_counts=True),
    "repeats": lambda x: x.repeat_interleave(slots(x[:, 0]) + 1, dim=0),
    "spectrum": lambda x: torch.fft.rfft(x.tanh(), dim=0).abs(),
    "log softmax": lambda x: (x * 40).log_softmax(1),
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x[None].tanh(), (2, 3)),
    "resample": lambda x: F.grid_sample(
        x[None, None].tanh(), x[None, :, None, :2].tanh(), align_corners=False
    ),
}


class Composed(torch.nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.steps = [*choose.choices(list(EXACT), k=3), choose.choice(list(ENDINGS))]
        self.recurrent = choose.choice([None, None, torch.nn.GRU, torch.nn.LSTM, torch.nn.RNN])
        self.layer = self.recurrent and self.recurrent(1, 3)

    def forward(self, x):
        for step in self.steps[:-1]:
            x = EXACT[step](x)
        ending = ENDINGS[self.steps[-1]](x)
        return (ending, self.layer(x.tanh()[..., None])[0]) if self.layer else ending


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_model_matches_pytorch(seed):
    choose = random.Random(seed)
    model = Composed(choose)
    spans = {"rows": (2, choose.randint(3, 5), 9), "columns": (2, choose.randint(6, 7), 11)}
    axes = {axis: name for axis, name in enumerate(spans) if choose.random() < 0.7}
    print(model.steps, model.recurrent, axes)

    def example(rows=spans["rows"][1], columns=spans["columns"][1]):
        return (torch.randint(-4, 5, (rows, columns)).float(),)

    ranges = {name: spans[name] for name in axes.values()}
    engine = convert(model, example(), dynamic_shapes=(axes,), profiles=ranges or None)

    assert engine.report.passed("graph") and engine.report.passed("engine") == HAS_GPU
    for _ in range(4):
        sizes = {name: choose.randint(low, high) for name, (low, _, high) in ranges.items()}
        assert_matches(engine, model, *example(**sizes))
