import model_code_patterns
import pytest

from models import HAS_GPU, assert_matches, cases_of, convert_case

# The tests of sides and of quantised models have these.
ELSEWHERE = (
    "attention_kind_chosen_by_length",
    "position_table_resized_by_factor",
    "fake_quantised_convolution",
)


@pytest.mark.parametrize("name", [n for n in cases_of(model_code_patterns) if n not in ELSEWHERE])
def test_model_code_pattern_is_one_right_engine(name, tmp_path):
    case = getattr(model_code_patterns, name)()
    buckets = None if HAS_GPU else False  # They would double the time, and not be run.
    engine = convert_case(case, output_dir=tmp_path, options={"buckets": buckets})

    assert [plan.stat().st_size > 0 for plan in tmp_path.glob("*.plan")] == [True]
    assert engine.report.passed("graph")
    assert engine.report.passed("engine") == HAS_GPU
    for sizes in case.points():
        assert_matches(engine, case.model.eval(), *case.inputs(**sizes))
