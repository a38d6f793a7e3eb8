import pytest

from graph_fixes import PASSES, Target, bounds, load, run_passes
from graphs import normal, parse, run

CONSTANTS = """<int64[1] flat = {-1}, int64[2] pairs = {-1, 2}, int64[2] twice = {2, 1},
    int64[4] edges = {1, 0, 2, 0}, int64 zero = {0}, int64 one = {1}>"""


def graph(nodes):
    return parse(f"g (float[n,4] x) => (float[] y) {CONSTANTS} {{ {nodes} }}")


def longest(model, target):
    model = load(model)
    run_passes(model, target, [step for step in PASSES if step.name == "fold_constants"])
    return bounds.longest(model.graph.outputs[0], 0, target)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Reshape(x, flat)",
        "y = Reshape(x, pairs)",
        "f = Reshape(x, flat) y = Concat<axis=0>(f, f)",
        "t = Tile(x, twice) y = Pad(t, edges)",
        "s = Size(x) r = Range(zero, s, one) y = Cast<to=1>(r)",
    ],
)
def test_the_bound_is_the_length_at_the_largest_input(nodes):
    (result,) = run(graph(nodes), {"x": normal(7, 4)})

    assert longest(graph(nodes), Target({"n": (1, 7)})) == len(result)
    assert longest(graph(nodes), Target()) is None
