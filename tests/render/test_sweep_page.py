"""A sweep's index.html, opened in headless Chromium."""

import pytest
from browsing import current, names, narrowest, overflowing
from playwright.sync_api import expect
from sample_bundles import MARKUP

from opdrift.bundle.sweep_folder import Blame, Row
from opdrift.core.report import Coverage
from opdrift.render import sweep_table

SUMMARY = "Off by up to 127% on its own inputs (rounding explains 0.0213%)."
RESIZE = Blame("backend", "aten.upsample_bilinear2d.vec  in decoder.blocks.0.upsample", "segmenter.py:41", SUMMARY)
NOISE = Blame("quantize", "aten.linear.default  in head", "net10.py:7", f"The output is left 9 dB. {MARKUP}")


def checked(model, target, precision, sqnr_db, *findings):
    verdict, folder = "diverged" if findings else "clean", f"{model}/{target}-{precision}"
    return Row(model, target, precision, verdict, folder, sqnr_db, findings, Coverage(12, 12))


ROWS = [
    checked("segmenter", "xnnpack", "fp32", 11.0, RESIZE),
    checked("segmenter", "ethos-u55-128", "int8", 9.0, RESIZE),
    checked("segmenter", "xnnpack", "int8", 10.0, RESIZE),
    checked("net10", "xnnpack", "fp32", 140.0),
    checked("net10", "xnnpack", "int8", 9.0, NOISE),
    Row("net10", "ethos-u55-128", "fp32", "unsupported"),
    checked("net9", "xnnpack", "fp32", 95.0),
    Row("net9", "xnnpack", "int8", "refused", message=f"net9.py: raised ValueError({MARKUP!r}) while it was imported."),
    Row("late", "xnnpack", "fp32"),
]


@pytest.fixture
def opened(visit, tmp_path):
    (tmp_path / "index.html").write_bytes(sweep_table.page(ROWS))
    return lambda width=1280: visit(tmp_path, width=width, file="index.html")


@pytest.mark.parametrize("width", [390, 1280])
def test_models_sort_by_name_or_worst_first_on_a_target(opened, width):
    page = opened(width)
    headings = page.locator("#matrix").get_by_role("button")
    expect(headings).to_have_text(["Model", "xnnpack fp32", "xnnpack int8", "ethos-u55-128 int8"])
    assert names(page, "matrix") == ["segmenter", "net10", "net9", "late"]
    headings.nth(0).click()
    assert names(page, "matrix") == ["late", "net9", "net10", "segmenter"]
    headings.nth(1).click()
    assert names(page, "matrix") == ["segmenter", "net9", "net10", "late"]
    headings.nth(1).click()
    assert names(page, "matrix") == ["net10", "net9", "segmenter", "late"]


def test_models_are_filtered_by_name_verdict_and_target(opened):
    page = opened()
    models = page.locator("#models")
    models.get_by_label("Filter by verdict").select_option("diverged")
    assert names(page, "matrix") == ["segmenter", "net10"]
    models.get_by_label("Filter by target").select_option("xnnpack fp32")
    assert names(page, "matrix") == ["segmenter"]
    models.get_by_label("Filter by verdict").select_option("")
    models.get_by_label("Search models").fill("NET")
    assert names(page, "matrix") == ["net10", "net9"]


def test_findings_are_sorted_and_filtered_and_link_to_their_reports(opened):
    page = opened()
    findings = page.locator("#findings")
    findings.get_by_role("button", name="Model").click()
    assert names(page, "findings") == ["net10", "segmenter"]
    findings.get_by_label("Search findings").fill("bilinear 127%")
    findings.get_by_label("Filter by target").select_option("xnnpack int8")
    expect(findings.get_by_role("link")).to_have_attribute("href", "segmenter/xnnpack-int8/report.html#finding=1")


def test_a_refused_check_leads_to_its_reason_and_markup_stays_text(opened):
    page = opened()
    page.get_by_role("link", name="! refused").click()
    expect(current(page, "unreported")).to_contain_text(MARKUP)
    expect(page.locator("#findings")).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)


def test_the_tables_fit_a_phone(opened):
    page = opened(390)
    assert overflowing(page) == []
    assert narrowest(page.locator("td.description")) > 300


def test_the_page_can_be_read_without_scripts(browser):
    page = browser.new_page(java_script_enabled=False)
    page.set_content(sweep_table.page(ROWS).decode())
    assert names(page, "matrix") == ["segmenter", "net10", "net9", "late"]
    expect(page.get_by_role("searchbox")).to_have_count(0)
    page.close()
