import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake

import bridge
from bridge.export import Request, export
from bridge.export.repeats import TracedCall


class Twice(nn.Module):
    """Its second step is a copy of the first."""

    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x):
        y, other = self.step(x)
        z = TracedCall("a", [x], [y]).again("b", [y])[0] if is_fake(x) else self.step(y)[0]
        return z + other


def exported(step):
    return export(Twice(step), Request((torch.ones(3),), None, ({0: "n"},), {"n": (2, 3, 9)}))


def test_a_copy_has_the_nodes_of_the_traced_call():
    found = [node.op for node in exported(lambda x: (x.sin().exp(), 1)).model.graph.nodes]
    assert found.count("Sin") == found.count("Exp") == 2


@pytest.mark.parametrize(
    "step",
    [lambda x: ((inner := x.sin()).exp(), inner), lambda x: (x + x[x > 0].sum(), 1)],
    ids=["a value leaks", "a size depends on the data"],
)
def test_what_a_copy_would_get_wrong_is_refused(step):
    with pytest.raises(bridge.ExportError, match="do not stand for other layers"):
        exported(step)
