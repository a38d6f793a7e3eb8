import numpy as np
import pytest
import torch

from graph_fixes.passes.speed.wide_sums import wide_sums
from graphs import builds, lines_of, normal, ops, parse, rewritten, run
from models import convert


def product(rows=4, depth=128, kind="float16"):
    text = f"""g ({kind}[{rows}, {depth}] x) => ({kind}[{rows}, 8] y) {{
        y = Gemm<transB = 1>(x, w, bias)
    }}"""
    dtype = kind if kind != "float" else "float32"
    return parse(text, w=(normal(8, depth) / 16).astype(dtype), bias=normal(8).astype(dtype))


def test_a_product_of_few_rows_is_widened_and_gives_the_same():
    model, feed = product(), {"x": normal(4, 128).astype(np.float16)}
    result = rewritten(wide_sums, model)

    assert ops(result) == ["Cast", "Cast", "Gemm", "Cast", "Add"] and lines_of(result, "Gemm") == [
        1
    ]
    np.testing.assert_allclose(*run(result, feed), *run(model, feed), atol=4e-3, strict=True)
    assert builds(result)


@pytest.mark.parametrize(
    "settings", [{"rows": "n"}, {"rows": 2048}, {"depth": 64}, {"kind": "float"}]
)
def test_others_are_left_alone(settings):
    assert ops(rewritten(wide_sums, product(**settings))) == ["Gemm"]


def test_a_large_model_is_widened_at_any_number_of_rows():
    result = rewritten(wide_sums, product(rows="n", depth=160_000))
    assert ops(result) == ["Cast", "Cast", "Gemm", "Cast", "Add"]


@pytest.mark.gpu
def test_an_engine_is_about_as_exact_as_pytorch_in_float16():
    model, x = torch.nn.Linear(3072, 768).cuda(), torch.randn(128, 3072, device="cuda")
    engine, exact = convert(model, (x,), precision="fp16"), model(x)
    assert (engine(x) - exact).norm() < 1.5 * (model.half()(x.half()) - exact).norm()


def test_wide_sums_of_varying_rows_leave_the_plans_weights_narrow(tmp_path, monkeypatch):
    monkeypatch.setattr("graph_fixes.passes.speed.wide_sums._MANY_TERMS", 0)
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1280), torch.nn.Linear(1280, 1024)).half()
    sizes = {"dynamic_shapes": ({0: "n"},), "profiles": {"n": (1, 2, 64)}}
    options = {"buckets": False, "verify": False}
    with pytest.warns(match="verif"):
        engine = convert(
            model, (torch.randn(2, 1024).half(),), **sizes, options=options, output_dir=tmp_path
        )
    assert {"distinct_rows", "wide_sums"} <= {record.name for record in engine.report.passes}
    assert (tmp_path / "model.plan").stat().st_size < 1.2 * 2 * 2 * 1024 * 1280
