"""State between calls, and random numbers."""

import copy

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bridge
import bridge.diagnose
from models import BACKEND, assert_matches, convert, moved

CHUNKS = {"dynamic_shapes": ({0: "b", 1: "n"},), "profiles": {"b": (1, 2, 3), "n": (1, 5, 9)}}


class Streaming(nn.Module):
    """A causal convolution's tail, a recurrent layer's state, and running statistics."""

    def __init__(self):
        super().__init__()
        self.conv, self.lstm = nn.Conv1d(3, 4, 3), nn.LSTM(4, 4, batch_first=True)
        self.tail = self.memory = None
        self.register_buffer("level", torch.rand(4))
        self.register_buffer("calls", torch.tensor(3))

    def forward(self, x):
        x = x.transpose(1, 2)
        x = F.pad(x, (2, 0)) if self.tail is None else torch.cat([self.tail, x], 2)
        self.tail = x[..., -2:]
        y, self.memory = self.lstm(self.conv(x).transpose(1, 2), self.memory)
        self.calls += 1
        self.level.add_((y.mean((0, 1)) - self.level) / self.calls)
        return y - self.level


@pytest.fixture(scope="module")
def streaming(tmp_path_factory):
    model, folder = Streaming(), tmp_path_factory.mktemp("streaming")
    convert(model, (torch.randn(2, 5, 3),), output_dir=folder, **CHUNKS)
    assert model.tail is None and model.calls == 3
    return model, folder


def test_two_streams_give_pytorchs_results_over_100_chunks(streaming):
    model, folder = streaming
    engine = bridge.load(folder, BACKEND)
    assert any("8 calls in a row" in check.note for check in engine.report.checks)
    with engine.with_new_state() as other:
        streams = [(engine, copy.deepcopy(model), 1), (other, copy.deepcopy(model), 3)]
        for chunk in range(100):
            for own, reference, batch in streams:
                assert_matches(own, reference, torch.randn(batch, chunk % 9 + 1, 3), tolerance=3e-3)
    with pytest.raises(bridge.CallError, match="reset_state"):
        engine(moved(torch.randn(2, 4, 3)))
    assert_matches(engine, streams[0][1], torch.randn(1, 4, 3))
    engine.reset_state()
    x = torch.randn(2, 4, 3)
    np.testing.assert_allclose(engine(x.numpy()), copy.deepcopy(model)(x).detach(), atol=3e-3)


def test_triton_refuses_state(streaming, tmp_path):
    with pytest.raises(bridge.UsageError, match="with_new_state"):
        bridge.write_triton_repository(streaming[1], tmp_path, "streaming")


def test_no_comparison_runs_a_model_that_keeps_state(streaming):
    with pytest.raises(bridge.UsageError, match="keeps state"):
        bridge.diagnose.compare(streaming[0], f"{streaming[1]}@onnxruntime")
    assert streaming[0].tail is None


class Caches(nn.Module):
    def __init__(self):
        super().__init__()
        self.held = {"all": torch.zeros(1, 0, 3), "recent": [torch.ones(1, 2, 3)]}

    def forward(self, x):
        self.held["all"] = torch.cat([self.held["all"], x], 1)
        self.held["recent"][0] = torch.cat([self.held["recent"][0], x], 1)[:, -6:]
        return self.held["all"].mean(1) + self.held["recent"][0].sum(1)


def test_state_that_grows_has_room_up_to_a_stated_limit():
    model, sizes = Caches(), {"dynamic_shapes": ({1: "n"},), "profiles": {"n": (1, 2, 4)}}
    engine = convert(model, (torch.randn(1, 2, 3),), options={"max_data_size": 20}, **sizes)
    # To torch 2.11, the length of [-6:] seems to depend on the data.
    window = 6 if torch.__version__ >= (2, 13) else 20
    assert sorted(high for _, _, high in engine.profiles[0].ranges.values()) == [4, window, 20]
    for n in (1, 4, 3, 4, 4, 4, 2):
        assert_matches(engine, model, torch.randn(1, n, 3))
    with pytest.raises(bridge.CallError, match=r"(?s)0 to 20.*reset_state"):
        engine(moved(torch.randn(1, 1, 3)))


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.calls = torch.zeros(3), 0

    def forward(self, x):
        self.total, self.calls = self.total + x, self.calls + 1
        return self.total / self.calls


def test_a_python_counter_beside_tensor_state_is_refused():
    with pytest.raises(bridge.ExportError, match="forward changes calls"):
        convert(Counted(), (torch.randn(3),))


def draws(x, chances):
    rows = chances.expand(len(x), -1)
    return {
        "normal": torch.distributions.Normal(x + 1, 2.0).rsample(),
        "again": torch.randn_like(x),
        "uniform": torch.rand(x.shape, device=x.device),
        "dropped": F.dropout(x + 1, 0.25, training=True),
        "whole": torch.randint(2, 7, x.shape, device=x.device),
        "chosen": torch.multinomial(rows, 1)[:, 0],
        "pair": torch.multinomial(rows, 2),
        "coin": torch.bernoulli(rows),
    }


def test_noise_is_fresh_repeatable_and_rightly_distributed():
    chances, n = torch.tensor([0.1, 0.0, 0.6, 0.3]), 20_000
    sizes = {"dynamic_shapes": ({0: "n"}, None), "profiles": {"n": (1, 8, n)}}
    engine = convert(draws, (torch.zeros(8, 2), chances), **sizes)
    inputs = moved((torch.zeros(n, 2), chances))
    engine.seed(1)
    first, second = (moved(engine(*inputs), "cpu") for _ in range(2))
    engine.seed(1)
    torch.testing.assert_close(moved(engine(*inputs), "cpu"), first, rtol=0, atol=0)
    normal = (first["normal"] - 1) / 2
    for fractions in (first["uniform"], torch.special.ndtr(normal)):
        ordered = fractions.flatten().sort().values
        assert (ordered - torch.linspace(0, 1, 2 * n)).abs().max() < 0.01
    columns = [*normal.T, normal[:, 0].roll(1), first["again"][:, 0], second["normal"][:, 0]]
    assert (torch.stack(columns).corrcoef() - torch.eye(5)).abs().max() < 0.03
    shares = {
        "chosen": (first["chosen"].bincount() / n, chances),
        "coin": (first["coin"].mean(0), chances),
        "whole": (first["whole"].flatten().bincount() / n / 2, torch.tensor([0, 0, *[0.2] * 5])),
        "dropped": (first["dropped"].mean(), torch.tensor(1.0)),
    }
    for name, pair in shares.items():
        torch.testing.assert_close(*pair, rtol=0, atol=0.012, msg=name)
    assert (first["pair"][:, 0] != first["pair"][:, 1]).all() and (first["pair"] != 1).all()


FILE = """<ir_version: 10, opset_import: ["": 20]>
noisy (float[n, 2] seed, float[1, 3] logits) => (float[n, 2] a, float[n, 2] b, float[n, 2] c,
                                                 int32[1, 20000] d, float[20000] e) {
    a = RandomNormalLike<mean=1.0, scale=2.0>(seed)
    b = RandomUniformLike<low=-1.0, high=3.0>(seed)
    c = Bernoulli(seed)
    d = Multinomial<sample_size=20000>(logits)
    e = RandomNormal<shape=[20000]>()
}"""


def test_a_files_random_operators_are_seeded_too():
    chances, n = np.float32([[0.1, 0.6, 0.3]]), 20_000
    engine = convert(onnx.parser.parse_model(FILE), profiles={"n": (1, 8, n)})
    assert engine.report.passed("graph")
    inputs = np.full((n, 2), 0.25, np.float32), np.log(chances)
    engine.seed(1)
    (a, b, c, d, e), second = engine(*inputs), engine(*inputs)
    engine.seed(1)
    np.testing.assert_array_equal(engine(*inputs)[0], a)
    found = [a.mean(), a.std(), b.min(), b.mean(), b.max(), c.mean(), e.mean(), e.std()]
    np.testing.assert_allclose(found, [1, 2, -1, 1, 3, 0.25, 0, 1], atol=0.03)
    np.testing.assert_allclose(np.bincount(d[0]) / n, chances[0], atol=0.012)
    together = np.corrcoef([*a.T, *b.T, c[:, 0], e, second[4]])
    np.testing.assert_allclose(together, np.eye(7), atol=0.03)


def test_a_model_that_seeds_itself_is_refused():
    def model(x):
        torch.manual_seed(0)
        return x + torch.randn(3)

    with pytest.raises(bridge.ExportError, match=r"(?s)x \+ torch.randn.*seeds or chooses"):
        convert(model, (torch.zeros(3),))
