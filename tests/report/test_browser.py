"""The page in Chromium."""

import shutil

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def open_report(browser):
    """Open a report. The test fails if the page logs anything or requests any other URL."""
    page, page_errors = browser.new_page(), []
    page.on("console", lambda message: page_errors.append(message.text))
    page.on("pageerror", lambda error: page_errors.append(error.message))
    page.on("request", lambda request: request.is_navigation_request() or page_errors.append(request.url))

    def open_report(report, width=1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(report.page.as_uri())
        return page

    yield open_report
    page.close()
    assert page_errors == []


def test_table_sorts_numerically_with_missing_values_last(open_report, swept_report):
    table = open_report(swept_report).locator("table").first

    def sort_by(heading, column_index):
        table.get_by_role("button", name=heading).click()
        return [cell.split()[0] for cell in table.locator(f"tbody td:nth-child({column_index})").all_inner_texts()]

    for descending in (False, True):
        regrets = [float(cell.replace("−", "-")) for cell in sort_by("Scaled regret", 2)]
        assert regrets == sorted(regrets, reverse=descending)
    for _ in range(2):
        is_missing = [cell == "–" for cell in sort_by("Top-1", 5)]
        assert any(is_missing)
        assert is_missing == sorted(is_missing)
    assert sort_by("Metric", 1)[0] == "best"


def test_names_are_text_on_the_page(open_report, special_names):
    page = open_report(special_names)
    cells = page.get_by_role("region", name="The candidates").locator("tbody td:first-child").all_inner_texts()
    assert sorted(cells) == sorted(special_names.results.candidates["candidate"].unique())
    assert "The mean <script> in bins of $x_1$" in page.inner_text("main")
    assert (page.locator("script").count(), page.locator("img").count()) == (1, len(special_names.figures))


def test_narrow_viewport_shows_every_figure_without_horizontal_scroll(open_report, swept_report):
    page = open_report(swept_report, width=360)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == len(swept_report.figures)
