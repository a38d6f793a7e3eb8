import core_patterns
import onnx
import pytest

from models import HAS_GPU, assert_matches, cases_of, convert_case


@pytest.mark.parametrize("name", cases_of(core_patterns))
def test_core_pattern_is_one_right_engine(name, tmp_path):
    case = getattr(core_patterns, name)()
    engine = convert_case(case, output_dir=tmp_path)

    assert [plan.stat().st_size > 0 for plan in tmp_path.glob("*.plan")] == [True]
    assert engine.report.passed("graph")
    assert engine.report.passed("engine") == HAS_GPU
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert "NonZero" not in [node.op_type for node in graph.node]
    for sizes in case.points():
        assert_matches(engine, case.model.eval(), *case.inputs(**sizes))
