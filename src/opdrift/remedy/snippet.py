"""A recipe as lines for the user's own export script, each under the step that it follows."""

import inspect
import re

from opdrift import overrides
from opdrift.backends.protocol import Backend
from opdrift.recipe import Recipe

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


def snippet(recipe: Recipe, backend: Backend) -> str:
    marks: dict[str, str] = {}
    for override in recipe.overrides:
        marks[override.node] = f"{marks.get(override.node, '')} {override.change}".strip()
    script = backend.script()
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
