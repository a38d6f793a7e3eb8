import pytest

from graph_fixes import Target, lint, load, run_passes
from graphs import builds, parse

IMAGE = "float[1,2,6,6] x"
POOL = "kernel_shape=[2,2]"


def findings(model, target=None):
    model, target = load(model), target or Target()
    run_passes(model, target)
    return lint(model, target)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("(float[3,3] x) => (float y) { y = Det(x) }", "no such operator"),
        (f"({IMAGE}) => (float[] y) {{ y = LpPool<{POOL}, p=3>(x) }}", "p = 1 or 2"),
        (f"({IMAGE}) => (float[] y, int64[] i) {{ y, i = MaxPool<{POOL}>(x) }}", "no indices"),
        (
            f"""({IMAGE}) => (float[] y) <int64[4] s = {{1, 2, 3, 3}}> {{
            y = Resize<mode="linear", antialias=1>(x, , , s) }}""",
            "antialias",
        ),
        ("(float[1,1,1,1,1,1,1,1,2] x) => (float[] y) { y = Exp(x) }", "9 axes"),
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", "strings"),
        ("(int64 end) => (int64[n] y) <int64 one = {1}> { y = Range(one, end, one) }", "no shape"),
    ],
)
def test_lint_names_what_the_real_builder_refuses(text, why):
    model = parse(f"g {text}")

    assert [why in found.why and bool(found.advice) for found in findings(model)] == [True]
    assert not builds(model)


def test_every_offender_is_listed_at_once_with_its_line():
    model = parse("""g (float[3,3] x) => (float y, int32[3,1] z, float[3,3] w) {
        y = Det(x)
        e = Exp(x)
        z = Multinomial(e)
        w = my.domain.Thing(x) }""")
    model.opset_import.add(domain="my.domain", version=1)

    found = [(each.op, each.origin.line) for each in findings(model)]
    assert found == [("Det", 1), ("Multinomial", 3), ("Thing", 4)]
    assert [each.op for each in findings(model, Target(has_plugins=True))] == ["Det", "Multinomial"]


def test_a_size_from_data_inside_a_loop_is_found():
    model = parse("""g (float[5] x, int64[1] end) => (float[2] y)
        <int64 two = {2}, bool yes = {1}, int64[1] zero = {0}> {
        y = Loop(two, yes) <body = b (int64 i, bool go) => (bool on, float total) {
            on = Identity(go)
            part = Slice(x, zero, end, zero)
            total = ReduceSum<keepdims=0>(part) }> }""")
    assert [each.op for each in findings(model)] == ["Slice"]


def test_a_plain_graph_has_no_findings():
    assert findings(parse(f"g ({IMAGE}) => (float[] y) {{ y = MaxPool<{POOL}>(x) }}")) == []
