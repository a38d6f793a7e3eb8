import pytest
import reported_patterns

from models import HAS_GPU, assert_matches, cases_of, convert_case


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow] * (i % 3 > 0))
        for i, n in enumerate(cases_of(reported_patterns))
    ],
)
def test_reported_pattern_is_one_right_engine(name, tmp_path):
    case = getattr(reported_patterns, name)()
    engine = convert_case(case, output_dir=tmp_path)

    assert [plan.stat().st_size > 0 for plan in tmp_path.glob("*.plan")] == [True]
    assert engine.report.passed("graph")
    assert engine.report.passed("engine") == HAS_GPU
    for sizes in case.points():
        assert_matches(engine, case.model.eval(), *case.inputs(**sizes))
