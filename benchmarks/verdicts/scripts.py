"""Writes the export script for some choices, and the lines that measure its result without opdrift."""

from collections.abc import Iterator

from benchmarks.verdicts.choices import Choices

_HEAD = """\
import copy, glob, tempfile
import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

torch.manual_seed({seed})
aten = ops.edge.aten

def sample(batch=2, gain=1.0):
    return ((torch.randn(batch, *{shape}) * gain){layout},)

class Planted(ExportPass):
    def __init__(self, operator, rewrite):
        super().__init__()
        self.operator, self.rewrite = operator, rewrite

    def call_operator(self, op, args, kwargs, meta):
        call = lambda op, *args: ExportPass.call_operator(self, op, args, {{}}, meta)
        return self.rewrite(call, *args) if op == self.operator else super().call_operator(op, args, kwargs, meta)

class Net(nn.Module):
    def __init__(self, prefix=""):
        super().__init__()
        self.prefix = prefix
{layers}

    def forward(self, x):
{forward}

class Second(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.register_buffer("memory", net.memory)

    def forward(self, x):
{second}
"""
_WRITES = {
    "none": [],
    "copy": ["y = y + self.memory", "self.memory.copy_(y * 0.6)"],
    "inplace": ["self.memory.mul_(0.6)", "self.memory.add_(y)", "y = y + self.memory"],
    "delay": ["z = y + self.older", "self.older.copy_(self.memory)", "self.memory.copy_(y * 1.5)", "y = z"],
}
_QUANTIZERS = {
    "xnnpack": """\
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
config = xq.get_symmetric_quantization_config(is_per_channel=True, is_qat={qat})
quantizer = xq.XNNPACKQuantizer().set_global(config)""",
    "tosa": """\
from executorch.backends.arm import quantizer as arm
quantizer = arm.TOSAQuantizer(spec).set_global(arm.get_symmetric_quantization_config(is_per_channel=True))""",
    "qnn": """\
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer
quantizer = QnnQuantizer()""",
}
_PARTITIONERS = {
    "portable": "partitioners = []",
    "xnnpack": """\
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
partitioners = [XnnpackPartitioner()]""",
    "tosa": """\
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
spec = TosaCompileSpec("TOSA-1.0+{profile}")
partitioners = [TOSAPartitioner(spec)]""",
    "qnn": """\
from executorch.backends.qualcomm.utils import utils as qnn
options = qnn.generate_htp_compiler_spec(use_fp16={floats})
specs = qnn.generate_qnn_executorch_compiler_spec(qnn.QcomChipset.SM8650, options)""",
}
_LOADING = """\
from executorch.extension.pybindings.portable_lib import _load_for_executorch
from executorch.runtime import Runtime
with tempfile.TemporaryDirectory() as folder:
    built.save(folder + "/model.pte")
    built.write_tensor_data_to_file(folder)
    data = next(iter(glob.glob(folder + "/*.ptd")), None)
    if {module_api}:
        run = _load_for_executorch(folder + "/model.pte", data).run_method
    else:
        loaded = Runtime.get().load_program(built.buffer, **({{"data_path": data}} if data else {{}}))
        run = lambda name, inputs: loaded.load_method(name).execute(inputs)
    results = [run(name, inputs)[0] for name, inputs in calls]"""
# The runtime has no TOSA backend. So the graph that the .pte was emitted from runs, with Arm's own stand-in for that.
_ON_REFERENCE_MODEL = """\
import executorch.kernels.quantized
from executorch.backends.arm.test.runner_utils import TosaReferenceModelDispatch
emitted = built.exported_program()
stored = {**emitted.state_dict, **emitted.constants}
held = [stored[each.target].clone() for each in emitted.graph_signature.input_specs if each.target]
with TosaReferenceModelDispatch(), torch.no_grad():
    results = [emitted.graph_module(*held, *inputs)[-1].clone() for _, inputs in calls]"""
_MEASURING = """\
def worst(references):
    with torch.no_grad():
        rights = [references[name](*inputs).clone() for name, inputs in calls]
    return max(float(((got - right).norm() / right.norm()).nan_to_num(9)) for got, right in zip(results, rights))
ERRORS = (worst(exact),) * 2 if rounded is exact else (worst(exact), worst(rounded))"""


def script(own: Choices) -> str:
    """As the user would have it."""
    return "\n".join([*_export(own), *(_running(own, own.calls) if own.calls else ()), ""])


def oracle(own: Choices) -> str:
    """The same, and lines that bind `ERRORS`: the worst relative error against the model, and against its `quantize_`.

    It makes the script's calls first, and then more.
    """
    return "\n".join([*_export(own), *_running(own, max(own.calls, 6)), _MEASURING, ""])


def _export(own: Choices) -> Iterator[str]:
    yield _HEAD.format(
        seed=own.seed,
        shape=(3, 16, 16) if own.images else (64,),
        layout=".contiguous(memory_format=torch.channels_last)" if own.channels_last else "",
        layers=_indented(_layers(own)),
        forward=_indented(_forward(own)),
        second=_indented(
            ["self.memory.mul_(0)", "return x + 1"] if own.methods == "reset" else ["return self.memory + x.mean()"]
        ),
    )
    yield "model, example = Net(), sample()"
    if own.images:
        yield "with torch.no_grad():\n    for _ in range(150):\n        model.norm(model.first(*sample(8)))"
    yield "models = {'forward': model}"
    if own.methods == "adapters":
        yield f"models['second'] = Net({'' if own.fault == 'same-names' else 'other_'!r}).eval()"
    elif own.methods != "one":
        yield "models['second'] = Second(model)"
    yield "rounded = exact = copy.deepcopy(models)\nfor each in exact.values():\n    each.eval()"
    yield "" if own.switched or own.quantization == "qat" else "model.eval()"
    yield "shapes = ({0: torch.export.Dim('batch', min=1, max=6)},)" if own.dynamic else "shapes = None"
    floats = own.quantization == "none"
    yield _PARTITIONERS[own.backend].format(profile="FP" if floats else "INT", floats=floats)
    yield from _quantizing(own)
    yield "with torch.no_grad():"
    yield "    programs = {name: torch.export.export(m, example, dynamic_shapes=shapes) for name, m in models.items()}"
    yield from _lowering(own)


def _layers(own: Choices) -> Iterator[str]:
    if own.images:
        yield "self.first = nn.Conv2d(3, 8, 3, padding=1, bias=False)"
        yield f"self.norm = nn.BatchNorm2d(8, eps={1e-3 if own.fault == 'eps' else 1e-5})"
        yield "self.first.weight.data *= 0.03" if own.fault == "eps" else ""
    else:
        yield "self.first = nn.Linear(64, 32)"
        yield "self.first.weight.data[:, 0] = 4.0" if own.fault == "outliers" else ""
    yield f"self.last = {'nn.Conv2d(8, 8, 1, bias=False)' if own.images else 'nn.Linear(32, 32, bias=False)'}"
    shape = (2, 8, 16, 16) if own.images else (2, 32)
    for name in ("memory", "older")[: {"none": 0, "delay": 2}.get(own.state, 1)]:
        yield f"self.register_buffer({name!r}, torch.full({shape}, {own.initial}))"
    # A .ptd finds weights by name, so each adapter needs names of its own.
    yield "for name in list(self._modules) if prefix else ():"
    yield "    self._modules[prefix + name] = self._modules.pop(name)"


def _forward(own: Choices) -> Iterator[str]:
    yield "layer = lambda name: getattr(self, self.prefix + name)"
    if own.fault == "outliers":
        yield "x = x * (torch.arange(64) > 0)"
    yield "y = layer('norm')(layer('first')(x))" if own.images else "y = layer('first')(x)"
    yield f"y = torch.{own.activation}(y)"
    if own.fault == "no-kernel":
        yield "y = torch.lgamma(y + 3)"
    if own.fault == "frozen-axis":
        yield "first, rest = y.split([3, y.shape[1] - 3], 1)"
        yield "y = torch.cat([rest, first], 1)"
    yield from _WRITES[own.state]
    yield "return layer('last')(y)"


def _quantizing(own: Choices) -> Iterator[str]:
    module = "torch.export.export(model, example, dynamic_shapes=shapes).module(check_guards=False)"
    if own.switched:
        yield f"models['forward'] = move_exported_model_to_eval({module})"
    elif own.quantization in ("int8", "int4"):
        yield "from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerAxis, PerGroup, quantize_"
        groups = "PerGroup(32)" if own.quantization == "int4" and own.fault != "outliers" else "PerAxis(0)"
        yield f"quantize_(model, Int8DynamicActivationIntxWeightConfig(torch.{own.quantization}, {groups}))"
        yield "rounded = copy.deepcopy(models)"
    elif own.quantization != "none":
        qat = own.quantization == "qat"
        yield _QUANTIZERS[own.backend].format(qat=qat)
        yield f"with torch.no_grad():\n    graph = {'prepare_qat_pt2e' if qat else 'prepare_pt2e'}({module}, quantizer)"
        if qat:
            yield "optimizer = torch.optim.SGD(graph.parameters(), lr=1e-4)"
            yield "for _ in range(24):\n    optimizer.zero_grad()\n    graph(*sample()).square().mean().backward()"
            yield "    optimizer.step()\nexact['forward'].load_state_dict(model.state_dict())"
        else:
            yield "with torch.no_grad():\n    for step in range(24):\n        graph(*sample(gain=1 + step % 2 / 4))"
        yield f"models['forward'] = {'move_exported_model_to_eval' if qat else ''}(convert_pt2e(graph))"
        yield "for name, buffer in exact['forward'].named_buffers():\n    if name in ('memory', 'older'):"
        yield "        getattr(graph, name, buffer).copy_(buffer)"


def _lowering(own: Choices) -> Iterator[str]:
    wrong = "aten.tanh.default" if own.activation != "tanh" else "aten.sigmoid.default"
    passes = {
        "wrong-operator": f"[Planted(aten.{own.activation}.default, lambda call, x: call({wrong}, x))]",
        "late-call": "[Planted(aten.relu.default, lambda call, x: call(aten.hardtanh.default, x, 0.0, 6.0))]",
        "lost-reset": "{'second': [Planted(aten.mul.Tensor, lambda call, x, _: call(aten.mul.Scalar, x, 1.0))]}",
    }
    if own.backend == "qnn":
        # Inside the delegate, a buffer starts from unset memory, so a script would have no one right answer.
        yield "edge = qnn.to_edge_transform_and_lower_to_qnn(models['forward'], example, specs, skip_mutable_buffer=1)"
    else:
        yield f"passes, checks = {passes.get(own.fault)}, EdgeCompileConfig(_check_ir_validity=False)"
        yield "edge = to_edge_transform_and_lower(programs, passes, partitioners, compile_config=checks)"
    yield f"config = ExecutorchBackendConfig(external_constants={own.data_file})"
    if own.initialized:
        yield "config.passes = [InitializedMutableBufferPass(['memory', 'older'])]"
    if own.methods in ("reset", "peek") and own.shared:
        yield "config.memory_planning_pass = MemoryPlanningPass(share_mutable_buffers=True)"
        yield "config.emit_mutable_buffer_names = True"
    yield "built = edge.to_executorch(config)"


def _running(own: Choices, count: int) -> Iterator[str]:
    names = ["forward"] if own.methods == "one" else ["forward", "forward", "second"]
    batches = [2, 1, 6, 3] if own.dynamic else [2]
    late = own.calls - 1 if own.fault in ("late-call", "clipping") else None
    listed = (
        f"({names[n % len(names)]!r}, sample({batches[n % len(batches)]}, {40 if n == late else 1}))"
        for n in range(count)
    )
    yield f"torch.manual_seed({own.seed} + 1)\ncalls = [{', '.join(listed)}]"
    yield _ON_REFERENCE_MODEL if own.backend == "tosa" else _LOADING.format(module_api=own.module_api)


def _indented(lines: Iterator[str] | list[str]) -> str:
    return "\n".join(" " * 8 + line for line in lines if line)
