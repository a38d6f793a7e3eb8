"""Custom operators, and steps in NumPy."""

import numpy as np
import pytest
import torch

import bridge
from models import assert_matches, convert

ROWS = {"dynamic_shapes": ({0: "n"},), "profiles": {"n": (1, 5, 12)}}


@torch.library.custom_op("bridge_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, k: float, shift: float = 1.0) -> torch.Tensor:
    return torch.from_numpy(x.cpu().numpy() * k + shift).to(x.device)


scaled.register_fake(lambda x, k, shift=1.0: torch.empty_like(x))


def custom(x):
    return torch.ops.bridge_tests.scaled(x, k=3.0).relu() + scaled(x, 2.0, 0.5)


def test_a_custom_operator_converts_by_its_decomposition():
    options = {"decompositions": {scaled: lambda x, k, shift: x * k + shift}}
    engine = convert(custom, (torch.randn(5, 3),), options=options, **ROWS)
    assert_matches(engine, custom, torch.randn(11, 3))


def test_the_refusal_shows_how_to_write_one():
    shown = r"decompositions=\{torch.ops.bridge_tests.scaled.default: lambda x, k, shift: "
    with pytest.raises(bridge.ExportError, match=shown):
        convert(custom, (torch.randn(5, 3),))


def test_a_wrong_decomposition_is_named_with_the_line():
    options = {"decompositions": {torch.ops.bridge_tests.scaled.default: lambda x, k, s: x * k}}
    with pytest.raises(bridge.ExportError, match=r"(?s)decomposition of .*scaled.*test_custom.py"):
        convert(custom, (torch.randn(5, 3),), options=options)


WINDOW = np.hanning(5)[1:4].astype(np.float32)


def through_numpy(x):
    values = x.detach().cpu().numpy()
    values = WINDOW * np.tanh(values - values.mean(axis=0, keepdims=True))
    values += np.arange(len(values), dtype=np.float32)[:, None]
    both = np.concatenate([np.clip(values, 0, 4), np.asarray(values)[:, :1].astype(np.float32)], 1)
    return torch.from_numpy(both).to(x.device), torch.tensor(np.linalg.norm(both, axis=1)).to(x)


def with_sizes_in_numpy(x):
    n = x.shape[0]
    is_later = torch.from_numpy(np.triu(np.ones((n, n)), k=1).astype("uint8")).to(x.device) == 1
    weights = (x @ x.T / np.sqrt(n)).masked_fill(is_later, -1e9).softmax(-1)
    return (weights @ x).reshape(int(np.prod(x.shape))) / np.max(x.shape)


def test_sizes_stay_dynamic_in_numpy():
    engine = convert(with_sizes_in_numpy, (torch.randn(5, 3),), **ROWS)
    assert not engine.report.sides
    for n in (1, 2, 7, 12):
        assert_matches(engine, with_sizes_in_numpy, torch.randn(n, 3))


def test_steps_in_numpy_convert():
    engine = convert(through_numpy, (torch.randn(5, 3),), **ROWS)
    assert np is through_numpy.__globals__["np"] and np.__spec__.name == "numpy"
    for n in (1, 7, 12):
        assert_matches(engine, through_numpy, torch.randn(n, 3))
