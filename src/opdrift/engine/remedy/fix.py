"""Searches for the smallest change of the recipe that makes a check clean, and writes it as lines for a script."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from opdrift.core.recipe import Change, Override, Recipe
from opdrift.core.report import FAILURES, Finding, Fix, Price, Report
from opdrift.core.words import place
from opdrift.engine.lower import overrides
from opdrift.engine.protocol import Backend, backend_for
from opdrift.engine.remedy.search import Budget

Check = Callable[[Recipe], Report | None]
"""A whole check under a recipe; None if it fails."""

_WORDS: dict[Change, str] = {
    "cpu": "keep {} off the backend",
    "float": "leave {} in float",
    "16bit": "give {} 16-bit activations",
    "minmax": "calibrate {} by minimum and maximum",
    "histogram": "calibrate {} by histogram",
}

_MARK = """\
# After program = torch.export.export(...):
for node in program.graph.nodes:
    if mark := {marks}.get(node.name):
        node.meta["custom"] = {{**node.meta.get("custom", {{}}), "fix": mark}}
def marked(node, change):
    return change in node.meta.get("custom", {{}}).get("fix", "")"""

_KEEP_OFF = """\
# {when}:
def off_backend(node):
    return node.op == "call_function" and "quantize" not in str(node.target) and {test}
{keep_off}"""

_PRESERVE_FEWER = """\
preserve = partitioner.ops_to_not_decompose
def preserve_fewer(ep):
    operators, wanted = preserve(ep)
    return operators, lambda node: not off_backend(node) and (wanted is None or wanted(node))
partitioner.ops_to_not_decompose = preserve_fewer"""

_STATE = """\
# In place of to_executorch():
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
built = lowered.to_executorch(ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])]))"""


def search(report: Report, check: Check, budget: Budget) -> Fix:
    """Mend the worst finding that can be mended, check again, and go on from there."""
    best, tried, stuck = report, [report.recipe], set[tuple[object, ...]]()
    while pending := [finding for finding in best.findings if _key(finding) not in stuck]:
        for recipe in _candidates(best.recipe, pending[0]):
            if recipe in tried or not budget.allows_more():
                continue
            tried.append(recipe)
            if (after := check(recipe)) and _mends(best, after, pending[0]):
                best = after
                break
        else:
            stuck.add(_key(pending[0]))
    attempts = len(tried) - 1
    if best is report:
        return Fix(False, None, (), _price(report), None, attempts, budget.ran_out)
    # A check of a bundle's program has no eager module to show an `export` finding again.
    left = {_key(f) for f in best.findings} | {_key(f) for f in report.findings if f.stage == "export"}
    price = replace(_price(best), findings=len(left))
    code = snippet(best.recipe, backend_for(best.recipe))
    changes = tuple(_changes(report.recipe, best))
    return Fix(not (left or best.no_pte), best.recipe, changes, _price(report), price, attempts, budget.ran_out, code)


def _key(finding: Finding) -> tuple[object, ...]:
    return finding.stage, *finding.nodes


def _mends(before: Report, after: Report, finding: Finding) -> bool:
    """Whether the finding is gone without a new one in its place, and without the loss of the .pte."""
    if after.no_pte and not before.no_pte:
        return False
    if finding.cause in FAILURES:
        return True
    known = {
        (other.stage, node) for other in before.findings if other is not finding for node in other.all_nodes or [None]
    }
    return all(any((other.stage, node) in known for node in other.nodes or [None]) for other in after.findings)


def _candidates(recipe: Recipe, finding: Finding) -> Iterator[Recipe]:
    """The cheapest first."""

    def changed(change: Change, ids: Iterable[str], base: Recipe = recipe) -> Recipe:
        return replace(base, overrides=tuple(dict.fromkeys((*base.overrides, *(Override(n, change) for n in ids)))))

    ids, quantized = [node.id for node in finding.all_nodes], not recipe.precision.startswith("fp")
    if finding.cause == "state":
        yield replace(recipe, initialize_state=True)
    if finding.cause == "calibration":
        yield replace(recipe, calibration=None)
    if not ids or finding.stage == "export":
        return
    if finding.stage == "quantize":
        # A range that an annotation fixes is the hardware's demand, which no calibration may overrule.
        if not finding.pinned and finding.cause != "lost-write":
            yield changed("minmax" if finding.cause == "clipping" else "histogram", ids)
        if backend_for(recipe).wide_observer() is not None:
            yield changed("16bit", finding.group)
        yield changed("float", finding.group)
        return
    changes: tuple[Change, ...] = ("cpu", "float") if quantized else ("cpu",)
    places = [[node.id for node in instance.nodes] for instance in finding.instances] or [ids]
    for chosen in [*zip(*places, strict=False), ids]:
        yield from (changed(change, chosen) for change in changes if (finding.stage, change) != ("prepare", "cpu"))
    if quantized:
        yield changed("float", ids, changed("cpu", ids))


def _price(report: Report) -> Price:
    if not report.outputs or report.verdict == "error":
        return Price(None, len(report.findings), None, None, None)
    on_cpu = sum(operator.on_cpu for operator in report.operators)
    sqnr = min(output.sqnr_db for output in report.outputs)
    return Price(sqnr, len(report.findings), on_cpu, report.partitions, report.size_bytes)


def _changes(original: Recipe, report: Report) -> Iterator[str]:
    recipe = report.recipe
    rows = {row.id: row for row in report.operators}
    for change, words in _WORDS.items():
        ids = recipe.nodes(change) - original.nodes(change)
        named = [f"{name} ({place(row.source) or row.module})" for name, row in rows.items() if name in ids]
        if ids:
            yield words.format(", ".join(named or sorted(ids)))
    if recipe.calibration != original.calibration:
        yield "calibrate on data like the samples (the proof used the samples themselves)"
    if recipe.initialize_state != original.initialize_state:
        yield "store the initial values of mutable buffers in the .pte"


def snippet(recipe: Recipe, backend: Backend) -> str:
    """The recipe as lines for the user's own export script, each under the step that it follows."""
    marks: dict[str, str] = {}
    for override in recipe.overrides:
        marks[override.node] = f"{marks.get(override.node, '')} {override.change}".strip()
    script = backend.script()
    if script is None and backend.off_backend:
        return ""  # only the backend knows how its partitioner is told
    parts = [_MARK.format(marks=marks)] if marks else []
    if script and script.keep_float and recipe.nodes("float"):
        parts.append(f"# After making the quantizer:\nfloats = {sorted(recipe.nodes('float'))}\n{script.keep_float}")
    if edits := _observer_edits(recipe, backend):
        parts.append("\n".join(["# After prepared = prepare_pt2e(...), before calibrating:", *edits]))
    if script and backend.off_backend:
        changes = [change for change in ("cpu", "float") if recipe.nodes(change) & backend.off_backend]
        test = " or ".join(f'marked(node, "{change}")' for change in changes)
        when = "Before lowering" if script.hides_partitioner else "After making the partitioner"
        parts.append(_KEEP_OFF.format(when=when, test=f"({test})" if changes[1:] else test, keep_off=script.keep_off))
        parts += [] if script.hides_partitioner else [_PRESERVE_FEWER]
    return "\n".join(parts + [_STATE] * recipe.initialize_state)


def _observer_edits(recipe: Recipe, backend: Backend) -> list[str]:
    """The very functions that opdrift proved the fix with, and their calls."""
    lines = []

    def use(function: object, change: str, last: str = "") -> None:
        source = inspect.getsource(function)  # type: ignore[arg-type]
        bare = re.sub(r": (fx\.\w+|list\[fx\.Node\]|str|Callable\[\[\], Any\]|dict\[Any, Any\])| -> None", "", source)
        nodes = f'[node for node in prepared.graph.nodes if node.op == "call_function" and marked(node, "{change}")]'
        lines.extend([bare.rstrip(), f"{function.__name__}(prepared, {nodes}{last})"])  # type: ignore[attr-defined]

    for change, kind in overrides.OBSERVERS.items():
        if recipe.nodes(change):
            use(overrides.recalibrate, change, f", {kind!r}")
    if recipe.nodes("16bit") and (wide := backend.wide_observer()) is not None:
        settings = ", ".join(f"{name}={getattr(wide, name)}" for name in overrides.SETTINGS)
        lines.append(f"from {type(wide).__module__} import {type(wide).__name__}")
        use(overrides.widen, "16bit", f", lambda: {type(wide).__name__}({settings}, eps={float(wide.eps):g})")
        lines.append("# The compile spec must allow 16 bits too.")
    if recipe.nodes("float"):
        use(overrides.leave_in_float, "float")
    return lines
