"""Checks many operators in one conversion, since each conversion takes seconds."""

import torch
from case import Case

from models import HAS_GPU, assert_matches, convert


class Together(torch.nn.Module):
    """Returns each function's result under its name, so that a mismatch says which it was."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions
        self.layers = torch.nn.ModuleList(
            f for f in functions.values() if isinstance(f, torch.nn.Module)
        )

    def forward(self, *args):
        return {name: function(*args) for name, function in self.functions.items()}


def check(inputs, axes=None, ranges=None, /, **functions):
    """Each function against eager PyTorch, at the least, most and two other sizes."""
    case = Case(Together(functions).eval(), inputs, axes, ranges or {})
    engine = convert(
        case.model,
        inputs(**case.points()[0]),
        dynamic_shapes=axes,
        profiles=ranges,
        options={"verify": False, "max_cuda_graphs": 0, "max_data_size": 256},
    )
    # A GPU rounds the operands of matrix products.
    tolerance = 1e-2 if HAS_GPU else 2e-4
    for sizes in case.points():
        assert_matches(engine, case.model, *inputs(**sizes), tolerance=tolerance)


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x
