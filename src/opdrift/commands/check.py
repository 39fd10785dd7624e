"""`opdrift check`."""

import argparse
from collections import Counter
from pathlib import Path

from opdrift import bundle
from opdrift.bundle import goals
from opdrift.commands import options, output
from opdrift.core.errors import BadInput, Interrupted
from opdrift.core.job import require_model
from opdrift.core.report import INCOMPLETE_STATUS, Report, status_of, worst_status
from opdrift.core.targets import Option
from opdrift.driver import pipeline


def describe(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, "models", "+")
    options.add_recipe(parser, but="runner")
    options.add_inputs(parser)
    options.add_text(parser)
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help=f"the bundle's folder; for several models, its parent (default: {options.DEFAULT_OUT}/<model>)",
    )
    options.add_stepping(parser)
    options.add_tolerances(parser)
    options.add_measures(parser)
    options.add_sensitivity(parser)
    options.add_verify(parser)
    options.add_keep_tensors(parser)
    options.group(parser, options.LIMITS).add_argument(
        "--no-cache", dest="cache", action="store_false", help="neither read nor write the cache of lowerings"
    )
    depth = options.group(parser, options.DEPTH)
    depth.add_argument("--gather", action="store_true", help="add the files of NXP's test layout, and a zip")
    depth.add_argument("--repeat", type=options.count, default=1, metavar="N", help="run each sample N times")
    options.add_runner(parser, "; with --device, the path of qnn_executor_runner")
    options.add_remedies(parser)
    options.add_limits(parser)
    options.add_printing(parser, "print report.json; for several models, a list of them")


def run(arguments: argparse.Namespace) -> int:
    """Lower models, run them, and name the operators that went wrong."""
    if Option.DEVICE in options.recipe(arguments).options:
        arguments.option_runner, arguments.runner_text = arguments.runner_text, None
    job, measures = options.job(arguments, Path(), options.recipe(arguments)), options.measures(arguments)
    job = goals.with_goal(job, options.goal(arguments), measures).with_workspace(runner=options.runner(arguments))
    remedies = options.remedies(arguments)
    several = len(arguments.models) > 1
    statuses: list[int] = []
    reports: dict[Path, Report] = {}
    """Those that are yet to be printed."""
    for model, out in zip(arguments.models, _folders(arguments.models, arguments.out), strict=True):
        try:
            require_model(model)
            with output.progress(str(model)) as progress:
                report = pipeline.check(job.with_subject(model=model), out, progress, measures, remedies=remedies)
        except BadInput as error:
            statuses.append(output.refuse(error))
            continue
        except KeyboardInterrupt as interrupt:
            stop = Interrupted.of(interrupt)
            stop.bundles = reports | stop.bundles
            raise stop from None
        statuses.append(status_of(report, strict=True))
        if arguments.json:
            reports[out] = report
        else:
            output.show(report, out, arguments, named=several)
            print(end="\n" * several, flush=True)
    if arguments.json and (several or reports):
        output.print_json([*reports.values()] if several else next(iter(reports.values())))
    elif several:
        names = {0: "clean", 1: "diverged", 2: "refused", 3: "failed", 4: "incomplete"}
        print(", ".join(f"{count} {names[status]}" for status, count in sorted(Counter(statuses).items())) + ".")
    status = worst_status(statuses)
    return 0 if status == INCOMPLETE_STATUS and not arguments.strict else status


def _folders(models: list[Path], out: Path | None) -> list[Path]:
    if len(models) == 1 and out is not None:
        return [out]
    parent = out or options.DEFAULT_OUT
    if (parent / bundle.REPORT).exists() or parent.is_file():
        raise BadInput(f"{parent}: is a file or one model's bundle, so it cannot hold others. Choose another --out.")
    for stem, count in Counter(model.stem for model in models).items():
        if count > 1:
            raise BadInput(f"{count} models would be written to {parent / stem}. Rename one, or check them apart.")
    return [parent / model.stem for model in models]
