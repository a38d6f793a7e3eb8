"""A release of torch may lack anything that a rule names. The other rules must still work."""

import subprocess
import sys

PROGRAM = """
import torch
import torch._decomp
import torch._dynamo
import torch.onnx._internal.exporter._core

import bridge
from bridge import export


class Lacking:
    def __init__(self, real, *hidden):
        self.real, self.hidden = real, hidden

    def __getattr__(self, name):
        if name in self.hidden:
            raise AttributeError(name)
        return getattr(self.real, name)


aten = torch.ops.aten
hidden = Lacking(aten, "cummax")
hidden.median = Lacking(aten.median, "dim")
decompose = torch._decomp.get_decompositions
torch.ops.aten = hidden
del torch.cov, torch.fft.rfftfreq, torch.Tensor.unique, torch._decomp.get_decompositions
from bridge.export.operators import order, scans

torch.ops.aten, torch._decomp.get_decompositions = aten, decompose
assert aten.cummax.default not in scans.RULES.decompositions
assert aten.median.dim not in order.RULES.decompositions
assert aten.median.default in order.RULES.decompositions


def exported(function):
    model = torch.nn.Module()
    model.forward = function
    return export.export(model, export.Request((torch.rand(4, 3),)))


exported(lambda x: x.cummin(0))
for function in (
    lambda x: x.median(0),
    lambda x: torch.nn.functional.batch_norm(x, None, None, training=True),
):
    try:
        exported(function)
    except bridge.ExportError as error:
        print(error)
"""


def test_an_operator_an_overload_a_function_and_a_private_name_are_hidden():
    run = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "aten::median has no ONNX translation" in run.stdout
    assert "needs torch._decomp.get_decompositions, which torch" in run.stdout
