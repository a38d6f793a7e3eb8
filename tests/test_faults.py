"""The table of quirks against the installed release. A failure here means that a row is stale."""

import subprocess
from pathlib import Path

import pytest

import fault_probes
from bundles import start_python
from graph_fixes.quirks import Fault

RUN = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"


def is_seen(fault):
    with start_python(RUN, fault_probes.__file__, fault) as probe:
        try:
            # Running out of time counts as a hang, which a long sweep must not be taken for.
            patience = None if fault is Fault.CONFUSED_PRODUCTS else 120
            printed, _ = probe.communicate(timeout=patience)
        except subprocess.TimeoutExpired:
            probe.kill()
            return True
    print(printed)
    assert probe.returncode <= 0, "the probe itself failed"
    return probe.returncode < 0 or fault_probes.SEEN in printed


@pytest.mark.gpu
@pytest.mark.parametrize("fault", Fault)
def test_a_fault_is_there_exactly_where_the_table_says(fault):
    quirks = fault_probes.LIBRARY.quirks
    if not quirks.is_known:
        pytest.skip(f"{fault_probes.LIBRARY} has no row. The fault was seen: {is_seen(fault)}")
    seen = is_seen(fault)
    if fault is Fault.RACING_CONTEXTS and not seen:
        pytest.skip("the race is rare, and did not come up")
    assert seen == quirks.has(fault)


def test_every_fault_has_a_probe_and_a_row_in_the_docs():
    page = (Path(__file__).parents[1] / "docs" / "workarounds.md").read_text()
    assert [fault for fault in Fault if not hasattr(fault_probes, fault)] == []
    assert [fault for fault in Fault if f"`{fault}`" not in page] == []
