"""The recorder, on lowerings written by hand as users write them."""

import pickle
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.pass_base import ExportPass
from executorch.exir.passes import MemoryPlanningPass
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from opdrift.backends.xnnpack import internals
from opdrift.core.job import Settings
from opdrift.core.recipe import Recipe
from opdrift.engine.diagnose import coverage
from opdrift.engine.diagnose.case import Case
from opdrift.engine.diagnose.ladder import Ladder
from opdrift.engine.execute.host import HostExecutor
from opdrift.engine.hooks import locate
from opdrift.engine.protocol import backend_for
from opdrift.engine.record import provenance, recorder, sites
from opdrift.engine.record.recorder import Recorder

pytestmark = pytest.mark.fault_of("1.6")
BACKEND = backend_for(Recipe("xnnpack", "int8"))
SAMPLE = (torch.randn(1, 4, 9, 11, generator=torch.Generator().manual_seed(0)),)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = torch.nn.Conv2d(4, 8, 3), torch.nn.BatchNorm2d(8)
        self.head = torch.nn.Conv2d(8, 8, 1)

    def forward(self, x):
        x = torch.relu(self.norm(self.conv(x)))
        return torch.sigmoid(self.head(F.interpolate(x, scale_factor=0.8, mode="bilinear")))


def quantize_and_lower():
    module = torch.export.export(Model().eval(), SAMPLE).module()
    prepared = prepare_pt2e(module, XNNPACKQuantizer().set_global(get_symmetric_quantization_config()))
    prepared(*SAMPLE)
    program = torch.export.export(convert_pt2e(prepared), SAMPLE)
    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer


def recorded(lowering):
    with Recorder([BACKEND.watch]) as watching:
        result = lowering()
    (recording,) = watching.recordings
    return recording, result


def diagnosed(recording):
    ladder = Ladder.of_samples(Case(recording, HostExecutor.of(BACKEND), [SAMPLE], Settings(BACKEND.recipe)))
    return ladder, [ladder.explained(fault) for fault in ladder.faults()]


def test_a_recording_is_plain_data_and_leaves_the_pte_as_it_is():
    original = torch.fx.Node.replace_all_uses_with
    recording, pte = recorded(quantize_and_lower)
    assert pte == recording.pte == quantize_and_lower()
    assert torch.fx.Node.replace_all_uses_with is original

    ladder, faults = diagnosed(pickle.loads(pickle.dumps(recording)))
    assert [(fault.stage, fault.ids) for fault in faults] == [("backend", ("upsample_bilinear2d",))]
    rows, covered = coverage.operator_table(recording, ladder.backend)
    assert (covered.operators, covered.compared, covered.largest_segment) == (6, 6, 3)
    assert [row.module for row in rows] == ["conv", "norm", "", "", "head", ""]


def test_to_edge_with_to_backend():
    recording, _ = recorded(
        lambda: to_edge(torch.export.export(Model().eval(), SAMPLE)).to_backend(XnnpackPartitioner())
    )
    assert [fault.ids for fault in diagnosed(recording)[1]] == [("upsample_bilinear2d",)]


def test_a_moved_hook_falls_back_to_partition_boundaries(monkeypatch):
    monkeypatch.setattr(internals, "SERIALIZE", f"{internals.SERIALIZE}_renamed")
    recording, _ = recorded(quantize_and_lower)
    assert "only partition boundaries were compared" in recording.notes[0]
    ladder, (fault,) = diagnosed(recording)
    assert {"upsample_bilinear2d", "conv2d"} <= set(fault.ids)
    assert coverage.operator_table(recording, ladder.backend)[1].compared == 0


def test_a_hook_with_other_parameters_falls_back_too(monkeypatch):
    owner, name = locate(recorder.REJECT)
    monkeypatch.setattr(owner, name, lambda reporter, node, reason, severity=0: None)
    recording, _ = recorded(quantize_and_lower)
    assert "moved or changed" in recording.notes[0] and "the partitioner's reasons are not known" in recording.notes[0]


class Chain(torch.nn.Module):
    def forward(self, x):
        early = torch.sin(x)
        return torch.atan(torch.cos(torch.exp(x))) + early


def test_a_pass_that_moves_a_factor_between_operators_is_not_accused():
    class Scaled(torch.nn.Module):
        def forward(self, x):
            return torch.sin((x * 2) * 3)

    class Regroup(ExportPass):
        def call_operator(self, op, args, kwargs, meta):
            swapped = {2: 6, 3: 1}.get(args[-1]) if isinstance(args[-1], int) else None
            return super().call_operator(op, (args[0], swapped) if swapped else args, kwargs, meta)

    def lowering():
        from executorch.exir import EdgeCompileConfig

        program = torch.export.export(Scaled(), SAMPLE)
        program.graph_module.graph = Regroup()(program.graph_module).graph_module.graph
        return to_edge(program, compile_config=EdgeCompileConfig(_check_ir_validity=False)).to_executorch()

    ladder, faults = diagnosed(recorded(lowering)[0])
    assert (faults, ladder.backend.replay.misread) == ([], {"mul"})


def test_a_memory_plan_that_overlaps_live_tensors():
    class Careless(MemoryPlanningPass):
        def run(self, graph_module, graph_signature=None):
            result = super().run(graph_module, graph_signature)
            specs = {provenance.origin(node): node.meta.get("spec") for node in result.graph_module.graph.nodes}
            specs["cos",].mem_offset = specs["sin",].mem_offset
            return result

    config = ExecutorchBackendConfig(memory_planning_pass=Careless())
    recording, _ = recorded(lambda: to_edge(torch.export.export(Chain(), SAMPLE)).to_executorch(config))
    (fault,) = diagnosed(recording)[1]
    assert (fault.stage, fault.cause, fault.ids) == ("runtime", "aliasing", ("cos", "sin"))


@pytest.mark.parametrize("module", [recorder, provenance, sites, internals], ids=lambda module: module.__name__)
def test_every_hooked_name_is_in_this_release(module):
    paths = [
        value for name, value in vars(module).items() if name.isupper() and ":" in str(value) and "." in str(value)
    ]
    paths = [path for path in paths if isinstance(path, str) and path.startswith(("torch", "executorch"))]
    assert paths
    for path in paths:
        owner, name = locate(path)
        assert callable(getattr(owner, name)), path


def test_xnnpack_s_private_constants_are_as_assumed():
    passes = import_module("executorch.backends.xnnpack._passes.channels_last_tagged_reshape_pass")
    constants = import_module("executorch.backends.xnnpack.utils.xnnpack_constants")
    assert passes.ChannelsLastTaggedReshapePass.XNN_NHWC_NODE == internals._NHWC_TAG
    assert constants.XNN_VALUE_FLAG_EXTERNAL_OUTPUT == internals._EXTERNAL_OUTPUT


def test_the_quick_parser_reads_executorch_s_table_of_operators_alike():
    from executorch.exir.dialects.edge import _ops

    from opdrift.engine import startup
    from opdrift.engine.hooks import hooked

    with hooked(startup.LOAD_YAML, startup.load_quickly):
        assert _ops._load_edge_dialect_info() == _ops._edge_dialect_info
