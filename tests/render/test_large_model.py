"""report.html of a pretrained model with more than 100 operators, which quantization harms."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from browsing import clipboard, column, current, ids, overflowing, painted
from playwright.sync_api import expect

import opdrift
from opdrift.commands import main
from opdrift.core import words
from opdrift.render import html

pytestmark = pytest.mark.fault_of("1.6")
MODEL = Path(__file__).parents[1] / "models/minilm_resized.py"


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    out = tmp_path_factory.mktemp("minilm") / "bundle"
    assert main(["check", str(MODEL), "--target", "xnnpack", "--precision", "int8", "--out", str(out)]) == 1
    assert len(opdrift.load(out).operators) > 100
    return out


@pytest.fixture(scope="module")
def report(minilm):
    return opdrift.load(minilm)


def numbered(report, stage):
    return next((number, each) for number, each in enumerate(report.findings, 1) if each.stage == stage)


def in_lsb(cells):
    return [float(found[1]) for cell in cells if (found := re.match(r"([\d.]+) LSB", cell))]


def bar(page, name):
    return page.get_by_role("navigation").get_by_role("link", name=name)


def test_the_quantization_view_says_which_tensors_harm_the_output_most(visit, minilm, report):
    scales = sorted(report.sensitivity.scales, key=lambda scale: scale.sqnr_db)
    page = visit(minilm)
    bar(page, "Quantization").click()
    assert painted(page.locator("#scales-chart")) > 1000
    rows = page.locator("#scales tbody tr")
    expect(rows.first).to_contain_text(f"{words.decibels(scales[0].sqnr_db)}")
    expect(rows.first).to_contain_text(words.scale_range(scales[0]))
    expect(page.locator("#sides")).to_contain_text(words.decibels(report.sensitivity.weights_sqnr_db))
    expect(page.locator("#modules")).to_contain_text("encoder.layer")
    expect(page.locator("#histograms h3 a")).to_have_text([scale.id for scale in scales if scale.histogram])
    assert scales[0].histogram and painted(page.locator("#histograms figure").first) > 100

    rows.first.get_by_role("link", name=words.place(scales[0].source)).click()
    expect(current(page, "source")).to_contain_text(scales[0].source.text)
    expect(current(page, "source")).to_be_in_viewport()
    expect(current(page, "table").locator("a")).to_have_text(scales[0].id)


def test_each_scale_stands_at_the_operator_that_computes_its_values(report):
    order = {operator.id: number for number, operator in enumerate(report.operators)}
    places = [order[scale.id] for scale in report.sensitivity.scales]
    assert places == sorted(places)
    assert all(tensor.id in order for tensor in report.noisiest)
    worst = min(report.sensitivity.scales, key=lambda scale: scale.sqnr_db)
    assert sum(worst.histogram.counts) % 384 == 0 and worst.histogram.high == pytest.approx(worst.range[1], rel=0.2)


@pytest.mark.parametrize("title", ["Local", "Cumulative"])
def test_a_column_sorts_by_what_it_shows_and_a_module_shows_its_worst(visit, minilm, report, title):
    page = visit(minilm)
    page.get_by_label("Search operators").fill("bert.encoder")
    page.get_by_role("button", name=title).click()
    shown = in_lsb(column(page, title))
    assert len(set(shown)) > 1 and shown == sorted(shown, reverse=True)

    page.get_by_label("Fold by module").check()
    for name, cell in zip(ids(page), column(page, title), strict=True):
        if found := re.fullmatch(r"(\d) \(\d+\)", name):
            own = (getattr(o, title.lower()) for o in report.operators if f".layer.{found[1]}." in o.module)
            assert f"{max(each.error for each in own if each.unit == 'LSB'):g} LSB" in cell.split(", ")


def test_folded_modules_sort_by_their_totals(visit, minilm):
    page, title = visit(minilm), "Share of quantization noise"
    page.get_by_label("Fold by module").check()
    page.get_by_role("button", name=title).click()
    rows = zip(ids(page), column(page, title), strict=True)
    totals = [float(cell.strip("<%")) for name, cell in rows if re.fullmatch(r"\d \(\d+\)", name)]
    assert len(totals) == 6 and totals == sorted(totals, reverse=True) and sum(totals) > 90


@pytest.mark.parametrize("width", [1280, 1920])
def test_the_end_of_a_module_path_is_visible(visit, minilm, width):
    page = visit(minilm)
    page.set_viewport_size({"width": width, "height": 900})
    page.get_by_label("Search operators").fill("layer.3.attention.output.LayerNorm")
    hidden = """cell => {
        const [end, text] = [document.createRange(), cell.firstChild.firstChild];
        end.setStart(text, text.length - "output.LayerNorm".length), end.setEnd(text, text.length);
        const [inner, outer] = [end.getBoundingClientRect(), cell.getBoundingClientRect()];
        return inner.left < outer.left || inner.right > outer.right;
    }"""
    assert not page.locator("#table td.path").evaluate(hidden)


def test_no_table_overflows_on_a_phone(visit, minilm):
    assert overflowing(visit(minilm, width=390)) == []


def test_a_copied_link_shows_the_selected_findings_plots_and_no_others(visit, minilm, report):
    last = len(report.findings)
    page = visit(minilm, f"#finding={last}")
    bar(page, "Tensors").click()
    page.get_by_role("link", name="Copy link").click()
    assert clipboard(page) == page.url
    again = visit(minilm, "#" + page.url.partition("#")[2])
    expect(again.locator("#tensors-title")).to_contain_text(f"finding {last}")
    expect(again.locator("#tensors-title")).to_be_in_viewport()

    repeated = next(finding for finding in report.findings if finding.instances)
    for name in (report.operators[0].id, repeated.instances[1].nodes[0].id):
        other = visit(minilm, f"#op={name}&view=tensors")
        expect(other.locator("#tensors-title")).to_have_text(name)
        expect(other.locator("#tensors-facts")).to_contain_text("no plots")
        expect(other.locator("#tensors figure")).to_have_count(0)


def test_all_counts_of_operators_on_the_cpu_agree(visit, report, tmp_path):
    removed = replace(report.operators[-1], on_cpu=False, partitions=())
    html.write(tmp_path, report := replace(report, operators=(*report.operators[:-1], removed)))
    on_cpu = [operator for operator in report.operators if operator.on_cpu]
    in_part = sum(bool(operator.partitions) for operator in on_cpu)
    assert in_part
    page = visit(tmp_path)
    expect(page.locator("#scope")).to_contain_text(f"{sum(o.compared for o in on_cpu)} on the CPU")
    page.get_by_label("Which operators").select_option("cpu")
    assert ids(page) == [operator.id for operator in on_cpu]
    assert sum("in part" in cell for cell in column(page, "Runs on")) == in_part
    page.get_by_label("Which operators").select_option("all")
    page.get_by_label("Search operators").fill("on the CPU")
    assert ids(page) == [operator.id for operator in on_cpu]


def test_a_float_error_has_one_notation_and_its_tensors_their_own_dtype(visit, minilm, report):
    number, finding = numbered(report, "backend")
    page = visit(minilm, f"#finding={number}")
    error, allowed = re.findall(r"[\d.]+%", finding.summary)
    expect(current(page, "table").locator("td")).to_contain_text([error, allowed])
    expect(page.locator("#tensors-facts")).to_contain_text("float32")


def test_the_terms_are_explained_on_the_page(visit, minilm):
    page = visit(minilm)
    for meaning in (*words.TERMS.values(), *words.STAGE_MEANINGS.values()):
        expect(page.get_by_text(meaning)).to_be_visible()
    expect(page.locator("#verdict abbr")).to_have_attribute("title", words.TERMS["SQNR"])


def test_a_crashed_float_run_has_no_quantization_to_check(visit, cli, tmp_path):
    broken = MODEL.read_text().replace("return hidden.mean(1),", "return hidden[: 1 if hidden.sum() > 0 else 2],")
    (tmp_path / "broken.py").write_text(broken)
    assert cli("check", "broken.py", "--target", "xnnpack", "--precision", "fp16", "--out", "out").status == 3
    page = visit(tmp_path / "out")
    expect(page.locator("#stages li").nth(2)).to_contain_text("does not apply")
    expect(page.locator("#scope")).to_contain_text("not checked: export, backend, runtime.")
    expect(page.locator("#log mark")).to_contain_text("GuardOnDataDependentSymNode")


def test_arrow_keys_work_at_once_after_a_jump_to_a_chart(visit, minilm, report):
    page = visit(minilm)
    for view, last in (("Along the model", report.operators[-1]), ("Quantization", report.sensitivity.scales[-1])):
        bar(page, view).press("Enter")
        expect(page.locator(".chart:focus")).to_be_in_viewport()
        page.keyboard.press("End")
        expect(page.locator("#selected b").first).to_have_text(last.id)


def test_the_theme_outlasts_a_reload(visit, minilm):
    page = visit(minilm)
    page.get_by_role("button", name="Light / dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 24)")


def test_selecting_a_line_keeps_the_search(visit, minilm):
    page = visit(minilm)
    page.get_by_label("Search operators").fill("gelu")
    page.locator("#source").get_by_text("F.interpolate").click()
    expect(page.locator("#filtered-out")).to_be_visible()
    expect(page.get_by_label("Search operators")).to_have_value("gelu")
    page.get_by_role("button", name="Show it").click()
    expect(current(page, "table")).to_contain_text("upsample_bilinear2d")


def test_under_a_goal_the_page_states_no_limit_on_sqnr(visit, report, tmp_path):
    html.write(tmp_path, replace(report, settings={**report.settings, "goal": {"min_cosine": 0.5}}))
    page = visit(tmp_path)
    expect(page.locator("#stages")).not_to_contain_text("least allowed")
    expect(page.locator("#quantization .blamed")).to_have_count(0)


def test_a_check_without_the_analysis_says_how_to_get_it(visit, report, tmp_path):
    html.write(tmp_path, replace(report, sensitivity=None))
    expect(visit(tmp_path).locator("#quantization")).to_contain_text("--sensitivity")
