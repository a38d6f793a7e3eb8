import re
from pathlib import Path

from graph_fixes import PASSES

PAGE = Path(__file__).parents[2] / "docs" / "passes.md"


def test_the_page_lists_every_pass_in_the_order_in_which_they_run():
    tables = PAGE.read_text().split("## The passes")[1].split("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", tables, re.MULTILINE) == [step.name for step in PASSES]
