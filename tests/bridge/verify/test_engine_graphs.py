"""The engine's own passes are reported, checked and blamed like the others."""

import pytest
import torch

import bridge
from graph_fixes.passes.workarounds import small_products
from models import convert

ARGS = torch.randn(50, 3), torch.randn(3, 3)


def transform(points, pose):
    return points @ pose


def test_a_workaround_is_in_the_report_with_its_line():
    [record] = (r for r in convert(transform, ARGS).report.passes if r.name == "small_products")
    assert [line.text for line in record.lines] == ["return points @ pose"]


def test_a_fault_planted_in_a_workaround_is_named(monkeypatch):
    monkeypatch.setattr(small_products, "scaled", lambda total, _, edit: edit.op("Neg", total))
    with pytest.raises(bridge.VerificationError, match="pass small_products made") as failure:
        convert(transform, ARGS)

    assert failure.value.stage == "pass small_products"
    assert failure.value.places[0].origin.text == "return points @ pose"
    assert convert(transform, ARGS, options={"skip_passes": "small_products"}).report.passed(
        "graph"
    )


def test_a_workaround_that_crashes_is_named(monkeypatch):
    monkeypatch.setattr(small_products, "scaled", None)
    with pytest.raises(bridge.FixError, match=r"small_products failed(.|\n)*skip_passes"):
        convert(transform, ARGS)
