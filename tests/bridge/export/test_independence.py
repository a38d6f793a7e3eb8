"""An export neither depends on earlier ones nor leaves a trace in torch."""

import contextlib

import torch
from torch import nn

import bridge
import graph_fixes
from bridge.export import Request, export
from models import Lambda

aten = torch.ops.aten


def exported(model, x):
    request = Request((x,), None, ({0: "seq"},), {"seq": (1, 5, 9)}, 23)
    return graph_fixes.to_proto(export(model, request).model)


def export_others():
    exported(nn.GRU(3, 2, bidirectional=True), torch.randn(5, 2, 3))
    exported(Lambda(lambda x: torch.fft.rfft(x).abs().cummax(0)), torch.randn(5, 4))
    for refused in (lambda x: x if x.sum() > 0 else -x, torch.linalg.svdvals):
        with contextlib.suppress(bridge.ExportError):
            exported(Lambda(lambda x, f=refused: f(x)), torch.randn(5, 4))


def torch_state():
    operators = (aten.gru.input, aten.pad.default, aten.cummax.default, aten.mul.Tensor)
    return {
        "random": torch.get_rng_state().tolist(),
        "gradients": torch.is_grad_enabled(),
        "exporting": (torch.compiler.is_exporting(), torch.onnx.is_in_onnx_export()),
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "backends": (torch.backends.mkldnn.enabled, torch.backends.mha.get_fastpath_enabled()),
        "shapes": torch.fx.experimental._config.get_config_copy(),
        "kernels": [dict(operator.py_kernels) for operator in operators],
        "decompositions": dict(torch._decomp.decomposition_table),
    }


def test_the_graph_does_not_depend_on_earlier_exports():
    model, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
    first = exported(model, x)
    export_others()
    assert exported(model, x) == first


def test_torch_is_left_as_it_was():
    model, x = nn.Sequential(nn.ReflectionPad1d(1), nn.GRU(5, 4)), torch.randn(5, 2, 3)
    # Importing the exporter's modules registers decompositions of torch's own.
    exported(Lambda(lambda x: x + 1), x)
    before = torch_state()
    exported(model, x)
    with contextlib.suppress(bridge.ExportError):
        exported(Lambda(lambda x: x if x.sum() > 0 else -x), x)
    assert torch_state() == before
