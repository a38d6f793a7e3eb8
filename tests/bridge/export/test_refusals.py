import inspect

import numpy as np
import pytest
import torch
from torch import nn

import bridge
from models import assert_matches, convert


@torch.library.custom_op("refusal_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def helper(x):
    return torch.linalg.eigvalsh(x)


class Head(nn.Module):
    def forward(self, x):
        values = helper(x)
        noisy = values + torch.poisson(values)
        return twice(noisy), torch.linalg.inv(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Head(), Head()])

    def forward(self, x):
        return self.blocks[1](x)


def line_of(text):
    lines = inspect.getsource(inspect.getmodule(helper)).splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def refusal(model, *args, **settings):
    with pytest.raises(bridge.ExportError) as caught:
        convert(model, args, **settings)
    return caught.value


def test_every_operator_is_listed_with_its_line_module_and_advice():
    error = refusal(Net(), torch.eye(40))

    expected = {
        "return torch.linalg.eigvalsh(x)": "until it converges",
        "noisy = values + torch.poisson(values)": "random numbers",
        "return twice(noisy), torch.linalg.inv(x)": "at most 16",
    }
    for text, why in expected.items():
        assert any(p.origin.text == text and why in p.why for p in error.places), text
        assert f"test_refusals.py:{line_of(text)} in blocks.1" in str(error)
    assert "refusal_tests::twice is a custom operator" in str(error)
    assert len(error.places) == 4
    assert all(place.advice for place in error.places)
    assert len(str(error).splitlines()) <= 24
    assert isinstance(error.__cause__, torch.onnx.OnnxExporterError)


def test_a_line_that_many_layers_share_is_listed_once():
    class Noise(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(x, training=True)

    model = nn.Sequential(*(Noise() for _ in range(30)))
    error = refusal(model, torch.ones(3), options={"noise": False})
    assert len(str(error).splitlines()) <= 6
    assert "29 other modules" in str(error)
    assert "training=self.training" in str(error)


def test_an_operator_in_a_branch_is_listed():
    def branch(x):
        return torch.cond(x.sum() > 0, lambda t: torch.igamma(t, t), lambda t: t + 1, (x,))

    assert "igamma has no ONNX translation" in str(refusal(branch, torch.ones(3)))


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x + 1 if x.sum() > 0 else x, "torch.cond"),
        (lambda x: x + 1 if x.max().item() > 2 else x, "torch.cond"),
        (lambda x: sum(x for _ in range(x.argmax())), "mask"),
        (lambda x: torch.from_numpy(np.unwrap(x.numpy())), "numpy.unwrap"),
    ],
)
def test_python_that_needs_values_is_refused_at_its_line(function, advice, capfd):
    error = refusal(function, torch.ones(3))

    assert error.places[0].origin.line == function.__code__.co_firstlineno
    assert advice in str(error)
    assert error.__cause__ is not None
    assert "def forward" not in capfd.readouterr().err


def test_what_no_output_needs_is_not_refused():
    def unused(x):
        torch.rand(()), torch.linalg.eigvalsh(x)
        return nn.functional.dropout(x, 0.0, training=True) + 1

    assert_matches(convert(unused, (torch.eye(2),)), unused, torch.randn(2, 2))


class Overwrites(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.plain, self.weight, self.kind = torch.ones(4), torch.nn.Parameter(torch.ones(4)), kind

    def forward(self, x):
        scale = self.weight.data if self.kind == "data" else self.plain
        scale.copy_(x.mean(0))
        return x * scale


def test_a_parameter_that_each_call_overwrites_before_it_reads_converts():
    model = Overwrites("data")
    engine = convert(model, (torch.randn(2, 4),))
    assert model.weight.tolist() == [1] * 4
    for _ in range(2):
        assert_matches(engine, model, torch.randn(2, 4))


def test_a_copy_into_what_is_no_buffer_is_refused_at_its_line():
    with pytest.raises(bridge.ExportError, match="is no buffer") as caught:
        convert(Overwrites("attribute"), (torch.randn(2, 4),))
    assert [place.origin.text for place in caught.value.places] == ["scale.copy_(x.mean(0))"]
