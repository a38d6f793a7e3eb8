"""Asserts, branches on counts, and loops over a dynamic length."""

import gc
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bridge
from models import assert_matches, convert, moved, runnable

ROWS = {"dynamic_shapes": ({0: "n"},), "profiles": {"n": (1, 5, 12)}}
STEPS = {"dynamic_shapes": ({0: "b", 1: "n"},), "profiles": {"b": (1, 2, 5), "n": (1, 5, 14)}}


def best_or_default(x):
    sure = x[x[:, 0] > 0]
    if sure.numel() == 0:
        return x.new_full((1, 3), -1.0), torch.zeros(0, 3)
    if len(sure) > 2 and sure.shape[0] < 5:
        return sure[sure[:, 1].argmax()][None] * sure[2], sure[sure[:, 1].topk(3).indices]
    return sure.amax(0, keepdim=True), sure


class Sure(nn.Module):
    @torch.no_grad()
    def forward(self, x):
        sure = x[x[:, 0] > 0]
        return sure.amax(0) if len(sure) else x[0]


def by_group(x):
    group = (x[:, 0] * 3).long().remainder(6)
    means, found, total, filled = x.new_ones(6, 3), [], 0, 0
    for k in range(6):
        rows = x[(group == k) & (x[:, 1] > -1)]
        if not len(rows):
            continue
        means[k] = rows.mean(0)
        found.append(rows * k)
        total = total + rows.max()
        filled += 1
    joined = torch.cat(found) if found else x.new_zeros(0, 3)
    return means + total / max(filled, 1), joined


def masked_update(x):
    y, mask = x.clone(), x[:, 0] > 0
    if mask.any():
        y[mask] -= y[mask].mean()
    else:
        y += 5
    if x.max() > 100:
        warnings.warn("large", stacklevel=1)
    y = y + 1 if torch.equal(x, x.abs()) else y
    return y, x[mask].sum(0).topk(min(2, 3))[0], x[mask][: min(2, int(mask.sum()))]


@pytest.mark.parametrize("model", [best_or_default, by_group, masked_update])
def test_a_branch_on_a_count_is_right_at_every_count(model):
    code = model.__code__
    with runnable(model, (torch.randn(5, 3),), **ROWS) as engine:
        assert model.__code__ is code and not {"len", "min", "_onnx_bridge_flow"} & set(globals())
        for n in (1, 4, 12):
            for count in range(n + 1):
                x = torch.randn(n, 3).abs() + 1
                x[torch.randperm(n)[count:], :2] *= -1
                assert_matches(engine, model, x)


def test_a_function_is_found_in_a_process_that_froze_its_objects():
    gc.freeze()
    try:
        with runnable(Sure(), (torch.randn(5, 3),), **ROWS) as engine:
            assert_matches(engine, Sure(), -torch.ones(4, 3))
    finally:
        gc.unfreeze()


def test_sides_that_cannot_be_joined_are_refused_at_the_branch():
    def model(x):
        rows = x[x[:, 0] > 0]
        if len(rows) == 0:
            return None
        return rows

    with pytest.raises(bridge.ExportError, match=r"(?s)if len\(rows\) == 0.*NoneType"):
        convert(model, (torch.randn(5, 3),), **ROWS)


class Checked(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)

    def forward(self, ids, x):
        assert ids.min() >= 0 and ids.max() < 10, f"{ids.max().item()} is no id"
        if torch.isnan(x).any():
            raise ValueError(f"NaN at {x.isnan().nonzero().tolist()}")
        large = x[x > 5]
        if len(large) > 0:
            torch._assert(large.max() < 8, "too large")
        spread = torch.distributions.Normal(0 * x, x + 7, validate_args=True)
        return self.table(ids) + spread.log_prob(x)[:, None]


def test_checks_of_values_are_errors_of_the_call_with_their_lines(tmp_path):
    model, ids, x = Checked(), torch.tensor([1, 2, 9]), torch.tensor([0.0, 1, 2])
    sizes = {"dynamic_shapes": ({0: "n"}, {0: "n"}), "profiles": {"n": (1, 3, 6)}}
    backend = convert(model, (ids, x), output_dir=tmp_path, **sizes).backend.name
    engine = bridge.load(tmp_path, backend)
    for bad_ids, bad_x, line in [
        (ids + 1, x, "assert ids.min"),
        (ids - 2, x / 0, "assert ids.min"),
        (ids, x / 0, "raise ValueError"),
        (ids, x + 7, "too large"),
        (ids, x - 8, "distributions.Normal"),
    ]:
        with pytest.raises(bridge.CallError, match=rf"(?s)test_flow.py:\d+.*{line}"):
            engine(*moved((bad_ids, bad_x)))
        assert_matches(engine, model, ids, x + 4)
    with runnable(model, (ids, x), options={"value_checks": False}, **sizes) as unchecked:
        assert unchecked.signature.graph_outputs == [unchecked.signature.outputs[0].name]
        assert unchecked(*moved((ids, x + 7))).isfinite().all()


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LSTMCell(3, 4), nn.GRUCell(4, 4)

    def forward(self, x):
        state, top, results = None, [x.new_zeros(1, 4).expand(len(x), 4)], []
        for t, row in enumerate(x.unbind(1)):
            state = self.first(row, state)
            top[0] = self.second(state[0], top[0])
            results.append(top[0] + t if t == 0 else top[0] * 0.5 + results[-1])
        return torch.stack(results, 1), state, results[-1], top[0] / len(results)


def backwards_in_place(x):
    out, total, weight, count = torch.zeros_like(x), 0, 1.0, 0
    totals = []

    def fade():
        nonlocal weight
        weight *= 0.9

    for t in reversed(range(x.shape[1])):
        total = 0.5 * total + x[:, t]
        fade()
        count += 2
        if t % 3 == 0 and t < x.shape[1] - 1:
            total = total.tanh() + x[:, t + 1]
        out[:, t] = total * weight
        totals.append(total)
    totals.reverse()
    return out / count, torch.stack(totals)


def windows_and_pairs(x):
    padded = F.pad(x, (0, 0, 2, 0))
    windows = torch.cat([padded[:, t : t + 3].mean(1, keepdim=True) for t in range(x.size(1))], 1)
    products = []
    for a, b in zip(x.transpose(0, 1), windows.split(1, 1), strict=True):
        for row in a:
            a = a * 0.5 + row
        products += [a, b[:, 0]]
    return torch.stack(products), sum(x[:, t] * t for t in range(0, x.shape[1], 2))


@pytest.mark.parametrize("make", [Cells, lambda: backwards_in_place, lambda: windows_and_pairs])
def test_a_loop_is_right_at_every_length(make):
    model = make()
    with runnable(model, (torch.randn(2, 5, 3),), **STEPS) as engine:
        for n in range(1, 15):
            assert_matches(engine, model, torch.randn(n % 5 + 1, n, 3))


def test_a_loop_that_no_graph_holds_is_traced_at_each_of_a_few_lengths():
    def model(x):
        return torch.stack([row[row > 0].sum() for row in x])

    sizes = {"dynamic_shapes": ({0: "n"},), "profiles": {"n": (1, 2, 5)}}
    with runnable(model, (torch.randn(2, 3),), **sizes) as engine:
        for n in range(1, 6):
            assert_matches(engine, model, torch.randn(n, 3))


def grows(x):
    out = x[:, :1]
    for t in range(x.shape[1]):
        out = torch.cat([out, x[:, t, None]], 1)
    return out


def looks_back(x):
    rows = []
    for t in range(x.shape[1]):
        rows.append(x[:, t] + (torch.stack(rows).sum(0) if rows else 0))
    return rows[-1]


def appends_one_tensor(x):
    total, rows = x[:, 0] * 0, []
    for t in range(x.shape[1]):
        total += x[:, t]
        rows.append(total)
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("model", "why"),
    [(grows, "out changes"), (looks_back, "earlier steps"), (appends_one_tensor, "holds too")],
)
def test_a_loop_that_no_graph_holds_is_refused_with_the_reason(model, why):
    with pytest.raises(bridge.ExportError, match=rf"(?s)for t in range.*{why}"):
        convert(model, (torch.randn(2, 5, 3),), **STEPS)
