from dataclasses import replace

from stories import TESTS

from opdrift.bundle import survey_folder
from opdrift.render import survey_table


def test_the_page_filters_faults_and_operators_and_keeps_text_as_text(browser, tmp_path):
    survey = survey_folder.load(TESTS / "released/survey-1")
    survey = replace(survey, faults=tuple(replace(each, summary="<i>raw</i>") for each in survey.faults))
    (file := tmp_path / "index.html").write_bytes(survey_table.page(survey))
    page = browser.new_page()
    page.goto(file.as_uri())

    def shown():
        return page.locator("#matrix tbody tr:visible th").all_inner_texts(), page.locator("#faults tbody tr:visible")

    assert (len(shown()[0]), shown()[1].count(), page.locator("#faults i").count()) == (4, len(survey.faults), 0)
    page.select_option("#verdict", "wrong")
    assert shown()[0] == ["nn.functional.interpolate.bilinear"]
    assert shown()[1].get_by_role("link", name="reproducer").get_attribute("href").endswith("/repro/finding-1.py")
    page.select_option("#verdict", "")
    page.fill("#words", "ERF")
    assert (shown()[0], shown()[1].count()) == (["erf"], 0)
    page.close()
