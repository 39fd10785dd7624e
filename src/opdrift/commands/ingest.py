"""Diagnose from the dumps that a device made with a kit of `compile --dump_intermediate_outputs`."""

import argparse
import sys
from pathlib import Path

from opdrift import backends, bundle, checking, kit, staging, trust
from opdrift.commands import dump_kit, options
from opdrift.errors import BadInput
from opdrift.render import terminal
from opdrift.report import EXIT_STATUS
from opdrift.worker import client


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kit", type=Path, metavar="DIR", help="the folder that `compile` wrote")
    parser.add_argument("dumps", type=Path, metavar="DUMPS", help="the folder that came back from the device")
    parser.add_argument(
        "--out", type=Path, metavar="BUNDLE", help=f"the bundle's folder (default: {options.DEFAULT_OUT}/<model>)"
    )
    options.add_tolerances(parser)
    parser.add_argument("--keep-tensors", action="store_true", help="put all intermediate tensors in the bundle")
    parser.add_argument("--trust", action="store_true", help="load a kit that was made elsewhere; that can run code")
    options.add_timeout(parser)
    parser.add_argument("--json", action="store_true", help="print report.json")


def run(arguments: argparse.Namespace) -> int:
    manifest = kit.read(arguments.kit)
    if backends.find(manifest.recipe.target).dumping_backend is None:
        raise BadInput(f"{arguments.kit}: is for {manifest.recipe.target}, which has no kits. Compile it again.")
    dumps = kit.dump_folders(arguments.dumps, manifest)
    signed = [name for name in (kit.RECORDING, checking.PROGRAM) if name == kit.RECORDING or name in manifest.files]
    trust.require(arguments.kit, lambda name: _file(arguments.kit, name), signed, arguments.trust)
    out = arguments.out or options.DEFAULT_OUT / Path(manifest.model).stem
    try:
        with dump_kit.staged(out, staging.BUNDLE) as folder, options.showing_progress(manifest.model) as progress:
            job = checking.Job(
                arguments.kit,
                manifest.recipe,
                tolerances=options.tolerances(arguments),
                keep_tensors=arguments.keep_tensors,
                folder=folder,
            )
            report = client.call(
                "opdrift.worker.device:ingest",
                (job, manifest, dumps),
                log=folder / checking.LOG,
                environment=backends.find(manifest.recipe.target).environment(),
                timeout=arguments.timeout,
                progress=progress,
            )
            report = staging.seal(folder, report)
    except client.WorkerFailed as failure:
        return dump_kit.failed(arguments.kit, failure)
    if arguments.json:
        sys.stdout.buffer.write(bundle.encode(report))
    else:
        terminal.show(terminal.console(), report, str(out))
    return EXIT_STATUS[report.verdict]


def _file(folder: Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except OSError as error:
        raise BadInput(f"{folder / name}: cannot be read: {error.strerror}. Copy the whole kit.") from None
