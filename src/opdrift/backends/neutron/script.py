"""The lowering to NXP's IR, and its run on LiteRT, as source text."""

from opdrift.backend import Script

# A reproducer has few lines, so they are long.
# ruff: noqa: E501


SCRIPT = Script(
    setup="""\
from importlib.util import find_spec; from types import SimpleNamespace as NS
chip = NS(getNeutronTarget=lambda n: NS(name=n, subsystem=False, hwVersion=2, numMacs=8, numPipes=8), isNeutronTarget=bool)
if not find_spec("eiq_neutron_sdk"): sys.modules["eiq_neutron_sdk"] = NS(neutron_compiler=chip, neutron_converter=chip, neutron_library_utils=chip)""",
    imports="""\
from ai_edge_litert import interpreter as litert
from executorch import exir; from executorch.backends.nxp import neutron_partitioner, nxp_backend as nxp
from executorch.backends.nxp.edge_passes.neutron_edge_pass_manager import NeutronEdgePassManager""",
    quantizer="""\
from executorch.backends.nxp.quantizer.neutron_quantizer import NeutronQuantizer
quantizer = NeutronQuantizer(nxp.NeutronTargetSpec("imxrt700"))""",
    run="""\
nxp.NeutronBackend.preprocess = lambda *_: nxp.PreprocessResult(b"")  # the IR runs on LiteRT, without NXP's compiler
def on_litert(delegate, *values):
    ir, io, _ = nxp.EdgeProgramToIRConverter().convert_program(delegate.original_module)
    (lite := litert.Interpreter(model_content=bytes(ir), experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF)).allocate_tensors()
    given, axis = dict(zip(io["inputs"], values)), lambda side, port: 1 if io[side][port["name"]].is_channels_last() else -1
    [lite.set_tensor(p["index"], given[p["name"]].movedim(axis("inputs", p), -1).contiguous().numpy()) for p in lite.get_input_details()]; lite.invoke()
    return [torch.tensor(lite.get_tensor(p["index"])).movedim(-1, axis("outputs", p)) for p in lite.get_output_details()]
partitioner = neutron_partitioner.NeutronPartitioner(nxp.generate_neutron_compile_spec("imxrt700"), nxp.NeutronTargetSpec("imxrt700"), None, program.state_dict, [PRESERVED])
module = exir.to_edge_transform_and_lower(program, NeutronEdgePassManager(), [partitioner], compile_config=exir.EdgeCompileConfig(_check_ir_validity=False)).exported_program().module(check_guards=False)
for node in module.graph.nodes: node.target = on_litert if "call_delegate" in str(node.target) else node.target
outputs = torch.utils._pytree.tree_leaves(torch.fx.Interpreter(module).run(*inputs))""",
)

NAMING_SOURCES = """; usual = quantizer.annotate
quantizer.annotate = lambda m: usual([[n.meta.setdefault("source_fn_stack", [(n.name, n.target)]) for n in m.graph.nodes], m][1])"""
