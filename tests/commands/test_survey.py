"""`opdrift survey`, on real faults of the backends, and `diff` of two surveys."""

import json
import os
import pickle
import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from stories import RESIZE, TESTS

from opdrift import bundle
from opdrift.bundle import survey_folder
from opdrift.bundle.survey_folder import SurveyCase
from opdrift.core.job import Job, Settings, Subject, Workspace
from opdrift.core.recipe import Recipe
from opdrift.core.survey import NEIGHBOURS, Catalogue, Drawn, Planned
from opdrift.driver.survey import faults, running, tasks
from opdrift.driver.survey.covering import Covering
from opdrift.driver.survey.schedule import Schedule
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.remedy.subgraph_runner import SubgraphRunner
from opdrift.engine.survey import capturing, drawing, neighbours, trials

STORED = TESTS / "released/survey-1"
XNNPACK = ("--target", "xnnpack", "--precision", "fp32", "--jobs", "1", "--out", "out")


def verdicts(folder="out"):
    return {case.id: case.verdict for case in survey_folder.load(Path(folder)).cases}


@pytest.mark.fault_of("1.6")
def test_a_survey_finds_a_fault_resumes_and_confirms_it_in_plain_executorch(cli):
    command = ("survey", *XNNPACK, "--ops", "interpolate.bilinear", "cummax,prelu", "erf", "--per-operator", "3")
    assert cli(*command, "--no-reproducers").status == 3
    first = verdicts()
    assert first["nn.functional.interpolate.bilinear/12/conv-and-relu"] == "unconfirmed"
    assert first["nn.functional.interpolate.bilinear/0/alone"] == "right"
    assert (first["erf/0/alone"], first["nn.functional.prelu/0/alone"]) == ("refused", "crashed")
    assert {verdict for name, verdict in first.items() if name.startswith("cummax")} == {"unsupported"}
    assert {"erf", "nn.functional.conv2d", "bernoulli"} <= set(survey_folder.load(Path("out")).operators)

    result = cli(*command[:-4], "--per-operator", "3")
    assert verdicts() == first | {"nn.functional.interpolate.bilinear/12/conv-and-relu": "wrong"}
    (fault,) = (fault for fault in survey_folder.load(Path("out")).faults if fault.verdict == "wrong")
    assert (fault.op, fault.cause) == ("aten.upsample_bilinear2d.vec", "argument-ignored")
    assert "scale_factors is [1.7, 1.7]" in fault.trigger
    assert fault.reproducer in result.out
    assert "opdrift" not in Path("out", fault.reproducer).read_text()
    assert "FAULT: the result is wrong" in Path("out", fault.bug_report).read_text()

    refused = cli(*command, "--seed", "1")
    assert (refused.status, "--seed 0" in refused.err, len(verdicts())) == (2, True, len(first))


@pytest.mark.fault_of("1.6")
@pytest.mark.slow
def test_a_models_own_operators_are_tried_between_neighbours(model_file):
    model = model_file(RESIZE.replace("torch.tanh(self.mix(x))", "F.hardtanh(x, 0.0, 0.5)"))
    job = Job(Subject(model), Settings(Recipe("xnnpack", "fp32")))
    catalogue = tasks.draw(job, True, [], 0, lambda *_: None)
    drawn = {each.operator: each for each in catalogue.samples}
    assert list(drawn) == list(catalogue.operators) == ["conv2d", "upsample_bilinear2d", "hardtanh"]
    cases = [
        ("hardtanh", "alone"),
        ("hardtanh", "conv-and-relu"),
        ("conv2d", "read-twice"),
        ("conv2d", "channels-last"),
    ]
    tried = tasks.try_cases(job, [Planned(drawn[name], place, 4) for name, place in cases], lambda *_: None)
    assert [trial.verdict for trial in tried] == ["right", "wrong", "right", "right"]
    assert (tried[1].symptom.op, tried[1].symptom.needs) == ("aten.hardtanh.default", "conv-and-relu")


@pytest.mark.parametrize("fail", [partial(os._exit, 134), partial(time.sleep, 600)])
def test_a_backend_that_aborts_or_hangs_has_crashed_even_where_the_cpu_has_no_kernel(monkeypatch, fail):
    image = torch.rand(1, 2, 4, 4, 4)
    subgraph = capturing.captured(lambda: torch.nn.functional.avg_pool3d(image, 2))
    planned = Planned(Drawn("avg_pool3d", 0, "", {}, ("alone",), 1, ("avg_pool3d",), pickle.dumps(subgraph)), "alone")
    job, steps = Job(Subject(), Settings(Recipe("xnnpack", "fp32")), Workspace(timeout=2)), []
    monkeypatch.setattr(SubgraphRunner, "warm_up", lambda subgraph_runner: None)
    monkeypatch.setattr(
        SubgraphRunner,
        "case",
        lambda subgraph_runner, *_: fail() if subgraph_runner.recipe.target == "xnnpack" else 1 / 0,
    )
    (trial,) = trials.Trials(job, lambda stage, doing: steps.append(doing)).of([planned])
    assert (trial.verdict, len(steps)) == ("crashed", 4)


@pytest.mark.fault_of("1.6")
@pytest.mark.parametrize(("target", "precision"), [("tosa", "fp32"), ("qnn", "fp16")])
def test_an_error_in_the_backend_is_not_excused_by_what_the_cpu_lacks(target, precision):
    """TOSA fails as it runs, and QNN as it compiles. The case claims to lack what their errors name."""
    given = torch.rand(2, 6, 5, 3), torch.rand(6), torch.rand(6)
    subgraph = capturing.captured(lambda: torch.native_group_norm(*given, 2, 6, 15, 2, 1e-5))
    drawn = Drawn("", 0, "", {}, ("alone",), 1, ("BackendFailed", "AssertionError"), pickle.dumps(subgraph))
    job = Job(Subject(), Settings(Recipe(target, precision)))
    (trial,) = tasks.try_cases(job, [Planned(drawn, "alone")], lambda *_: None)
    assert (trial.verdict, trial.message.partition(":")[0] in drawn.lacking) == ("crashed", True)


def test_neighbours_keep_the_shape_that_the_arguments_state():
    given = torch.rand(1, 6, 3)
    subgraph = capturing.captured(lambda: torch.native_group_norm(given, None, None, 1, 6, 3, 2, 1e-5))
    assert neighbours.placed(subgraph, "after-conv").graph.output_specs[0].shape == (1, 6, 3)


def lowerings(calls):
    """The verdicts of cases that start in one lowering, and the size of each lowering."""
    drawn = [Drawn("", 0, "", {}, ("alone",), 1, (), pickle.dumps(capturing.captured(call))) for call in calls]
    job, steps = Job(Subject(), Settings(Recipe("xnnpack", "fp32"))), []
    batch = [Planned(each, "alone", len(calls)) for each in drawn]
    tried = tasks.try_cases(job, batch, lambda _, doing: steps.append(doing))
    return [trial.verdict for trial in tried], [int(step.split()[1]) for step in steps if step.startswith("lowering")]


@pytest.mark.fault_of("1.6")
@pytest.mark.parametrize(
    "fails",
    [
        pytest.param(torch.var_mean, id="the verifier refuses it"),
        pytest.param(torch.sort, id="it has no kernel"),
        pytest.param(lambda x: x.to(torch.float64, non_blocking=True), id="its kernel fails"),
    ],
)
def test_a_failure_that_points_to_its_case_costs_the_others_one_more_lowering(fails):
    calls = [partial(call, torch.rand(4, 5)) for call in (torch.relu, torch.tan, fails, torch.sigmoid)]
    assert lowerings(calls) == (["right", "refused", "unsupported", "right"], [4, 3, 1])


@pytest.mark.fault_of("1.6")
def test_a_delegate_that_fails_puts_only_its_own_cases_under_suspicion():
    image, weight = torch.rand(2, 3, 4), torch.rand(4)
    calls = [partial(torch.tan, image), partial(F.linear, image, weight), partial(torch.atan, image)]
    assert lowerings(calls) == (["refused", "crashed", "refused"], [3, 2, 1])


@pytest.mark.parametrize(
    ("call", "lacking"),
    [
        (torch.sort, ("sort",)),
        (torch.var_mean, ("var_mean",)),
        (partial(torch.round, decimals=1), ("round",)),
        (torch.round, ()),
        (torch.max, ()),
        *((partial(F.interpolate, scale_factor=2, mode=mode), ()) for mode in ("bilinear", "bicubic")),
    ],
)
def test_what_executorch_lacks_is_known_before_a_lowering(call, lacking):
    assert capturing.decomposed(partial(call, torch.rand(1, 2, 4, 4)))[1] == lacking


def test_an_operator_with_several_results_counts_where_it_is_delegated():
    image = torch.rand(1, 2, 4, 4)
    subgraph = capturing.captured(lambda: torch.split(image, 2, 3))
    planned = Planned(Drawn("split", 0, "", {}, ("alone",), 1, (), pickle.dumps(subgraph)), "alone")
    (trial,) = tasks.try_cases(Job(Subject(), Settings(Recipe("tosa", "fp32"))), [planned], lambda *_: None)
    assert trial.verdict == "right"


def test_fresh_keeps_a_folder_with_files_of_the_users(cli, monkeypatch):
    shutil.copytree(STORED, "out")
    Path("out/faults").mkdir()
    Path("out/faults/notes.md").write_text("mine")
    catalogue = Catalogue(("abs",), [Drawn("abs", 0, "", {}, (), 1, (), b"")])
    monkeypatch.setattr(running, "_catalogue", lambda *_: catalogue)
    result = cli("survey", *XNNPACK, "--fresh")
    assert (result.status, "holds notes.md" in result.err, len(verdicts())) == (2, True, 12)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "No target is given"),
        (("--target", "tosa", "--precision", "fp16"), "has the precision 'fp16'"),
        (("--target", "tosa", "--like", "absent.py"), "no such model file"),
        (("--target", "tosa", "--out", "."), "holds notes.txt, and no earlier survey"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, flags, message):
    Path("notes.txt").write_text("mine")
    result = cli("survey", *flags)
    assert (result.status, message in result.err) == (2, True)


@pytest.mark.parametrize("place", NEIGHBOURS)
def test_neighbours_leave_the_operator_its_axis(place):
    given, other = (
        torch.rand(2, 3, 5, 7)[:, :, 0] if place != "channels-last" else torch.rand(2, 3, 7, 1),
        torch.ones(1),
    )
    subgraph = capturing.captured(lambda: torch.softmax(given + other, 2))
    assert place in neighbours.fitting(subgraph)
    placed = neighbours.placed(subgraph, place)
    (name,) = (node.name for node in placed.graph.calls if "softmax" in node.target)
    result = Interpreter(placed.graph).run(placed.sample)[name]
    torch.testing.assert_close(result.sum(result.shape.index(7)), torch.ones_like(result.sum(result.shape.index(7))))


def test_every_operator_comes_early_and_those_that_are_delegated_most_often():
    drawn = [Drawn(name, n, "", {}, NEIGHBOURS, 1, (), b"") for name in ("taken", "left", "absent") for n in range(30)]
    schedule, given = Schedule(drawn, [], None), []
    for _ in range(5):
        for planned in schedule.batch():
            given.append(name := planned.drawn.operator)
            schedule.note(planned, {"taken": "right", "left": "refused", "absent": "unsupported"}[name])
    assert set(given[:3]) == {"taken", "left", "absent"}
    del given[:24]  # chosen before any result
    assert given.count("taken") > 3 * given.count("left") > 6 * given.count("absent")
    companies = {planned.drawn.operator: planned.company for planned in schedule.batch()}
    assert companies["taken"] > 5 > companies.get("absent", 1)


def order(drawn, verdict, count):
    """The first cases of one operator, each chosen with the results of those before."""
    covering, given = Covering(Planned(each, place) for each in drawn for place in each.neighbours), []
    for _ in range(count):
        given.append(planned := covering.take(covering.best()[1]))
        covering.note(planned, verdict(planned.drawn.arguments))
    return given


def test_new_arguments_and_new_neighbours_are_tried_in_the_same_case():
    rows = [{"size": str(size), "exact": exact} for exact in ("True", "False") for size in range(6)]
    drawn = [Drawn("resize", number, "", row, NEIGHBOURS, 1, (), b"") for number, row in enumerate(rows)]
    first, second = order(drawn, lambda _: "right", 2)
    assert (first.neighbours, second.neighbours) == ("alone", "conv-and-relu")
    assert first.drawn.arguments.items().isdisjoint(second.drawn.arguments.items())
    assert {each.neighbours for each in order(drawn, lambda _: "right", 12)} == set(NEIGHBOURS)


def test_an_option_that_the_backend_refuses_does_not_hide_the_others():
    def samples(*_):
        for side in (2, 3, 4):
            options = {"stride": 2, "ceil_mode": True, "divisor_override": side}
            yield SimpleNamespace(input=torch.rand(1, 2, 7, 7), args=(side,), kwargs=options)

    info = SimpleNamespace(sample_inputs_func=samples, op=torch.nn.functional.avg_pool2d)
    drawn = drawing._varied("nn.functional.avg_pool2d", drawing._subgraphs(info), 32)
    assert len({each.number for each in drawn}) == len(drawn) == 12
    given = order(drawn, lambda arguments: "right" if arguments["divisor_override"] == "None" else "refused", 5)
    assert ("None", "True") in [(p.drawn.arguments["divisor_override"], p.drawn.arguments["ceil_mode"]) for p in given]


def test_an_epsilon_changes_the_result_of_its_sample():
    image = torch.rand(2, 3, 5, 5) * 18 - 9
    subgraph = drawing._beside_epsilon(capturing.captured(lambda: torch.nn.functional.instance_norm(image, eps=0.5)))
    given = subgraph.sample[0]
    assert (torch.nn.functional.instance_norm(given, eps=0.5) - torch.nn.functional.instance_norm(given)).max() > 0.5
    shares = torch.rand(20) / 2
    bounded = capturing.captured(lambda: torch.logit(shares, eps=0.2))
    assert drawing._beside_epsilon(bounded) is bounded


@pytest.mark.parametrize(
    ("function", "half", "grown"),
    [
        (torch.mul, False, [400, 400]),
        (torch.mul, True, [400, 4]),
        (torch.pow, False, [400, 4]),
        (torch.div, False, [400, 4]),
    ],
)
def test_large_inputs_give_the_largest_result_that_is_finite(function, half, grown):
    first, second = torch.full((4,), 4.0), torch.full((4,), 4.0)
    large = neighbours.placed(capturing.captured(lambda: function(first, second)), "large", half)
    assert [tensor.max() for tensor in large.sample] == grown


@pytest.mark.fault_of("1.6")
@pytest.mark.slow
def test_a_cluster_tries_the_cases_and_sends_the_reproducer_back(cli, model_file):
    import distributed

    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as own:
        flags = ("--like", model_file(RESIZE), "--per-operator", "1", "--scheduler", own.scheduler_address)
        assert cli("survey", *XNNPACK[:4], "--out", "out", *flags).status == 1
    (fault,) = survey_folder.load(Path("out")).faults
    assert (fault.op, Path("out", fault.reproducer).is_file()) == ("aten.upsample_bilinear2d.vec", True)
    assert verdicts()["conv2d/0/alone"] == "right"


def test_a_trigger_names_only_what_tells_the_faulty_cases_from_the_right_ones():
    def cases(*rows):
        return [SurveyCase("", "", "", "", "right", "alone", "", {"ceil": a, "stride": b}) for a, b in rows]

    assert faults.trigger(cases("T1", "T2"), cases("F1", "F2")).endswith("none of the 2 right cases: ceil is T.")
    assert faults.trigger(cases("T2"), cases("F2", "T1")).endswith(
        "none of the 2 right cases: ceil is T and stride is 2."
    )
    assert faults.trigger(cases("T1", "F2"), cases("F1", "T2")).startswith("No argument tells")


def test_diff_fails_only_on_a_new_fault(cli):
    stored = survey_folder.load(STORED)
    wrong = next(fault for fault in stored.faults if fault.verdict == "wrong")
    cases = tuple(replace(c, verdict="right", fault=None) if c.fault == wrong.id else c for c in stored.cases)
    mended = replace(stored, cases=cases, faults=tuple(fault for fault in stored.faults if fault is not wrong))
    Path("mended.json").write_text(bundle.encode(mended).decode(), encoding="utf-16")
    assert cli("diff", STORED, STORED).status == 0
    gone = cli("diff", STORED, "mended.json", "--json")
    assert (gone.status, [each["fault"]["id"] for each in json.loads(gone.out)["gone"]]) == (0, [wrong.id])
    new = cli("diff", "mended.json", STORED)
    assert (new.status, "was right before" in new.out, "1 new fault;" in new.out) == (1, True, True)
    first = next(case for case in stored.cases if case.verdict == "right")
    cases = tuple(replace(case, verdict="unsupported") if case is first else case for case in stored.cases)
    Path("broken.json").write_bytes(bundle.encode(replace(stored, cases=cases)))
    Path("reseeded.json").write_bytes(bundle.encode(replace(stored, cases=cases, seed=1)))
    Path("empty.json").write_bytes(bundle.encode(replace(stored, cases=(), faults=())))
    assert [cli("diff", STORED, f"{name}.json").status for name in ("broken", "reseeded", "empty")] == [1, 0, 2]
    Path("cut.json").write_text('{"opdrift_survey": 1, "seed"')
    assert "cannot be read as a survey" in cli("diff", "cut.json", STORED).err
