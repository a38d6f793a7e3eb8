import numpy as np
import pytest

from graph_fixes.passes.speed.late_row_mask import late_row_mask
from graphs import changed_by, fixed, normal, ops, parse


def guarded(heads=1, other=0):
    return parse(
        f"""
        g (float[n, 2, seq, 4] q, float[n, 2, seq, 4] k, bool[n, {heads}, seq, 1] attends)
        => (float[n, seq, 3] y) {{
            heads = Attention(q, k, k)
            kept = Where(attends, heads, other)
            tokens = Transpose<perm = [0, 2, 1, 3]>(kept)
            rows = Reshape(tokens, joined)
            y = MatMul(rows, w)
        }}""",
        23,
        other=np.array(other, np.float32),
        joined=np.array([0, 0, 8]),
        w=normal(8, 3),
    )


def test_rows_are_zeroed_after_the_projection():
    feeds = [
        {"q": normal(n, 2, seq, 4), "k": normal(n, 2, seq, 4), "attends": normal(n, 1, seq, 1) > 0}
        for n, seq in [(1, 1), (3, 5)]
    ]
    assert ops(fixed(guarded(), *feeds))[-1] == "Where"


@pytest.mark.parametrize("near_miss", [{"heads": 2}, {"other": 1}])
def test_a_flag_for_each_head_or_another_value_is_left_alone(near_miss):
    assert not changed_by(late_row_mask, guarded(**near_miss))
