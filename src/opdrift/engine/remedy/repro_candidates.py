"""The scripts that may reproduce a fault, from the one that is best to pass on. Each is run before it counts."""

import pickle
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opdrift.core import targets
from opdrift.core.isolation import Died, isolated
from opdrift.core.recipe import Recipe
from opdrift.core.report import Finding
from opdrift.engine.diagnose.passes import NamedPass, code_of, logging_rewrites
from opdrift.engine.graph.quantization import is_quantized
from opdrift.engine.lower.lowerer import ScriptLowerer
from opdrift.engine.lower.script_steps import for_method
from opdrift.engine.protocol import Script, backend_for
from opdrift.engine.record import pickling, sites
from opdrift.engine.record.interception import delegate_of, partitioners
from opdrift.engine.remedy.pass_source import carried
from opdrift.engine.remedy.reproducer import Claim
from opdrift.engine.remedy.subgraph import Subgraph
from opdrift.engine.remedy.subgraph_runner import SubgraphRunner

_ON_EDGE = """\
config = EdgeCompileConfig(_check_ir_validity=False, preserve_ops=[{whole}])
edge = to_edge(program, compile_config=config)
rewritten = edge.transform([{rewriter}]).exported_program().module(check_guards=False)
outputs = torch.utils._pytree.tree_leaves(rewritten(*inputs))"""
_ON_ATEN = """\
module = program.module(check_guards=False)
outputs = getattr({rewriter}(module), "graph_module", module)(*inputs)"""

_SETTINGS = 'settings = pickle.load(open(os.path.splitext(__file__)[0] + ".pickle", "rb"))'
_OWN_QUANTIZER = """\
quantizer = settings["quantizer"]
for node, meta in zip((node for node in program.graph.nodes if node.op == "call_function"), settings["modules"]):
    node.meta["nn_module_stack"] = meta  # the quantizer's settings go by module"""
_OWN_CALLS = """\
built = {{{method!r}: program}}
for function, arguments in settings["calls"]:
    built = function(built, **arguments)
pte = (built if hasattr(built, "buffer") else built.to_executorch()).buffer"""
_ON_RUNTIME = """
loaded = Runtime.get().load_program(pte)
outputs = loaded.load_method({method!r}).execute(inputs)"""

_THROUGH_RUNNER = """\
import pathlib, subprocess, tempfile
calls, out, work = (pathlib.Path(tempfile.mkdtemp()) for _ in range(3))
given = pathlib.Path(tempfile.mkdtemp(dir=calls))
files = [str(given / f"{{n:02}}.bin") for n in range(len(inputs))]
[x.permute(x.dim_order()).numpy().tofile(file) for x, file in zip(inputs, files)]
(work / "model.pte").write_bytes(pte), (work / "list.txt").write_text(" ".join(files) + "\\n")
named = dict(pte=work / "model.pte", inputs=",".join(files), input_list=work / "list.txt", input_dir=given)
named |= dict(output_dir=out, method="forward", sample=0, **{{f"input{{n}}": f for n, f in enumerate(files)}})
subprocess.run([word.format(calls=calls, **named) for word in {words!r}], cwd={directory!r}, check=True)"""
_READING = """
found = sorted((f for f in out.rglob("*") if f.suffix in (".bin", ".raw")), key=lambda f: (len(f.name), f.name))
found = [f for f in found if f.stat().st_size in [want.nbytes for want in expected] and f.name[0] not in "i_"]
outputs = [torch.from_file(str(f), size=want.numel(), dtype=want.dtype).as_strided(want.shape, want.stride()) for f, want in zip(found, expected, strict=True)]"""  # noqa: E501


@dataclass(frozen=True)
class ReproCandidate:
    subgraph: Subgraph
    claim: Claim
    script: Script
    settings: bytes | None = None
    """The user's own objects, pickled, for a script that loads them."""


def candidates(
    finding: Finding,
    subgraph: Subgraph,
    claim: Claim,
    subgraph_runner: SubgraphRunner,
    shows: Callable[[SubgraphRunner, Subgraph], bool],
) -> Iterator[ReproCandidate]:
    """Where a runner showed the fault, each runs its .pte through that."""
    for candidate in _candidates(finding, subgraph, claim, subgraph_runner, shows):
        if (
            (remote := subgraph_runner.remote)
            and candidate.script.emit
            and candidate.claim.stage in ("backend", "runtime")
        ):
            words = remote.command.templates
            run = _THROUGH_RUNNER.format(words=words, directory=str(Path.cwd()) if remote.log else None)
            reading = _READING * (candidate.claim.limit is not None)
            candidate = replace(
                candidate, script=replace(candidate.script, run=f"{candidate.script.emit}\n{run}{reading}")
            )
        yield candidate


def _candidates(
    finding: Finding,
    subgraph: Subgraph,
    claim: Claim,
    subgraph_runner: SubgraphRunner,
    shows: Callable[[SubgraphRunner, Subgraph], bool],
) -> Iterator[ReproCandidate]:
    """The user's pass alone; the target's defaults; those on the user's quantized graph; the user's own objects."""
    lowerer, script, defaults = (
        subgraph_runner.lowerer,
        subgraph_runner.lowerer.backend.script(),
        subgraph_runner.with_defaults(),
    )
    plain = replace(claim, quantized=lowerer.backend.quantizer() is not None and not is_quantized(subgraph.graph))
    if not (lowerer.scripted and lowerer.faithful):
        yield from [ReproCandidate(subgraph, plain, script)] if script else []
        # A CPU kernel's fault needs no target, whose own kernels this machine's runtime may lack.
        bare = finding.stage == "runtime" and plain.quantized and backend_for(Recipe(targets.PORTABLE, "fp32")).script()
        yield from [ReproCandidate(subgraph, replace(claim, quantized=False), bare)] if bare else []
        return
    # What the script then lowers holds the user's scales, so it needs no quantizer.
    given = subgraph if finding.stage in ("prepare", "quantize") else _quantized(subgraph, subgraph_runner)
    if finding.faulty_pass and (alone := _of_pass(finding.faulty_pass, subgraph, subgraph_runner)):
        yield ReproCandidate(given, replace(claim, stage="backend"), alone)
    if script and defaults and shows(defaults, subgraph):
        yield ReproCandidate(subgraph, plain, script)
    if script and defaults and given is not subgraph and shows(defaults, given):
        yield ReproCandidate(given, claim, script)
    with suppress(Died):
        if own := isolated(lambda: _with_own_objects(given, claim, subgraph_runner, script), subgraph_runner.seconds):
            yield replace(own, subgraph=given)


def _quantized(subgraph: Subgraph, subgraph_runner: SubgraphRunner) -> Subgraph:
    def attempt() -> Any:
        return subgraph_runner.lowerer.piece(subgraph.graph, subgraph.sample, "quantize").recording.reference

    with suppress(Died):
        if is_quantized(graph := isolated(attempt, subgraph_runner.seconds)) and not is_quantized(subgraph.graph):
            return Subgraph(graph, subgraph.sample)
    return subgraph


def _of_pass(name: str, subgraph: Subgraph, subgraph_runner: SubgraphRunner) -> Script | None:
    """Lines that run a pass of the user's in PyTorch, with no backend."""

    def attempt() -> Script | None:
        with logging_rewrites() as rewrites, suppress(Exception):  # the pass may be one that raises
            subgraph_runner.lowerer.piece(subgraph.graph, subgraph.sample, "backend")
        rewrite = next(each for each in rewrites if NamedPass.of(each.rewriter).name == name)
        if sites.is_vendors(code_of(rewrite.rewriter)):
            return None
        statements, rewriter = carried(rewrite.rewriter, "edge.exported_program()" if rewrite.on_edge else "program")
        if not rewrite.on_edge:
            return Script(statements, "", _ON_ATEN.format(rewriter=rewriter))
        seen = {node.target for node in rewrite.before.calls} if rewrite.before else set()
        whole = sorted(
            {f"torch.ops.{n.target}" for n in subgraph.graph.calls if n.target in seen and ":" not in n.target}
        )
        imports = "from executorch.exir import EdgeCompileConfig, to_edge"
        return Script(f"{imports}\n{statements}", "", _ON_EDGE.format(whole=", ".join(whole), rewriter=rewriter))

    with suppress(Died):
        return isolated(attempt, subgraph_runner.seconds)
    return None


def _with_own_objects(
    subgraph: Subgraph, claim: Claim, subgraph_runner: SubgraphRunner, script: Script | None
) -> ReproCandidate | None:
    """For a fault that needs a quantizer, partitioner or configuration that has no spelling in a script."""
    lowerer, settings = subgraph_runner.lowerer, dict[str, Any]()
    calls = lowerer.calls if isinstance(lowerer, ScriptLowerer) else ()
    made = [(call, pickling.loads(call.arguments)) for call in calls if call.arguments and not call.result_unused]
    imports, run, emit = f"import os, pickle\n{_SETTINGS}", "", ""
    if claim.stage in ("prepare", "quantize"):
        own = (arguments["quantizer"] for call, arguments in made if call.kind == "prepare")
        settings["quantizer"] = lowerer.quantizer() if lowerer.quantizer else next(own)
        settings["modules"] = [dict(node.scopes) for node in subgraph.graph.calls if "assert" not in node.target]
    elif isinstance(lowerer, ScriptLowerer) and (lowerer.backend.runs_pte or subgraph_runner.remote):
        late = [each for each in made if each[0].kind in ("lower", "transform", "partition", "emit")]
        for partitioner in (each for _, arguments in late for each in partitioners(arguments)):
            if delegate_of(partitioner) in lowerer.own_delegates:
                lowerer.backend.for_experiment(partitioner, None)
        settings["calls"] = [(pkgutil.resolve_name(c.function), for_method(a, lowerer.method)) for c, a in late]
        imports, emit = f"from executorch.runtime import Runtime\n{imports}", _OWN_CALLS.format(method=lowerer.method)
        run = emit + _ON_RUNTIME.format(method=lowerer.method)
    else:
        return None
    pickle.loads(content := pickling.dumps(settings))  # it must need nothing of the whole model
    lines = Script(imports, _OWN_QUANTIZER, run, script.setup if script else "", emit)
    return ReproCandidate(subgraph, replace(claim, quantized="quantizer" in settings), lines, content)
