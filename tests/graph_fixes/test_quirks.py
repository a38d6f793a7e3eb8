import re
from pathlib import Path

import pytest

import graph_fixes
from graph_fixes import Target, quirks
from graph_fixes.passes.engine import ENGINE_PASSES
from graphs import normal, parse

ROOT = Path(__file__).parents[2]
NMS = parse("""g (float[1, 9, 4] boxes, float[1, 1, 9] scores) => (int64[?, ?] at) {
    kept = NonMaxSuppression(boxes, scores)
    at = NonZero(kept)
}""")


def refused(model, target):
    return [found.op for found in graph_fixes.lint(graph_fixes.load(model), target)]


@pytest.mark.parametrize("version", ["10.0.1.6", "10.13.3.9", "11.1.0.5"])
def test_classic_tensorrt_is_not_refused_what_it_has(version):
    assert refused(NMS, Target(quirks=quirks.of("tensorrt", version))) == []
    assert refused(NMS, Target(has_plugins=True)) == []
    assert refused(NMS, Target()) == ["NonMaxSuppression", "NonZero"]


def test_a_workaround_runs_only_where_its_fault_is():
    text = """g (float[n, 3] x, float[n, 16] c) => (float[n, 16] y) {
        h = MatMul(x, a)
        p = MatMul(h, b)
        y = Sub(c, p)
    }"""

    def applied(row):
        model = graph_fixes.load(parse(text, a=normal(3, 32), b=normal(32, 16)))
        return {a.name for a in graph_fixes.run_passes(model, Target(quirks=row), ENGINE_PASSES)}

    assert applied(quirks.of("tensorrt_rtx", "1.5.0.114")) == {
        "small_products",
        "subtracted_products",
    }
    assert applied(quirks.of("tensorrt", "11.1.0.5")) == set()


def test_a_custom_operator_needs_its_plugin():
    model = parse("g (float[2] x) => (float[2] y) { y = mine.Warp(x) }")
    model.opset_import.add(domain="mine", version=1)
    [on_rtx], [unloaded] = (
        graph_fixes.lint(graph_fixes.load(model), Target(quirks=row))
        for row in (quirks.CAUTIOUS, quirks.CLASSIC)
    )
    assert "takes no plugins" in on_rtx.why and "Options(plugins=" in unloaded.advice
    assert refused(model, Target(quirks=quirks.CLASSIC, plugins=frozenset({"Warp"}))) == []


def test_a_release_with_no_row_gets_every_workaround_and_an_old_one_none():
    later = quirks.of("tensorrt_rtx", "1.9.0.1")
    assert later.faults == set(quirks.Fault) and not later.is_known
    assert quirks.of("tensorrt_rtx", "1.4.0.76") is quirks.of("tensorrt", "8.6.1") is None


def test_nothing_else_asks_for_a_library_by_name():
    naming = re.compile(r"""["']tensorrt_rtx["']|is_rtx""")
    sources = [*ROOT.glob("bridge/**/*.py"), *ROOT.glob("graph_fixes/**/*.py")]
    found = {path.name for path in sources if naming.search(path.read_text())}
    assert found == {"quirks.py", "options.py"}
