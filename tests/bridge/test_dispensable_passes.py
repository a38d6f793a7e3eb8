import numpy as np
import pytest

import bridge
import graph_fixes
import graphs
from graph_fixes import rule
from models import convert

TEXT = "g (float[3] x) => (float[3] y) { a = Tanh(x) y = Exp(a) }"


def crashing(node, edit):
    edit.op("Neg", node.inputs[0])
    raise ValueError("planted")


def wrong(node, edit):
    return edit.op("Softsign", node.inputs[0])


def named(name, function):
    return graph_fixes.Pass(name, rule("Tanh")(function).run)


@pytest.mark.parametrize("fault", [crashing, wrong])
def test_a_failing_speed_pass_is_left_out_with_a_note(fault, monkeypatch):
    monkeypatch.setattr("bridge.fix.passes.PASSES", [named("early_token", fault)])
    x = graphs.normal(3)
    engine = convert(graphs.parse(TEXT), (x,))

    assert sum("speed pass early_token was left out" in n for n in engine.report.notes) == 1
    np.testing.assert_allclose(engine(x), np.exp(np.tanh(x)), 1e-3)


def test_any_other_pass_that_crashes_ends_the_conversion():
    with pytest.raises(bridge.FixError, match="The pass mine failed"):
        convert(graphs.parse(TEXT), options={"extra_passes": [named("mine", crashing)]})


def test_the_library_alone_warns_and_goes_on():
    with pytest.warns(UserWarning, match="early_token was left out"):
        result = graph_fixes.fix(graphs.parse(TEXT), passes=[named("early_token", crashing)])
    assert graphs.ops(result) == ["Tanh", "Exp"]
