"""Each model's line that is at fault ends in `# here`."""

import collections
import contextlib
import functools
import itertools
import random
from random import random as draw
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.compiler import is_compiling as is_traced

import bridge
from bridge.export import Request, export
from models import assert_matches, convert, runnable

X = torch.rand(2, 8, 4)
SEQ = {"dynamic_shapes": ({1: "seq"},), "profiles": {"seq": (2, 8, 32)}}
CALLS = 0
MEMO = {}


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


class Hiding(Slotted):
    count = property(lambda self: object())

    def __init__(self):
        pass


def test_a_slot_behind_a_property_is_left_alone():
    model = nn.Linear(4, 4)
    model.helper = Hiding()
    assert export(model, Request((X,))).model.graph.nodes


class Model(nn.Module):
    shared = 0

    def __init__(self, run):
        super().__init__()
        self.run = run
        self.linear = nn.Linear(4, 4)
        self.register_buffer("buffer", torch.zeros(4))
        self.total, self.steps, self.last, self.on = torch.zeros(4), 0, None, False
        self.history, self.table, self.recent = [], {}, collections.deque(maxlen=70)
        self.inner = SimpleNamespace(deep=SimpleNamespace(total=torch.zeros(4), steps=0))
        self.line = collections.deque([torch.zeros(4)] * 20, maxlen=20)
        self.slotted, self.array = Slotted(), np.zeros(1)
        self.ids, self.rng, self.numpy_rng = (
            itertools.count(),
            random.Random(0),
            np.random.default_rng(0),
        )

    def forward(self, x):
        return self.run(self, x)

    def held(self):
        tensors = self.buffer, self.total, self.inner.deep.total, self.linear.weight
        plain = self.steps, self.last, self.on, self.history, self.table, self.recent, self.array
        nested = self.inner.deep.steps, self.slotted.count, self.ids, self.rng.getstate()
        return repr((tensors, plain, nested, self.numpy_rng.bit_generator.state))


KEPT, STATEFUL, RANDOM, BRANCHING, FLAGGED, HARMLESS = [], [], [], [], [], []


@KEPT.append
def assigned(self, x):
    self.total = self.total + x.mean((0, 1))
    return x + self.total


@KEPT.append
def buffer_in_place(self, x):
    self.buffer += x.mean((0, 1))
    return x + self.buffer


@KEPT.append
def buffer_assigned(self, x):
    self.buffer = self.buffer + 1
    return torch.where(self.buffer > 3, -x, x)


@KEPT.append
def nested_tensor(self, x):
    self.inner.deep.total = torch.maximum(self.inner.deep.total, x.amax((0, 1)))
    return x / self.inner.deep.total


@STATEFUL.append
def through_data(self, x):
    self.linear.weight.data.mul_(0.999999)  # here
    return self.linear(x)


@KEPT.append
def data_assigned(self, x):
    self.total.data = 0.9 * self.total.data + x.mean((0, 1))
    return x + self.total


@KEPT.append
def first_input(self, x):
    if self.last is None:
        self.last = x.mean()
    return x - self.last


@KEPT.append
def previous_input(self, x):
    before = self.table.get("x", x)
    self.table["x"] = x
    return x - before


@STATEFUL.append
def counter(self, x):
    self.steps += 1  # here
    return x if self.steps < 50 else -x


@STATEFUL.append
def counter_that_sets_a_switch(self, x):
    y = -x if self.on else x
    self.inner.deep.steps += 1  # here
    if self.inner.deep.steps == 777:
        self.on = True
    return y


@STATEFUL.append
def counter_in_a_slot(self, x):
    self.slotted.count += 1  # here
    return x * (1 + self.slotted.count // 1000)


@STATEFUL.append
def counter_in_an_array(self, x):
    self.array += 1  # here
    return x if self.array[0] < 50 else -x


@STATEFUL.append
def counter_on_the_class(self, x):
    type(self).shared += 1  # here
    return x if self.shared < 50 else -x


@STATEFUL.append
def global_counter(self, x):
    global CALLS
    CALLS += 1  # here
    return x if CALLS < 50 else -x


def closed_over():
    calls = 0

    def closure(self, x):
        nonlocal calls
        calls += 1  # here
        return x if calls < 50 else -x

    return closure


STATEFUL.append(closed_over())


@STATEFUL.append
def iterator(self, x):
    return x if next(self.ids) < 50 else -x  # here


@STATEFUL.append
def growing_list(self, x):
    self.history.append(x)  # here
    return torch.stack(self.history).mean(0)


@STATEFUL.append
def long_queue(self, x):
    self.recent.append(1)  # here
    return x if len(self.recent) < 60 else -x


@STATEFUL.append
def delay_line(self, x):
    self.line.append(x.mean((0, 1)))  # here
    return x + self.line[0]


@STATEFUL.append
def default_argument(self, x, calls=[]):  # noqa: B006
    calls.append(1)  # here
    return x if len(calls) < 60 else -x


@STATEFUL.append
def first_call_only(self, x):
    y = x if self.on else x * 2
    self.on = True  # here
    return y


@STATEFUL.append
def first_size(self, x):
    self.last = self.last or x.shape[1]  # here
    return x / self.last


@STATEFUL.append
def only_when_not_traced(self, x):
    if not torch.compiler.is_compiling():
        self.steps += 1  # here
    return x if self.steps < 50 else -x


@RANDOM.append
def rare_draw(self, x):
    return -x if random.random() < 1e-6 else x  # here


@RANDOM.append
def imported_draw(self, x):
    return x * draw()  # here


@RANDOM.append
def numpy_draw(self, x):
    return -x if np.random.randint(10**6) == 42 else x  # here


@RANDOM.append
def numpy_noise(self, x):
    return x + torch.from_numpy(np.random.randn(4)).float() * 1e-9  # here


@RANDOM.append
def own_generator(self, x):
    order = [0, 1, 2, 3]
    self.rng.shuffle(order)  # here
    return x[..., order]


@RANDOM.append
def own_numpy_generator(self, x):
    return -x if self.numpy_rng.random() < 1e-6 else x  # here


@RANDOM.append
def unseeded_generator(self, x):
    return -x if np.random.default_rng().random() < 1e-6 else x  # here


@BRANCHING.append
def caught(self, x):
    try:
        if x.max() > 1e12:  # here
            return -x
    except Exception:
        pass
    return x + 1


@BRANCHING.append
def caught_item(self, x):
    with contextlib.suppress(BaseException):
        peak = x.max().item()
        x = x / 2 if peak > 100 else x  # here
    return x + 1


@BRANCHING.append
def caught_numpy(self, x):
    try:
        scale = max(float(x.numpy().max()), 1)  # here
    except Exception:
        scale = 1
    return x / scale


@BRANCHING.append
def caught_equal(self, x):
    try:
        is_blank = torch.equal(x, x * 0)  # here
    except Exception:
        is_blank = False
    return x + is_blank


@FLAGGED.append
def clamped(self, x):
    return x + 0 if torch.compiler.is_compiling() else x.clamp(max=6)  # here


@FLAGGED.append
def renamed_flag(self, x):
    if not is_traced():  # here
        x = x.nan_to_num()
    return x * 2


@FLAGGED.append
def guarded_branch(self, x):
    if not torch.compiler.is_exporting() and (x == 7).any():  # here
        x = -x
    return self.linear(x)


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        pytest.param(run, cause, id=run.__name__)
        for runs, cause in [
            (STATEFUL, "cannot keep between calls"),
            (RANDOM, "random numbers"),
            (BRANCHING, "depends on its data"),
            (FLAGGED, "while it is traced"),
        ]
        for run in runs
    ],
)
def test_it_is_refused_at_its_line_and_left_as_it_was(run, cause):
    model = Model(run)
    before = model.held()
    with pytest.raises(bridge.ExportError, match=cause) as caught:
        export(model, Request((X,), **SEQ))
    assert caught.value.places[0].origin.text.endswith("# here"), caught.value
    assert (model.held(), CALLS, Model.shared) == (before, 0, 0)


@pytest.mark.parametrize("run", KEPT)
def test_tensors_that_a_call_leaves_are_kept_for_the_next(run):
    model = Model(run)
    before = model.held()
    with runnable(model, (X,), **SEQ) as engine:
        assert model.held() == before
        for _ in range(6):
            assert_matches(engine, model, torch.rand(2, 5, 4), tolerance=1e-4)


@HARMLESS.append
def last_attention(self, x):
    self.last = x.softmax(-1)
    self.inner.deep.total = self.last.mean()
    self.history.append(self.last)
    if len(self.history) > 5:
        self.history.pop(0)
    return self.last * x


@HARMLESS.append
def statistics(self, x):
    self.steps += 1
    self.total = self.total + (x.mean((0, 1)) - self.total) / self.steps
    if self.steps % 1000 == 0:
        self.table["note"] = f"{self.steps:d} calls"
    return x + 1


@HARMLESS.append
def rotary_table(self, x):
    if self.last is None or len(self.last) < x.shape[1]:
        self.last = torch.arange(x.shape[1])[:, None].float().cos()
    return x * self.last[: x.shape[1]]


@HARMLESS.append
def memoised(self, x):
    if "mask" not in MEMO:
        MEMO["mask"] = x.new_ones(4, 4).tril()
    return x @ MEMO["mask"] @ identity(4)


@functools.cache
def identity(size):
    return torch.eye(size)


@HARMLESS.append
def layer_drop(self, x):
    chance = np.random.uniform(0, 1)
    if (self.training and chance < 0.1) or random.random() < 0.0:
        return x
    return self.linear(x)


@HARMLESS.append
def fixed_seed(self, x):
    self.rng.seed(3)
    return x * self.rng.random() + random.Random(1).random()


@HARMLESS.append
def caught_check(self, x):
    with contextlib.suppress(Exception):
        if x.isnan().any():
            raise ValueError("NaN")
        self.last = x.max().item(), float(x.mean())
    return x + 1


@HARMLESS.append
def check_when_not_traced(self, x):
    if not torch.compiler.is_compiling() and x.isnan().any():
        raise ValueError("NaN")
    return x + 1


@HARMLESS.append
def other_spelling(self, x):
    if torch.compiler.is_compiling():
        return (x @ x.mT / 2).softmax(-1) @ x
    return F.scaled_dot_product_attention(x[None], x[None], x[None])[0]


@pytest.mark.parametrize("run", HARMLESS)
def test_what_no_result_depends_on_converts_and_is_left_as_it_was(run):
    model = Model(run).eval()
    before = model.held()
    exported = export(model, Request((X,), **SEQ))
    assert not MEMO and type(identity(4)) is torch.Tensor
    [result] = exported.reference(exported.example)
    MEMO.clear()
    assert model.held() == before
    torch.testing.assert_close(torch.from_numpy(result), model(X).detach())
    MEMO.clear(), identity.cache_clear()


def test_a_model_with_a_cache_is_right_at_other_sizes():
    model = Model(HARMLESS[2])
    engine = convert(model, (X,), **SEQ)
    for seq in (20, 3, 32):
        assert_matches(engine, model, torch.randn(2, seq, 4))


def test_state_is_named_by_its_module():
    model = nn.Sequential(nn.ReLU(), Model(STATEFUL[1]))
    with pytest.raises(bridge.ExportError, match=r"forward changes 1\.steps,"):
        export(model, Request((X,)))


def test_state_on_a_side_that_the_example_does_not_take_is_found():
    def run(self, x):
        if x.shape[1] > 20:
            self.on = True  # here
        return x * (2 if self.on and x.shape[1] < 6 else 1)

    with pytest.raises(bridge.ExportError, match=r"self\.on = True"):
        export(Model(run), Request((X,), **SEQ))
