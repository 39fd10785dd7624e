import sys
from importlib.util import find_spec
from types import SimpleNamespace

if not find_spec("eiq_neutron_sdk"):
    facts = SimpleNamespace(name="imxrt700", subsystem=False, hwVersion=2, numMacs=8)
    chip = SimpleNamespace(getNeutronTarget=lambda _: facts, isNeutronTarget=bool)
    sys.modules["eiq_neutron_sdk"] = SimpleNamespace(neutron_compiler=chip, neutron_library_utils=chip)

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from executorch.backends.nxp import nxp_backend as nxp
from executorch.backends.nxp.edge_passes.neutron_edge_pass_manager import NeutronEdgePassManager
from executorch.backends.nxp.neutron_partitioner import NeutronPartitioner
from executorch.backends.nxp.quantizer.neutron_quantizer import NeutronQuantizer
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from steps import exported


def convert_and_run(partition, _):
    """Each partition's IR runs once. The reference kernels take as long on zeros as on anything else."""
    ir = bytes(nxp.EdgeProgramToIRConverter().convert_program(partition)[0])
    lite = Interpreter(model_content=ir, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    lite.allocate_tensors()
    for port in lite.get_input_details():
        lite.set_tensor(port["index"], np.zeros(port["shape"], port["dtype"]))
    lite.invoke()
    return nxp.PreprocessResult(ir)


nxp.NeutronBackend.preprocess = convert_and_run
spec = nxp.NeutronTargetSpec("imxrt700")
program, inputs = exported(lambda: NeutronQuantizer(spec))
compile_spec = nxp.generate_neutron_compile_spec("imxrt700")
partitioner = NeutronPartitioner(compile_spec, spec, None, program.state_dict, nxp.default_preserve_ops)
config = EdgeCompileConfig(_check_ir_validity=False)
to_edge_transform_and_lower(program, NeutronEdgePassManager(), [partitioner], compile_config=config)
