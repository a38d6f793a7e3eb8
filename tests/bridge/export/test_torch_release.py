import sys

import pytest
import torch

import bridge
from models import convert


@pytest.mark.parametrize(("version", "why"), [("2.9.1+cu128", "too old"), ("2.15.0a0", "lacks")])
def test_a_torch_that_cannot_work_is_named(monkeypatch, version, why):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setitem(sys.modules, "bridge.export.from_torch", None)
    with pytest.raises(bridge.ExportError, match=why) as caught:
        convert(torch.nn.ReLU(), (torch.ones(2),))
    assert version in caught.value.cause and "torch>=2.11,<2.15" in caught.value.advice


def test_a_later_torch_that_has_all_we_use_converts(monkeypatch):
    convert(torch.nn.ReLU(), (torch.ones(2),))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.15.0"))
    assert convert(torch.nn.ReLU(), (torch.ones(2),)).report.passed("graph")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_sparse_example_is_named(layout):
    example = torch.eye(3).to_sparse(layout=layout)
    with pytest.raises(bridge.UsageError, match="x is a sparse"):
        convert(lambda x: x * 2, (example,), options={"cache": True})
