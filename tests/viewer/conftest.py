import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

BROWSERS = (
    os.environ.get("GRAPHTAP_TEST_BROWSER", "chromium"),
    "chromium-browser",
    "google-chrome",
)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a graph's page, or any HTML. Any console message, dialog or request fails the test."""
    context = browser.new_context(viewport={"width": 1440, "height": 900}, reduced_motion="reduce")
    context.set_default_timeout(20_000)
    faults = []

    def open_page(graph, **options):
        path = tmp_path / f"{len(context.pages)}.html"
        path.write_text(graph, encoding="utf-8") if isinstance(graph, str) else graph.save(
            path, **options
        )
        page = context.new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda fault: faults.append(str(fault)))
        page.on(
            "request",
            lambda request: request.url.startswith(path.as_uri()) or faults.append(request.url),
        )
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert faults == []
