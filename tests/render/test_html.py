"""report.html, opened in headless Chromium as its reader would."""

import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from importlib import metadata

import numpy as np
import pytest
import safetensors.numpy
from browsing import clipboard, column, current, drawn, ids, narrowest, overflowing, painted
from playwright.sync_api import expect
from sample_bundles import FORMULA, MARKUP
from stories import RELEASED

import opdrift
from opdrift.core.recipe import Recipe
from opdrift.core.report import (
    Attempt,
    Cost,
    Deviation,
    Fix,
    ModuleCost,
    NodeId,
    Price,
    ScaleCost,
    Sensitivity,
    Source,
    Step,
)
from opdrift.render import html

pytestmark = pytest.mark.fault_of("1.6")
RESIZE = "upsample_bilinear2d"


@pytest.fixture
def rewritten(bundle, tmp_path):
    """A copy of the diverged bundle, with its page made from a changed report."""

    def write(change):
        folder = shutil.copytree(bundle("diverged"), tmp_path / "changed")
        html.write(folder, change(opdrift.load(folder), folder))
        return folder

    return write


def test_the_first_screen_says_what_is_wrong_and_where(visit, bundle):
    page = visit(bundle("int8"))
    expect(page.locator("h1")).to_contain_text("DIVERGED")
    finding = opdrift.load(bundle("int8")).findings[0]
    for text in (finding.summary, finding.source[0].text):
        expect(page.locator("#finding-1").get_by_text(text)).to_be_in_viewport(ratio=1)
    rungs = page.locator("#stages li")
    expect(rungs).to_contain_text(["export", "prepare", "dB", "Finding 1", "dB"])
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_finding_leads_to_its_line_and_its_plots(visit, bundle):
    page = visit(bundle("int8"))
    page.locator("#finding-1 .quote").click()
    expect(current(page, "source")).to_contain_text("F.interpolate(features")
    expect(current(page, "source")).to_contain_text("finding 1")
    expect(current(page, "source")).to_be_in_viewport()
    expect(page.locator("#source")).to_contain_text("def forward(self, features):")
    expect(current(page, "table")).to_contain_text("RESIZE")

    page.locator("#finding-1").get_by_role("link", name="Plots").click()
    for name in ("scatter", "histograms", "channels", "map"):
        plot = page.locator(f"[data-plot={name}]")
        expect(plot).to_be_in_viewport()
        assert painted(plot) > 300, name
    expect(page.locator("[data-plot=histograms]")).to_contain_text("quantization range")
    page.get_by_label("The channel axis").select_option("3")
    drawn(page)
    expect(page.get_by_label("The channel axis")).to_have_value("3")


def test_a_selection_shows_in_every_view_and_has_a_link(visit, bundle):
    page = visit(bundle("diverged"))
    page.locator("#table").get_by_role("link", name="tanh").click()
    expect(current(page, "source")).to_contain_text("torch.tanh")
    page.locator("#source").get_by_text("F.interpolate").click()
    expect(current(page, "table")).to_contain_text(RESIZE)
    expect(page.locator("#finding-1")).to_have_attribute("aria-current", "true")

    chart = page.locator("#along-charts")
    assert painted(chart) > 300
    chart.click(position={"x": 120, "y": 100})
    expect(current(page, "table").locator("a")).to_have_text("conv2d")

    link = page.locator("#selected").get_by_role("link", name="Link").get_attribute("href")
    again = visit(bundle("diverged"), link)
    expect(current(again, "table").locator("a")).to_have_text("conv2d")
    expect(again.locator("#along-charts")).to_be_in_viewport()


def with_more_findings(report, _):
    """Finding 7 is the real one, and finding 8 is unlocated. Both are below the first screen."""
    (real,) = report.findings
    unlocated = replace(real, op=None, nodes=(), source=(), module="", tensors=None, instances=())
    return replace(report, findings=(*[unlocated] * 6, real, unlocated))


def expect_to_open_at(page, number):
    expect(page.locator(f"#finding-{number}")).to_have_attribute("aria-current", "true")
    heading = page.locator(f"#finding-{number} h2")
    expect(heading).to_be_in_viewport(ratio=1)
    uncovered = """heading => {
        const {left, top} = heading.getBoundingClientRect();
        return heading.contains(document.elementFromPoint(left + 5, top + 5));
    }"""
    assert heading.evaluate(uncovered)


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize("number", [7, 8], ids=["located", "unlocated"])
def test_the_copied_link_of_a_finding_opens_at_that_finding(visit, rewritten, number, width):
    folder = rewritten(with_more_findings)
    page = visit(folder, width=width)
    page.locator(f"#finding-{number} .badge").click()
    page.get_by_role("link", name="Copy link").click()
    expect_to_open_at(visit(folder, "#" + clipboard(page).partition("#")[2], width=width), number)
    expect_to_open_at(visit(folder, f"#finding={number}", width=width), number)


def test_selecting_a_finding_by_its_line_leaves_the_page_where_it_is(visit, rewritten):
    folder = rewritten(with_more_findings)
    page = visit(folder)
    page.locator("#source").get_by_text("F.interpolate").click()
    expect(page.locator("#finding-7")).to_have_attribute("aria-current", "true")
    expect(current(page, "source")).to_be_in_viewport()
    page.get_by_role("link", name="Copy link").click()
    expect_to_open_at(visit(folder, "#" + clipboard(page).partition("#")[2]), 7)


def test_a_failure_without_any_operator_has_a_link(visit, rewritten):
    def unlocated(report, folder):
        return replace(report, operators=(), findings=with_more_findings(report, folder).findings[:1])

    page = visit(rewritten(unlocated), "#finding=1")
    page.get_by_role("link", name="Copy link").click()
    assert clipboard(page).endswith("#finding=1&view=finding-1")


@pytest.mark.parametrize("name", ["int8", "markup"])
def test_the_report_fits_a_phone_and_its_table_still_sorts(visit, bundle, name):
    page = visit(bundle(name), width=390)
    assert overflowing(page) == []
    assert narrowest(page.locator("#source code, #tensors figure")) > 250
    page.get_by_role("button", name="Status").click()
    assert ids(page)[0] == RESIZE


def test_the_table_searches_sorts_and_folds(visit, bundle):
    page = visit(bundle("diverged"))
    in_order = [operator.id for operator in opdrift.load(bundle("diverged")).operators]
    assert ids(page) == in_order
    page.get_by_label("Search operators").fill("DECODER.refine conv")
    assert ids(page) == ["conv2d_1"]
    page.get_by_label("Search operators").fill("(nothing")
    assert ids(page) == ["No operator matches."]
    page.get_by_label("Search operators").fill("")
    page.get_by_label("Which operators").select_option("wrong")
    assert ids(page) == [RESIZE]
    page.get_by_label("Which operators").select_option("all")

    page.get_by_role("button", name="Local").click()
    assert ids(page)[0] == RESIZE
    page.get_by_role("button", name="Local").click()
    assert ids(page)[-1] == RESIZE
    page.get_by_role("button", name="Id", exact=True).click()

    page.get_by_label("Fold by module").check()
    assert ids(page) == ["encoder (3)", "decoder (3)", *in_order[3:]]
    page.get_by_role("button", name="decoder").click()
    assert ids(page) == ["encoder (3)", "decoder (3)"]
    expect(page.locator("#table tbody tr").last).to_contain_text("finding 1")


def test_the_keyboard_reaches_every_view(visit, bundle):
    page = visit(bundle("diverged"))
    reached = set()
    for _ in range(50):
        page.keyboard.press("Tab")
        reached.add(page.evaluate("document.activeElement.closest('section')?.id"))
    assert {"findings", "along", "tensors", "source", "operators"} <= reached

    page.locator("#along-charts").focus()
    page.keyboard.press("End")
    expect(current(page, "table")).to_contain_text("tanh")
    page.keyboard.press("ArrowLeft")
    expect(current(page, "table")).to_contain_text("conv2d_1")
    current(page, "table").locator("a").focus()
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Enter")
    expect(page.locator("#selected")).to_contain_text(RESIZE)
    page.keyboard.press("Escape")
    expect(page.locator("#selected")).to_be_hidden()
    page.keyboard.press("/")
    page.keyboard.type("tanh(")
    assert "tanh" in ids(page) and RESIZE not in ids(page)


def test_a_clean_page_says_what_was_checked_and_follows_the_dark_theme(visit, bundle):
    page = visit(bundle("clean"), scheme="dark")
    expect(page.locator("h1")).to_contain_text("CLEAN")
    expect(page.locator("#scope")).to_contain_text("If the device is still wrong")
    expect(page.locator(".finding, #tensors, #fix")).to_have_count(0)
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 24)")
    page.get_by_role("button", name="Light / dark").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
    drawn(page)
    assert painted(page.locator("#along-charts")) > 300


def test_velas_cycles_are_shown_and_add_up_by_module(visit, bundle):
    page = visit(bundle("ethos-u"))
    operators = opdrift.load(bundle("ethos-u")).operators
    cycles = sum(operator.metrics.get("cycles", 0) for operator in operators if operator.module.startswith("encoder"))
    assert cycles > 0
    expect(page.get_by_role("button", name="Cycles")).to_be_visible()
    page.get_by_label("Fold by module").check()
    shown = page.locator("#table tbody tr").first.locator("td").nth(5).inner_text()
    assert float(shown.replace(",", "")) == pytest.approx(cycles, abs=0.1)
    assert re.fullmatch(r"\d+\.\d KB", column(page, "Peak SRAM")[0])


def test_a_failed_run_has_a_page_with_its_log(visit, bundle):
    page = visit(bundle("crashed"))
    expect(page.locator("h1")).to_contain_text("ERROR")
    expect(page.locator("#finding-1")).to_contain_text("crash")
    expect(page.locator("#stages")).to_contain_text("stopped here")
    expect(page.locator("#log mark")).to_contain_text("_linalg_det")
    page.locator("#log").scroll_into_view_if_needed()
    expect(page.locator("#log mark")).to_be_in_viewport(ratio=1)


def test_a_redacted_bundle_has_a_page_without_source_or_values(visit, bundle, cli, tmp_path):
    assert cli("pack", bundle("diverged"), "--redact", "--out", "redacted.zip").status == 0
    zipfile.ZipFile(tmp_path / "redacted.zip").extractall(tmp_path / "unpacked")
    (file,) = (tmp_path / "unpacked").rglob("report.html")
    whole = (bundle("diverged") / "report.html").read_text()
    for secret in ("F.interpolate", "def forward", '"scatter":{', str(bundle("diverged").parent)):
        assert secret in whole and secret not in file.read_text()
    page = visit(file.parent)
    page.locator("#finding-1 .quote").click()
    expect(current(page, "source")).to_contain_text("not in this bundle")


def test_markup_in_names_and_source_stays_text(visit, bundle):
    page = visit(bundle("markup"), "#finding=1")
    for view in ("#finding-1", "#source"):
        expect(page.locator(view)).to_contain_text(MARKUP)
    for view in ("#finding-1", "#table", "#selected"):
        expect(page.locator(view)).to_contain_text(FORMULA)
    expect(page.locator("img")).to_have_count(0)


def test_what_was_not_compared_never_looks_right(visit, rewritten):
    def hide(report, _):
        first, second, third, *rest = report.operators
        unseen = replace(first, id="$$a&b #1$$", compared=False, local=None, cumulative=None)
        lumped = replace(second, compared=False, segment_size=9)
        infinite = replace(third, local=Deviation("absolute", None, -300, 0))
        return replace(report, operators=(unseen, lumped, infinite, *rest))

    page = visit(rewritten(hide))
    expect(page.locator(".legend")).to_contain_text("not compared (2)")
    expect(page.locator("#table tbody tr").nth(2)).to_contain_text("in a wrong segment")
    page.get_by_label("Which operators").select_option("unseen")
    expect(page.locator("#table tbody tr")).to_contain_text(["not compared", "not compared (segment of 9)"])
    page.locator("#table tbody a").first.click()
    expect(page.locator("#selected")).to_contain_text("$$a&b #1$$")


def test_a_fix_is_plotted_with_every_attempt_and_its_code_is_copied(visit, rewritten):
    def cost(wide):
        return Cost({"8-bit": 100 - wide, "16-bit": wide}, {"8-bit": 5}, 3000)

    before, after = Price(12.0, 1, 0, 1, 4000, cost=cost(0)), Price(31.0, 0, 1, 2, 4200, cost=cost(40))
    tried = (
        Attempt(("--equalize",), False, Price(14.0, 0, None, None, None, cost=cost(0))),
        Attempt(("a crash",), True, Price(None, 1, None, None, None)),
        Attempt(("widen it",), True, after, chosen=True),
    )
    fix = Fix(True, Recipe("tosa", "int8"), ("widen it",), before, after, 2, False, "if a < b:\n    skip()", tried)
    folder = rewritten(lambda report, _: replace(report, fix=fix))
    page = visit(folder, "#fix")
    expect(page.locator("#fix")).to_contain_text("Fix, verified: widen it")
    expect(page.locator("#fix")).to_contain_text(".pte 4.0 KB -> 4.2 KB")
    expect(page.locator("#attempts tbody tr")).to_contain_text(["the check", "--equalize", "fails", "chosen"])
    points = "Bokeh.index.roots.map(view => view.model).find(plot => plot.yaxes?.[0].axis_label == 'SQNR in dB')"
    points += ".renderers.map(({glyph, data_source: {data}}) => [glyph.marker.value, data.x, data.y])"
    marks = [["circle", [100], [14]], ["circle", [], []], ["square", [100], [12]], ["star", [140], [31]]]
    assert page.evaluate(points) == marks
    expect(page.locator("#fix-unplotted")).to_contain_text("1 attempt")
    page.get_by_label("The cost to plot").select_option(".pte in KB")
    drawn(page)
    assert page.evaluate(points)[-1] == ["star", [4.2], [31]]
    page.get_by_role("button", name="Copy").click()
    assert clipboard(page).rstrip() == fix.snippet
    assert overflowing(visit(folder, width=390)) == []


def test_a_long_sequence_shows_its_worst_step_in_each_layer(visit, rewritten):
    steps = tuple(
        Step(n, 50.0, layers={"encoder": 300.0, "decoder": 7.0 if n == 123 else 60.0}, tokens=(1, 1 + (n == 199)))
        for n in range(200)
    )
    page = visit(rewritten(lambda report, _: replace(report, steps=steps)))
    expect(page.locator("#heat tbody th")).to_have_text(["encoder", "decoder", "the worst output", "the same token"])
    expect(page.locator("#heat .low")).to_have_text(["7", "no"])
    expect(page.locator("#heat .low").first).to_have_attribute("title", "step 123: 7.0 dB")
    page.locator("#heat").get_by_role("link", name="decoder").click()
    expect(current(page, "table")).to_contain_text(RESIZE)


ODD = {
    "has 1 NaN and 1 infinite": (np.ones((2, 3), "f4"), np.array([[1, np.nan, 1], [1, 2, -np.inf]], "f4"), 4),
    "has 4 NaN": (np.full(4, np.nan, "f4"), np.full(4, np.inf, "f4"), 2),
    "is empty": (np.ones((0, 3), "f4"), np.ones((0, 3), "f4"), 0),
    "Its value: 3 instead of 2": (np.array(2, "f2"), np.array(3, "f2"), 2),
    "1 of 3 elements differ": (np.array([True, False, True]), np.array([True, True, True]), 4),
    "No element differs": (np.full((3, 3), 1e30, "f4"), np.full((3, 3), 1e30, "f4"), 2),
    "cannot be paired": (np.arange(6), np.arange(4), 1),
    "Worst at [0]": (np.array([1.7e308, 0]), np.array([-1.7e308, 1e-320]), 4),
    "imaginary": (np.array([1 + 2j], "c8"), np.array([1 - 2j], "c8"), 4),
}


def test_odd_tensors_draw_sensibly(visit, rewritten):
    def with_odd_findings(report, folder):
        for number, (expected, actual, _) in enumerate(ODD.values()):
            safetensors.numpy.save_file(
                {"expected": expected, "actual": actual}, folder / f"tensors/{number}.safetensors"
            )
        (folder / "tensors/cut.safetensors").write_bytes(b"cut")
        groups = (*map(str, range(len(ODD))), "cut", "missing", "../../elsewhere")
        return replace(report, findings=tuple(replace(report.findings[0], tensors=group) for group in groups))

    page = visit(rewritten(with_odd_findings))
    expect(page.locator("#tensors-choice a")).to_have_count(len(ODD))
    for number, (fact, (*_, plots)) in enumerate(ODD.items(), 1):
        page.locator("#tensors-choice").get_by_role("link", name=f"Finding {number}").click()
        expect(page.locator("#tensors-facts")).to_contain_text(fact)
        drawn(page)
        expect(page.locator("#tensors figure")).to_have_count(plots)
        assert all(painted(plot) > 10 for plot in page.locator("#tensors figure").all()), fact


def test_five_thousand_operators_with_many_findings_fit_in_five_megabytes(visit, rewritten):
    def enlarge(report, folder):
        noise = np.random.default_rng(0).standard_normal((2, 1, 256, 64, 64), "f4")
        safetensors.numpy.save_file({"expected": noise[0], "actual": noise[1]}, folder / "tensors/big.safetensors")
        operators = []
        for number in range(5000):
            like = report.operators[number % len(report.operators)]
            line = Source("model.py", number + 1, "forward", f"hidden_{number} = self.blocks[{number}](hidden, mask)")
            names = {"id": f"op_{number}", "module": f"model.layers.{number // 50}.attention.part_{number % 50}"}
            operators.append(replace(like, **names, source=line, stack=(*like.stack, line)))
        blamed = [(NodeId("forward", operator.id), operator.source) for operator in operators[3::6]]
        findings = (replace(report.findings[0], nodes=(node,), source=(line,), tensors="big") for node, line in blamed)
        scales = tuple(
            ScaleCost(o.id, o.op, o.module, o.source, weight, 8, 30 + number % 47 / 3, False, (-3.125, 7.375), 1.25e-4)
            for number, o in enumerate(operators)
            for weight in (False, True)[: 1 + number % 2]
        )
        paths = dict.fromkeys(".".join(o.module.split(".")[:depth]) for o in operators for depth in range(6))
        found = Sensitivity("Output 0", 4, 9, 20, 10, scales, tuple(ModuleCost(path, 31.25, 0.0125) for path in paths))
        return replace(report, operators=tuple(operators), findings=tuple(findings), sensitivity=found)

    folder = rewritten(enlarge)
    assert (folder / "report.html").stat().st_size < 5_000_000
    page = visit(folder, "#op=op_4321&view=source")
    expect(current(page, "source")).to_contain_text("hidden_4321 ")
    expect(current(page, "source")).to_be_in_viewport()
    expect(current(page, "table")).to_contain_text("op_4321")
    page.get_by_role("button", name="Next").click()
    assert ids(page)[0] == "op_4400"
    page.get_by_label("Search operators").fill("layers.99.")
    expect(page.locator("#operators .count")).to_have_text("50 of 5,000 operators")


def test_the_chart_librarys_licence_travels_with_it(bundle):
    licence = metadata.distribution("bokeh").read_text("licenses/LICENSE.txt")
    page = (bundle("diverged") / "report.html").read_text()
    assert " ".join(licence.split()[-100:]) in re.sub(r"[\s*]+", " ", page[: page.index("bokeh = factory")])


def test_show_makes_the_same_page_without_torch_or_bokehs_python(bundle):
    code = (
        "import sys; from opdrift.commands import main; main(sys.argv[1:]);"
        "assert not {'torch', 'bokeh'} & set(sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", code, "show", bundle("diverged"), "--html"], capture_output=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout == (bundle("diverged") / "report.html").read_bytes()


@pytest.mark.parametrize("name", ["bundle", "pinned.zip"])
def test_a_bundle_of_the_first_release_has_a_working_page(cli, visit, tmp_path, name):
    report = opdrift.load(RELEASED / name)
    (tmp_path / "report.html").write_text(cli("show", RELEASED / name, "--html").out)
    page = visit(tmp_path, "#finding=1")
    expect(page.locator("#finding-1")).to_contain_text(report.findings[0].op)
    assert ids(page) == [operator.id for operator in report.operators]
