import shutil

import pytest

from bridge.report import Check, KeptNode, PassRecord, Report
from bridge.report.page import render
from graph_fixes import Origin

MARKUP = '"></title></svg><img src=x onerror="window.ran=1"><script>window.ran=1</script>{{ 1 }}'


def report_of(name="Net", status="passed"):
    line = Origin(f"{name}.py", 12, f"y = {name}(x)", f"encoder.{name}")
    return Report(
        name,
        precision="fp16",
        gpu=f"{name} GPU",
        passes=[PassRecord(name, 5, [line] * 5)],
        kept_float32=[KeptNode(name, name, f"{name} overflows", line)],
        checks=[
            Check("graph", {name: 1}, "passed", 0.0, 0.0),
            Check("engine", {name: 1}, "passed", 1e-3, 0.01),
            Check("engine", {name: 8}, status, 2e-2, 0.5 if status == "passed" else 4e6, name),
        ],
        notes=[name],
        seconds={"export": 4.0, name: 2.0},
    )


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    names = ("chromium", "chromium-browser", "google-chrome")
    if (path := next(filter(None, map(shutil.which, names)), None)) is None:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def opened(browser, tmp_path):
    context = browser.new_context(offline=True)

    def open_page(html):
        (tmp_path / "report.html").write_text(html, encoding="utf-8")
        page, requests = context.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert len(requests) == 1
        return page

    yield open_page
    context.close()


def test_the_verdict_comes_first_and_the_rest_in_order(opened):
    page = opened(render(report_of()))
    assert page.inner_text("body").startswith("The engine matches PyTorch on Net GPU.")
    sections = page.locator("section").all()
    names = [section.get_attribute("id") for section in sections]
    assert names == ["checks", "errors", "passes", "float32", "time"]
    assert "Net.py:12 in encoder.Net" in page.inner_text("#float32")
    assert "y = Net(x)" not in page.inner_text("#passes")
    page.click("#passes summary")
    assert "y = Net(x)" in page.inner_text("#passes")
    export, other = (bar.bounding_box()["width"] for bar in page.locator("#time i").all())
    assert export == pytest.approx(2 * other, abs=1)


@pytest.mark.parametrize("status", ["passed", "failed"])
def test_the_plot_puts_only_a_failure_beyond_the_limit(opened, status):
    page = opened(render(report_of(status=status)))
    limit = page.locator(".beyond").first.bounding_box()["x"]
    places = [mark.bounding_box()["x"] for mark in page.locator("circle").all()]
    assert places == sorted(places)
    assert [place > limit for place in places] == [False, False, status == "failed"]
    assert page.get_attribute("header", "class") == ("good" if status == "passed" else "bad")


@pytest.mark.parametrize("form", [render, Report._repr_html_])
def test_names_stay_text(opened, form):
    page = opened(form(report_of(MARKUP)))
    assert page.locator("img, script").count() == 0 and page.evaluate("window.ran") is None
    assert MARKUP in page.inner_text("body")


def test_long_names_fit_a_phone(opened):
    page = opened(render(report_of("größe_" * 30)))
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert "größe" in page.title()


def test_an_engine_that_was_not_run_is_not_shown_as_good():
    checks = [Check("graph", {}, "passed", 0, 0), Check("engine", {}, "not run", note="no GPU")]
    assert '<header class="partial">' in render(Report("Net", checks=checks))
    assert "No check was run" in render(Report("Net"))
    assert "(no GPU)" in Report("Net", checks=checks)._repr_html_()
