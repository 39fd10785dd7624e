"""A survey's index.html, opened in headless Chromium."""

from dataclasses import replace

import pytest
from browsing import current, names, narrowest, overflowing
from playwright.sync_api import expect
from sample_bundles import MARKUP
from stories import TESTS

from opdrift.bundle import survey_folder
from opdrift.render import survey_table

STORED = survey_folder.load(TESTS / "released/survey-1")
TRIED = sorted({case.operator for case in STORED.cases})
RESIZE, PRELU = "nn.functional.interpolate.bilinear", "nn.functional.prelu"


def wider():
    """With an operator that was never tried, and three more targets that have tried only `erf`."""
    erf = next(case for case in STORED.cases if case.operator == "erf")
    others = ("tosa", "ethos-u55-128", "neutron-ir")
    return replace(
        STORED,
        operators=("abs", *TRIED),
        columns=(*STORED.columns, *(replace(STORED.columns[0], target=target) for target in others)),
        cases=(*STORED.cases, *(replace(erf, target=target, verdict="right") for target in others)),
    )


@pytest.fixture
def opened(visit, tmp_path):
    def open_page(survey, fragment="", width=1280):
        (tmp_path / "index.html").write_bytes(survey_table.page(survey))
        return visit(tmp_path, fragment, width=width, file="index.html")

    return open_page


def test_a_survey_of_the_first_release_opens_and_says_that_it_lists_only_what_it_tried(opened):
    page = opened(STORED)
    assert (names(page, "matrix"), names(page, "faults")) == (TRIED, ["wrong", "crashed"])
    expect(page.locator("#operators")).to_contain_text("only those that it tried are listed")


def test_an_operator_that_was_never_tried_is_shown_as_untried(opened):
    page = opened(wider())
    operators = page.locator("#operators")
    assert names(page, "matrix") == [*TRIED, "abs"]
    expect(operators).to_contain_text("1 of 5 operators is untried on every target.")
    expect(operators.locator("tbody tr").last.locator("td")).to_have_text(["untried"] * 4)
    operators.get_by_label("Filter by verdict").select_option("untried")
    operators.get_by_label("Filter by target").select_option("xnnpack fp32")
    assert names(page, "matrix") == ["abs"]
    expect(operators.locator("thead th:visible")).to_have_text(["Operator", "xnnpack fp32"])
    operators.get_by_label("Filter by target").select_option("tosa fp32")
    assert names(page, "matrix") == [name for name in (*TRIED, "abs") if name != "erf"]


def test_faults_and_operators_are_filtered(opened):
    page = opened(STORED)
    for card in ("#faults", "#operators"):
        page.locator(card).get_by_label("Filter by verdict").select_option("wrong")
    assert (names(page, "matrix"), names(page, "faults")) == ([RESIZE], ["wrong"])
    assert page.get_by_role("link", name="reproducer").get_attribute("href").endswith("/repro/finding-1.py")
    for card in ("#faults", "#operators"):
        page.locator(card).get_by_label("Filter by verdict").select_option("")
        page.locator(card).get_by_role("searchbox").fill("ERF")
    assert (names(page, "matrix"), names(page, "faults")) == (["erf"], ["No fault matches."])
    expect(page.locator("#operators .count")).to_have_text("1 of 4 operators")


def test_a_target_sorts_worst_first_and_what_is_untried_stays_last(opened):
    page = opened(wider())
    page.get_by_role("button", name="xnnpack fp32").click()
    assert names(page, "matrix") == [RESIZE, PRELU, "erf", "cummax", "abs"]
    page.get_by_role("button", name="xnnpack fp32").click()
    assert names(page, "matrix") == ["cummax", "erf", PRELU, RESIZE, "abs"]
    page.locator("#faults").get_by_role("button", name="Operator").click()
    assert names(page, "faults") == ["crashed", "wrong"]


def test_a_link_leads_to_its_fault_although_that_is_filtered_out_or_on_another_page(opened):
    wrong, crashed = (next(f for f in STORED.faults if f.verdict == verdict) for verdict in ("wrong", "crashed"))
    survey = replace(STORED, faults=(*(replace(wrong, id=f"copy-{number}") for number in range(120)), crashed))
    page = opened(survey)
    for _ in range(2):  # the second click does not change the address
        page.get_by_label("Search faults").fill("bilinear")
        page.locator("#matrix tr", has_text=PRELU).get_by_role("link", name="fault 1").click()
        expect(current(page, "faults")).to_contain_text("prelu")
        expect(current(page, "faults")).to_be_in_viewport()
    expect(current(opened(survey, f"#{crashed.id}"), "faults")).to_be_in_viewport()


def test_markup_stays_text(opened):
    faults = tuple(replace(fault, summary=MARKUP) for fault in STORED.faults)
    page = opened(replace(STORED, faults=faults, operators=(f'">{MARKUP}',)))
    for card in ("#faults", "#operators"):
        page.locator(card).get_by_role("searchbox").fill("<img")
        expect(page.locator(f"{card} tbody tr").first).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)


def test_the_tables_fit_a_phone(opened):
    page = opened(wider(), width=390)
    assert overflowing(page) == []
    for summary in page.locator("summary").all():
        summary.click()
    assert overflowing(page) == []
    assert narrowest(page.locator("td.description, #matrix details p")) > 300
