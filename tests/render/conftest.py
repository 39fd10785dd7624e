import shutil

import pytest
from browsing import drawn
from playwright.sync_api import sync_playwright
from sample_bundles import made


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert program, "Chromium is needed: run .ci/install-browser."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def bundle(tmp_path_factory):
    return lambda name: made(tmp_path_factory, name)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a folder's page, away from the folder. The test fails if the page complains or asks for anything."""
    context = browser.new_context(offline=True, permissions=["clipboard-read"])
    trouble = []

    def open_page(folder, fragment="", scheme="light", width=1280, file="report.html"):
        alone = shutil.copy(folder / file, tmp_path / "alone.html")
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 720})
        page.emulate_media(color_scheme=scheme)
        page.on("console", lambda message: message.type in ("error", "warning") and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error.stack))
        page.on("dialog", lambda dialog: trouble.append(dialog.message))
        page.on("request", lambda asked: asked.url.startswith((alone.as_uri(), "data:")) or trouble.append(asked.url))
        page.goto(alone.as_uri() + fragment)
        drawn(page)
        return page

    yield open_page
    context.close()
    assert trouble == []
