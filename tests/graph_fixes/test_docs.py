import re
from pathlib import Path

from graph_fixes import PASSES
from graph_fixes.passes.engine import ENGINE_PASSES

PAGE = Path(__file__).parents[2] / "docs" / "passes.md"


def test_the_page_lists_every_pass_in_the_order_in_which_they_run():
    tables = PAGE.read_text().split("## The passes")[1].split("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", tables, re.MULTILINE) == [step.name for step in PASSES]


def test_the_engines_passes_are_listed_in_their_order():
    page = PAGE.with_name("workarounds.md").read_text()
    table = page.split("## The engine's passes")[1].split("\n## ")[0]
    names = re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)
    assert names == [step.name for step in ENGINE_PASSES]
