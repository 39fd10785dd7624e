"""Writes a subgraph as a script that needs only torch and ExecuTorch."""

import keyword
import re
from dataclasses import dataclass
from typing import Any

import torch

from opdrift.core.report import Stage
from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import GETITEM, Graph, Node, OperatorName, Ref
from opdrift.engine.protocol import Script
from opdrift.engine.remedy.subgraph import Subgraph

WRONG = "FAULT: the result is wrong"


class Unwritable(Exception):
    """The graph holds something that has no spelling in a script."""


@dataclass(frozen=True)
class Claim:
    """What the script is to show."""

    title: str
    stage: Stage
    quantized: bool
    limit: float | None
    """The largest absolute error that counts as right; None for a crash."""
    killed: bool = False
    """Whether the crash takes the process with it."""
    compares: str | None = None
    """The attribute of a tensor that is wrong, if not its values."""
    modules: tuple[str, ...] = ()
    """Those that define its custom operators."""


def source(subgraph: Subgraph, claim: Claim, script: Script, data_file: str) -> str:
    graph = subgraph.graph
    names = _names(graph)
    lines = [f'"""{claim.title} Exits with 1 while that is so."""']
    if script.setup or claim.killed or not subgraph.synthetic:
        lines.append("import os, sys")
    if claim.killed:
        lines.append("if os.fork(): sys.exit(int(os.wait()[1] != 0))  # the failure kills the process")
    lines += [script.setup, "import torch", script.imports, *(f"import {name}" for name in claim.modules)]
    if claim.quantized:
        lines.append("from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e")
    lines.append("torch.set_grad_enabled(False)")
    if subgraph.synthetic is None:
        lines.append(f"data = torch.load(os.path.join(os.path.dirname(__file__), {data_file!r}))")
    else:
        lines.append("torch.manual_seed(0)")

    def tensor(name: str) -> str:
        return f"data[{name!r}]" if subgraph.synthetic is None else subgraph.synthetic[name].source()

    lines += [
        "class Model(torch.nn.Module):",
        f"    def forward({', '.join(['self', *(names[n.name] for n in graph.inputs)])}):",
    ]
    lines += [f"        {names[n.name]} = {_call(n, names)}" for n in graph.calls if "assert" not in n.target]
    lines += [f"        {names[name]}.copy_({names[update]})" for name, update in graph.updates.items()]
    lines += [f"        return {literal(list(graph.outputs), names)}", "model = Model().eval()"]
    for name, value in graph.constants.items():
        if not isinstance(value, torch.Tensor):
            raise Unwritable("it has control flow")
        attribute = names[name].removeprefix("self.")
        if value.is_floating_point() and name not in graph.state:
            lines.append(f"model.{attribute} = torch.nn.Parameter({tensor(name)})")
        else:
            lines.append(f"model.register_buffer({attribute!r}, {tensor(name)})")
    given = zip(graph.inputs, subgraph.sample, strict=True)
    inputs = [tensor(node.name) if isinstance(value, torch.Tensor) else literal(value, names) for node, value in given]
    lines += [f"inputs = ({', '.join(inputs)},)", *_lowering(claim, script, bool(graph.state))]
    return "\n".join(line for line in lines if line) + "\n"


def _lowering(claim: Claim, script: Script, stateful: bool) -> list[str]:
    def result(name: str, module: str) -> str:
        return f"{name} = {f'copy.deepcopy({module})' if stateful else module}(*inputs)"

    lines = ["import copy" if stateful else "", "program = torch.export.export(model, inputs)"]
    lowered = claim.limit is None or claim.stage in ("backend", "runtime")
    if claim.limit is not None and not (claim.quantized and lowered):
        lines.append(result("expected", "model"))
    if claim.quantized:
        lines += [script.quantizer, "prepared = prepare_pt2e(program.module(check_guards=False), quantizer)"]
        lines.append("outputs = prepared(*inputs)" if claim.stage == "prepare" and not lowered else "prepared(*inputs)")
        if lowered:
            lines.append(f"program = torch.export.export({script.convert}, inputs)")
            lines.append("" if claim.limit is None else result("expected", "program.module()"))
        elif claim.stage == "quantize":
            lines.append(f"outputs = {script.convert}(*inputs)")
    lines.append(script.run if lowered else "")
    if claim.limit is None:
        return [*lines, 'print("expected: no failure; actual: none")']
    if claim.compares:
        return [
            *lines,
            f"want, got = ([tensor.{claim.compares} for tensor in side] for side in (expected, outputs))",
            'print("expected:", want, "actual:", got)',
            f'raise SystemExit("{WRONG}" if want != got else 0)',
        ]
    return [
        *lines,
        "error = max((a.double() - b.double()).abs().nan_to_num(torch.inf).max() for a, b in zip(expected, outputs))",
        'print("expected:", *expected, "actual:", *outputs, f"largest error: {error:.4g}", sep="\\n")',
        f'raise SystemExit("{WRONG}" if error > {claim.limit:.3g} else 0)',
    ]


def _names(graph: Graph) -> dict[str, str]:
    """Names that say nothing of the user's model."""
    names = {node.name: f"x{index}" for index, node in enumerate(graph.inputs)}
    names |= {name: f"self.w{index}" for index, name in enumerate(graph.constants)}
    return names | {node.name: f"y{index}" for index, node in enumerate(graph.calls)}


def _call(node: Node, names: dict[str, str]) -> str:
    if node.target == GETITEM:
        return f"{literal(node.args[0], names)}[{node.args[1]}]"
    arguments = [literal(argument, names) for argument in node.args]
    if operators.mutates(node.target) and arguments[0].startswith("x"):
        arguments[0] += ".clone()"
    for key, value in node.kwargs.items():
        text = literal(value, names)
        arguments.append(f"**{{{key!r}: {text}}}" if keyword.iskeyword(key) else f"{key}={text}")
    module, _, name = node.target.rpartition(":")
    if not re.fullmatch(r"[\w.]+", module + name):
        raise Unwritable(f"{node.target} is no operator")
    function = f"__import__({module!r}).{name}" if module else f"torch.ops.{name}"
    return f"{function}({', '.join(arguments)})"


def literal(value: Any, names: dict[str, str]) -> str:
    if isinstance(value, Ref):
        return names[value.name]
    if isinstance(value, OperatorName):
        return f"torch.ops.{value.target}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(literal(item, names) for item in value)}]"
    if isinstance(value, float) and value - value != 0:
        return f'float("{value}")'
    if isinstance(value, torch.device):
        return repr(str(value))
    if value is None or isinstance(value, bool | int | float | str | torch.dtype | torch.layout | torch.memory_format):
        return repr(value)
    raise Unwritable(f"it has an argument of the type {type(value).__name__}")
