import numpy as np
import pytest

from graph_fixes.passes.workarounds.branches import branches
from graphs import fixed, lines_of, ops, parse
from mending import left_alone, mended


def branching(size, then, otherwise, condition="Greater(total, zero)"):
    return f"""g (float[{size}] x) => (float[m] y) <float zero = {{0}}, int64[1] two = {{2}}> {{
        total = ReduceSum<keepdims=0>(x)
        pick = {condition}
        y = If(pick) <
            then_branch = a () => (float[] p) {{ {then} }},
            else_branch = b () => (float[] q) {{ {otherwise} }}> }}"""


FEEDS = [{"x": np.full(n, sign, np.float32)} for n in (3, 1) for sign in (1, -2)]


@pytest.mark.parametrize("otherwise", ["q = Neg(x)", "q = Tile(x, two)"], ids=["alike", "longer"])
def test_both_branches_are_computed(otherwise):
    model = parse(branching("n", "p = Exp(x)", otherwise))
    result = mended(branches, model, *FEEDS, refused=False, n=(1, 3, 5))
    assert "If" not in ops(result) and lines_of(result, "Exp") == [3]


def test_an_index_that_only_the_condition_keeps_in_range():
    model = parse(branching("n", "p = Exp(x)", "s = Cast<to=7>(x) q = Gather(x, s)"))
    feeds = [{"x": np.array(x, np.float32)} for x in ([50, 60], [-1, -2])]
    mended(branches, model, *feeds, refused=False, n=(1, 3, 5))


def test_a_constant_condition_keeps_its_branch():
    model = parse(branching("n", "p = Exp(x)", "q = Neg(x)", "Equal(zero, zero)"))
    assert ops(fixed(model, *FEEDS)) == ["Exp"]


def test_fixed_shapes_keep_their_if():
    assert left_alone(branches, branching(3, "p = Exp(x)", "q = Neg(x)"))
