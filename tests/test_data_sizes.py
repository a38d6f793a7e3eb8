"""Models whose sizes depend on the data, on masks that select nothing, one, some and all."""

import pytest
import torch
import torch.nn.functional as F

import bridge
from models import HAS_GPU, Lambda, assert_matches, convert, moved

AXES = ({0: "n"}, {0: "n"})
RANGES = {"n": (1, 6, 12)}
WEIGHT = torch.linspace(-1, 1, 16).reshape(4, 4)


def reductions(x, mask):
    rows = x[mask]
    return (
        rows.sum(0),
        rows.mean(0),
        rows.prod(0),
        rows.softmax(0),
        rows.log_softmax(0),
        rows.cumsum(0),
        rows.T @ rows,
        (rows > 0).any(),
        x * rows.shape[0],
    )


def layouts(x, mask):
    rows, others = x[mask], x[~mask]
    return (
        torch.cat((rows, others, x)),
        torch.cat((rows, rows * 2), dim=1),
        rows.T.flatten(),
        rows.reshape(-1, 2, 2).sum(1),
        rows.flip(0),
        rows[1:],
        rows[::2],
        rows[:3],
        rows.repeat(2, 1),
        F.pad(rows, (1, 0, 1, 2), value=7.0),
        rows[:, None, 0] * others[None, :, 1],
    )


def orders(x, mask):
    rows = x[mask]
    values, order = rows.sort(0, descending=True)
    return values, order, rows.gather(0, order), rows[rows[:, 0] > 0], torch.nonzero(rows > 0)


def writes(x, mask):
    through, added, pairs = x.clone(), x.clone(), x.clone()
    through[mask] = (x[mask] @ WEIGHT).softmax(0)
    (rows,) = torch.where(mask)
    added.index_put_((rows // 2,), x[rows], accumulate=True)
    pairs[torch.where(x > 0)] = 1 / x[x > 0]
    return through, added, pairs, x.masked_scatter(mask[:, None], x * 2), x.index_fill(0, rows, 3.0)


def experts(x, mask):
    weights, chosen = (x @ WEIGHT.exp()).softmax(-1).topk(2)
    result = torch.zeros_like(x)
    for expert in range(2):
        tokens, slots = torch.where(chosen == expert)
        result.index_add_(0, tokens, (x[tokens] * expert).tanh() * weights[tokens, slots, None])
    return result


def read_from_a_value(x, mask):
    count = mask.sum().item()
    return (
        torch.arange(count),
        torch.ones(count, 2),
        x[:count].sum(0),
        x[count:],
        x[0].expand(count, 4),
        x.topk(count, dim=0).values,
    )


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.across = torch.nn.Conv1d(1, 2, 3)
        self.norm = torch.nn.LayerNorm(4)
        self.mix = torch.nn.Linear(4, 4)

    def forward(self, x, mask):
        rows = x[mask]
        both = self.mix(torch.stack((rows, -rows)))
        return self.across(rows[:, None]), self.norm(rows), both


def masks(n):
    own = torch.arange(n)
    return own < 0, own == n - 1, own % 3 != 1, own >= 0


@pytest.mark.parametrize(
    "model",
    [*map(Lambda, (reductions, layouts, orders, writes, experts, read_from_a_value)), Layers()],
    ids=lambda model: model.forward.__name__,
)
def test_every_count_from_none_to_all_is_right(model):
    if model.forward is read_from_a_value and torch.__version__ < "2.12":
        pytest.xfail("torch 2.11 cannot retrace x[count:] when a later line bounds the count")
    engine = convert(model, (torch.randn(6, 4), masks(6)[2]), dynamic_shapes=AXES, profiles=RANGES)

    assert engine.report.passed("graph") and engine.report.passed("engine") == HAS_GPU
    assert not engine.signature.limits
    for n in (1, 7):
        for mask in masks(n):
            assert_matches(engine, model, torch.randn(n, 4), mask)


def repeated(x, times):
    return x.repeat_interleave(times, dim=0)


def repeated_and_summed(x, times):
    return repeated(x, times).exp().sum(0)


@pytest.mark.parametrize("function", [repeated, repeated_and_summed])
def test_a_size_past_the_users_bound_raises_and_names_the_line(function):
    x = torch.randn(3, 2)
    engine = convert(function, (x, torch.tensor([1, 2, 3])), options={"max_data_size": 10})

    assert_matches(engine, function, x, torch.tensor([5, 0, 5]))
    with pytest.raises(bridge.RunError, match=r"test_data_sizes\.py:\d+.* 11 entries.* 10"):
        engine(*moved((x, torch.tensor([5, 1, 5]))))
    assert_matches(engine, function, x, torch.tensor([0, 0, 0]))
    assert any("room for 10 entries" in note for note in engine.report.notes)


@pytest.mark.parametrize("bound", [0, -1, 2.5, "many", 2**31])
def test_a_bound_that_is_no_size_is_refused(bound):
    with pytest.raises(bridge.UsageError, match="max_data_size"):
        convert(torch.nn.ReLU(), (torch.randn(2),), options={"max_data_size": bound})


def test_the_layer_that_cannot_take_padding_is_named_rather_than_the_mask():
    def sampled(x, mask):
        rows = x[mask]
        return F.grid_sample(rows[None, None], x[None, None, :, :2], align_corners=True)

    with pytest.raises(bridge.BridgeError) as refusal:
        convert(sampled, (torch.randn(6, 4), masks(6)[2]))
    assert [place.origin.text for place in refusal.value.places] == [
        "return F.grid_sample(rows[None, None], x[None, None, :, :2], align_corners=True)"
    ]
