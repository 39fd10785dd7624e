"""The Markdown that goes to a vendor with a reproducer. It names nothing of the user's model."""

from opdrift.remedy.reduce import Reproducer
from opdrift.report import Finding, Report

_MOST_OUTPUT = 3000


def bug_report(report: Report, finding: Finding, reproducer: Reproducer, script_name: str) -> str:
    recipe = report.recipe
    what = "fails" if finding.cause == "crash" else "gives wrong results"
    lines = [f"# `{finding.op}` {what} on {recipe.target} ({recipe.precision})", ""]
    lines += [f"- Stage: {finding.stage}", f"- Cause: {finding.cause or 'not known'}"]
    lines += [f"- Executed on: {report.executed_on}"]
    lines += [f"- First wrong after the pass `{finding.faulty_pass}`"] if finding.faulty_pass else []
    lines += [f"- {sentence}" for sentence in finding.evidence if sentence.startswith("Computed ")]
    lines += ["", "## To reproduce", "", f"Run `python {script_name}`. It exits with 1 while the fault exists."]
    if reproducer.data is not None:
        lines += ["It reads the data file beside it, which holds tensors of the real model: random ones did not fail."]
    lines += ["", "````python", reproducer.script.rstrip(), "````", "", "## What it prints", ""]
    lines += ["````text", reproducer.output[-_MOST_OUTPUT:].replace("````", "'''"), "````", "", "## Versions", ""]
    return "\n".join([*lines, *(f"- {name}: {version}" for name, version in report.versions.items()), ""])
