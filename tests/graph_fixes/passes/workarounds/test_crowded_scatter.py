import numpy as np
import pytest
import torch

from graph_fixes.passes.workarounds.crowded_scatter import crowded_scatter
from graphs import builds, lines_of, normal, ops, parse, rewritten, run
from mending import integers
from models import assert_matches, convert


def scatter(data, indices, updates, kind="float"):
    return parse(f"""g ({kind}[{data}] x, int64[{indices}] i, {kind}[{updates}] u)
        => ({kind}[{data}] y) {{ y = ScatterND(x, i, u) }}""")


@pytest.mark.parametrize(("n", "k"), [(4, 0), (4, 2), (2, 12), (1, 30)])
def test_results_stay_the_same(n, k):
    model = scatter("n, 3, 2", "k, k, 2", "k, k, 2")
    places = np.stack([integers(-n, n - 1, k, k), integers(-3, 2, k, k, seed=1)], axis=-1)
    # Each place has one value, so the order of the writes does not matter.
    feed = {"x": normal(n, 3, 2), "i": places}
    feed["u"] = normal(n, 3, 2, seed=2)[places[..., 0], places[..., 1]]
    result = rewritten(crowded_scatter, model)

    assert lines_of(result, "Pad") == [1]
    np.testing.assert_array_equal(*run(result, feed), *run(model, feed), strict=True)


@pytest.mark.parametrize("kind", ["float", "float16", "bfloat16", "int32", "int64", "bool"])
def test_every_type_builds(kind):
    result = rewritten(crowded_scatter, scatter("n", "k, 1", "k", kind))
    assert builds(result, n=(1, 4, 9), k=(0, 4, 500))


@pytest.mark.parametrize(
    "shapes", [("8, 3", "8, 1", "8, 3"), ("n, 5", "n, 4, 2", "n, 4"), ("n, 3", "1, 1", "1, 3")]
)
def test_enough_places_are_left_alone(shapes):
    assert ops(rewritten(crowded_scatter, scatter(*shapes))) == ["ScatterND"]


def test_an_engine_writes_a_last_index_after_many_repeats():
    def mark(x, ids):
        x = x.clone()
        x[ids] = 1.0
        return x

    engine = convert(
        mark,
        (torch.zeros(600), torch.zeros(5, dtype=torch.long)),
        dynamic_shapes=({0: "n"}, {0: "k"}),
        profiles={"n": (2, 600, 3000), "k": (1, 5, 3000)},
    )
    assert_matches(engine, mark, torch.zeros(4), torch.tensor([0] * 2999 + [-2]))
