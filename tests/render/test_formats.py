"""Markdown, CSV, the Model Explorer overlay, and what the page is made of."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from sample_bundles import FORMULA, MARKUP, made

import opdrift
from opdrift.core.report import Source
from opdrift.driver import finishing
from opdrift.render import markdown, spreadsheet
from opdrift.render.html import tensors

pytestmark = pytest.mark.fault_of("1.6")
RESIZE = "upsample_bilinear2d"
PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return lambda name: made(tmp_path_factory, name)


def tokens(text):
    return [piece for block in PARSER.parse(text) for piece in block.children or [block]]


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_markdown_has_the_verdict_the_finding_and_on_request_the_operators(cli, bundle):
    finding = opdrift.load(bundle("diverged")).findings[0]
    brief, whole = (cli("show", bundle("diverged"), "--markdown", *more) for more in ([], ["--operators"]))
    assert brief.status == 0 and brief.out.startswith("## DIVERGED")
    assert f"{finding.source[0].text}  # upsampler.py:{finding.source[0].line}" in brief.out
    assert finding.summary in [token.content for token in tokens(brief.out)]
    assert "`tanh`" in whole.out and "`tanh`" not in brief.out
    assert cli("show", bundle("crashed"), "--markdown").out.startswith("## ERROR")


def test_markup_stays_text_in_markdown(cli, bundle):
    parsed = tokens(cli("show", bundle("markup"), "--markdown", "--operators").out)
    assert any(MARKUP in token.content for token in parsed if token.type == "fence")
    assert FORMULA in [token.content for token in parsed if token.type == "code_inline"]
    assert not {"html_inline", "html_block", "link_open", "strong_open"} & {token.type for token in parsed}


PIECES = st.sampled_from([*"`*_[]()<>&|~#$\\!-+=. \na", "```", "1. ", "<b>", "@me", "x://y", "&amp;", "---"])


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(text=st.lists(PIECES, max_size=8).map("".join))
def test_no_text_changes_the_structure_of_the_markdown(bundle, text):
    def structure(text):
        source = Source("a.py", 1, text=text)
        finding = replace(report.findings[0], module=text, summary=text, source=(source,))
        operators = (replace(report.operators[3], module=text),)
        changed = replace(report, model=text, findings=(finding,), notes=(text,), operators=operators)
        kinds = [token.type for token in tokens(markdown.encode(changed, operators=True))]
        return [kind for kind in kinds if kind not in ("text", "code_inline")]

    report = opdrift.load(bundle("diverged"))
    assert structure(f"{text}a") == structure("a")


def test_csv_has_a_row_of_numbers_for_each_operator(cli, bundle):
    operators = opdrift.load(bundle("diverged")).operators
    table = rows(cli("show", bundle("diverged"), "--csv").out)
    assert [row["id"] for row in table] == [operator.id for operator in operators]
    assert [float(row["local_error"]) for row in table] == [operator.local.error for operator in operators]
    assert [(row["id"], row["stage"]) for row in table if row["status"] == "finding 1"] == [(RESIZE, "backend")]


def test_csv_of_a_failed_run_holds_its_finding(cli, bundle):
    assert "crash" in [row["cause"] for row in rows(cli("show", bundle("crashed"), "--csv").out)]


def test_formulas_stay_text_in_csv(cli, bundle):
    (row,) = (row for row in rows(cli("show", bundle("markup"), "--csv").out) if row["id"] == RESIZE)
    assert row["module"] == f"'{FORMULA}" and row["source"].endswith(MARKUP)
    report = opdrift.load(bundle("diverged"))
    for text in ("+1", "-x", "@a", "\t=1", " =1"):
        operator = replace(report.operators[0], source=Source("a.py", 1, text=text))
        assert rows(spreadsheet.encode(replace(report, operators=(operator,))))[0]["source"] == f"'{text}"


def test_the_overlay_names_the_nodes_that_model_explorer_shows(bundle):
    from model_explorer import node_data_builder
    from model_explorer.builtin_pytorch_exportedprogram_adapter import BuiltinPytorchExportedProgramAdapter

    program = str(bundle("diverged") / "artifacts/exported_program.pt2")
    (graph,) = BuiltinPytorchExportedProgramAdapter().convert(program, {"const_element_count_limit": 4})["graphs"]
    overlay = json.loads((bundle("diverged") / "model-explorer.json").read_text())
    results = node_data_builder.GraphNodeData(**overlay[graph.id]).results
    results = {name: node_data_builder.NodeDataResult(**result) for name, result in results.items()}
    labels = {node.id: node.label for node in graph.nodes}
    operators = opdrift.load(bundle("diverged")).operators
    assert {name: labels[name] for name in results} == {o.id: o.op.rpartition(".")[0] for o in operators}
    assert [name for name, result in results.items() if "finding 1" in result.value] == [RESIZE]
    assert [result.bgColor for result in results.values()].count(results[RESIZE].bgColor) == 1


def test_one_wrong_element_of_a_large_tensor_shows_in_every_plot():
    expected = np.zeros((1, 600, 130, 10), "f4")
    actual = expected.copy()
    actual[0, 599, 129, 3] = 7
    plots = tensors.plots(expected, actual, "float32", None)
    assert "Worst at [0, 599, 129, 3]: 7 instead of 0." in plots.facts
    assert plots.scatter.actual.count(7) == 1 and plots.histograms.actual[-1] == 1
    assert [profile.errors.index(7) for profile in plots.profiles] == [599 // 3, 129, 3]
    assert np.argwhere(plots.map.errors).tolist() == [[129 // plots.map.steps[0], 3]]


def test_the_listing_holds_the_function_alone_and_nothing_of_a_file_that_changed(bundle, tmp_path):
    file = tmp_path / "model.py"
    file.write_text("KEY = 1\nclass A:\n    def forward(self, x):\n        y = x + 1\n        return y\n")
    report = opdrift.load(bundle("diverged"))
    operator = replace(report.operators[0], stack=(Source(str(file), 4, "forward", "y = x + 1"),))
    report = replace(report, operators=(operator,), findings=())
    assert [line.text for line in finishing.listing(report)] == file.read_text().splitlines()[2:]
    file.write_text("# moved\n" + file.read_text())
    assert finishing.listing(report) == ()
