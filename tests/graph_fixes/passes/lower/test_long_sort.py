import numpy as np
import pytest

import graph_fixes
from graph_fixes import Target
from graph_fixes.passes.lower.long_sort import long_sort
from graphs import builds, changed_by, fixed, normal, parse


def sort(kind="float", largest=0, length="n"):
    return parse(f"""
        sort ({kind}[{length}, 2] x) => ({kind}[?, 2] values, int64[?, 2] order) {{
            k = Shape<end = 1>(x)
            values, order = TopK<axis = 0, largest = {largest}>(x, k)
        }}""")


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("int64", np.int64)])
def test_any_length_sorts_with_ties_in_order(kind, dtype, largest):
    feeds = [{"x": (3 * normal(n, 2, seed=n)).round().astype(dtype)} for n in (1, 7, 8, 9, 33, 50)]
    model, target = sort(kind, largest), Target({"n": (1, 50)}, topk_limit=8)
    assert changed_by(long_sort, model, target)
    fixed(model, *feeds, target=target)


def test_tensorrt_takes_it_only_afterwards():
    assert not builds(sort(length=3841))
    assert builds(graph_fixes.fix(sort(length=3841)))


def test_a_sort_within_the_limit_is_left_alone():
    assert not changed_by(long_sort, sort(length=3840))
