import numpy as np
import pytest

import graph_fixes
from graph_fixes.passes.lower.symbolic_expand import symbolic_expand
from graphs import builds, changed_by, fixed, lines_of, normal, ops, parse, run

TILE = """
tile (float[batch, 1, 4] x, float[batch, seq, 4] history) => (float[?, ?, ?] y) {{
    length = Shape<start = 1, end = 2>(history)
    wanted = Concat<axis = 0>(keep, length, keep)
    {target}
    tiled = Expand(x, target)
    y = {use}
}}"""
TARGETS = {
    "dynamo": "target = Abs(wanted)",
    "torchscript": """
        rank = Shape(wanted)
        ones = ConstantOfShape<value = int64[1] {1}>(rank)
        kept = Mul(ones, keep)
        is_kept = Equal(wanted, kept)
        target = Where(is_kept, ones, wanted)""",
    "raw": "target = Identity(wanted)",
}
JOIN = "Concat<axis = 2>(tiled, history)"
FEEDS = [{"x": normal(b, 1, 4), "history": normal(b, s, 4)} for b, s in [(1, 1), (2, 5), (3, 1)]]


def tile(exporter, use=JOIN, opset=18):
    return parse(TILE.format(target=TARGETS[exporter], use=use), opset, keep=np.array([-1]))


@pytest.mark.parametrize("opset", [15, 23])
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_the_target_becomes_plain_sizes(exporter, opset):
    model = tile(exporter, opset=opset)
    result = fixed(model, *FEEDS)
    assert sorted(ops(result)) == ["Concat", "Concat", "Expand", "Shape"]
    assert lines_of(result, "Expand") == lines_of(model, "Expand")


def test_a_raw_minus_one_builds_only_afterwards():
    result, ranges = fixed(tile("raw")), {"batch": (1, 2, 4), "seq": (1, 5, 9)}
    for feed in FEEDS:
        np.testing.assert_array_equal(run(result, feed)[0], run(tile("dynamo"), feed)[0])
    assert not builds(tile("raw"), **ranges)
    assert builds(result, **ranges)


def test_an_expand_that_only_feeds_broadcasting_goes():
    assert ops(fixed(tile("torchscript", "Mul(tiled, history)"), *FEEDS)) == ["Mul"]


@pytest.mark.parametrize("use", ["Mul(tiled, x)", "Mul(tiled, tiled)"])
def test_an_expand_that_makes_the_size_stays(use):
    assert "Expand" in ops(fixed(tile("dynamo", use), *FEEDS))


def test_a_target_from_the_data_is_left_alone():
    model = parse("""
        tile (float[1, 4] x, int64[2] wanted) => (float[?, ?] y) {
            target = Abs(wanted)
            y = Expand(x, target)
        }""")
    assert not changed_by(symbolic_expand, model)


def test_inside_a_subgraph():
    model = parse(
        """
        tile (float[1, 4] x, float[seq, 4] history, bool go) => (float[?, ?] y) {
            y = If(go) <
                then_branch = yes () => (float[?, ?] tiled) {
                    length = Shape<end = 1>(history)
                    wanted = Concat<axis = 0>(length, keep)
                    target = Abs(wanted)
                    tiled = Expand(x, target)
                },
                else_branch = no () => (float[?, ?] same) { same = Neg(history) }
            >
        }""",
        keep=np.array([-1]),
    )
    result = graph_fixes.fix(model, passes=[symbolic_expand])
    inner = [node.op_type for branch in result.graph.node[0].attribute for node in branch.g.node]
    feed = {"x": normal(1, 4), "history": normal(3, 4), "go": np.array(True)}
    assert "Abs" not in inner
    np.testing.assert_array_equal(run(result, feed)[0], run(model, feed)[0])
