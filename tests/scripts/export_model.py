"""Lowers a model file with a backend's defaults, and prints the SQNR of the result. It knows nothing of opdrift.

usage: export_model.py MODEL xnnpack|tosa|qnn|neutron-ir float|int8
"""

import runpy
import sys
from types import SimpleNamespace

import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

names, backend, quantizes = runpy.run_path(sys.argv[1]), sys.argv[2], sys.argv[3] == "int8"
model, inputs, passes = names["ModelUnderTest"], names["ModelInputs"], None
torch.set_grad_enabled(False)

if backend == "xnnpack":
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq

    quantizer = xq.XNNPACKQuantizer().set_global(xq.get_symmetric_quantization_config(is_per_channel=True))
    partitioner = XnnpackPartitioner()
elif backend == "tosa":
    from executorch.backends.arm import quantizer as arm
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

    spec = TosaCompileSpec("TOSA-1.0+INT" if quantizes else "TOSA-1.0+FP")
    quantizer = arm.TOSAQuantizer(spec).set_global(arm.get_symmetric_quantization_config()) if quantizes else None
    partitioner = TOSAPartitioner(spec)
elif backend == "qnn":
    from executorch.backends.qualcomm.quantizer import quantizer as qq
    from executorch.backends.qualcomm.utils import utils as qnn

    quantizer = qq.QnnQuantizer(soc_model=qnn.QcomChipset.SM8650)
    quantizer.set_default_quant_config(qq.QuantDtype.use_8a8w, is_conv_per_channel=True, is_linear_per_channel=True)
    specs = qnn.generate_qnn_executorch_compiler_spec(
        qnn.QcomChipset.SM8650, qnn.generate_htp_compiler_spec(use_fp16=not quantizes)
    )
else:
    # NXP's SDK cannot be installed here. The partitioner needs only these facts of it, and the IR runs on LiteRT.
    chip = SimpleNamespace(name="imxrt700", subsystem=False, hwVersion=2, numMacs=8)
    sdk = SimpleNamespace(getNeutronTarget=lambda name: chip, isNeutronTarget=bool)
    sys.modules["eiq_neutron_sdk"] = SimpleNamespace(neutron_compiler=sdk, neutron_library_utils=sdk)
    from executorch.backends.nxp import nxp_backend as nxp
    from executorch.backends.nxp.edge_passes.neutron_edge_pass_manager import NeutronEdgePassManager
    from executorch.backends.nxp.neutron_partitioner import NeutronPartitioner
    from executorch.backends.nxp.quantizer.neutron_quantizer import NeutronQuantizer

    nxp.NeutronBackend.preprocess = lambda *_: nxp.PreprocessResult(b"")
    quantizer, passes = NeutronQuantizer(target := nxp.NeutronTargetSpec("imxrt700")), NeutronEdgePassManager()


def on_litert(delegate, *values):
    from ai_edge_litert import interpreter as litert

    ir, formats, _ = nxp.EdgeProgramToIRConverter().convert_program(delegate.original_module)
    lite = litert.Interpreter(model_content=bytes(ir), experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF)
    lite.allocate_tensors()
    given = dict(zip(formats["inputs"], values, strict=True))

    def channels(side, port):
        return 1 if formats[side][port["name"]].is_channels_last() else -1

    for port in lite.get_input_details():
        lite.set_tensor(port["index"], given[port["name"]].movedim(channels("inputs", port), -1).contiguous().numpy())
    lite.invoke()
    ports = lite.get_output_details()
    return [torch.tensor(lite.get_tensor(port["index"])).movedim(-1, channels("outputs", port)) for port in ports]


program = torch.export.export(model, inputs)
if quantizes:
    module = program.module(check_guards=False)
    prepared = prepare_pt2e(module, quantizer)
    prepared(*inputs)
    program = torch.export.export(convert_pt2e(prepared), inputs)
if backend == "neutron-ir":
    specs = nxp.generate_neutron_compile_spec("imxrt700")
    partitioner = NeutronPartitioner(specs, target, None, program.state_dict, nxp.default_preserve_ops)
config = ExecutorchBackendConfig()
if backend == "qnn":
    lowered = qnn.to_edge_transform_and_lower_to_qnn(program, None, specs)
else:
    unchecked = EdgeCompileConfig(_check_ir_validity=False)
    lowered = to_edge_transform_and_lower(program, passes, [partitioner], compile_config=unchecked)

if backend == "tosa":
    from executorch.backends.arm.test.runner_utils import TosaReferenceModelDispatch

    with TosaReferenceModelDispatch():
        actual = lowered.exported_program().module(check_guards=False)(*inputs)
elif backend == "neutron-ir":
    module = lowered.exported_program().module(check_guards=False)
    for node in module.graph.nodes:
        node.target = on_litert if "call_delegate" in str(node.target) else node.target
    actual = torch.fx.Interpreter(module).run(*inputs)
else:
    from executorch.runtime import Runtime

    loaded = Runtime.get().load_program(lowered.to_executorch(config).buffer)
    actual = loaded.load_method("forward").execute(inputs)
expected, actual = (torch.utils._pytree.tree_leaves(side)[0].double() for side in (model(*inputs), actual))
print("SQNR", float(10 * (expected.square().sum() / (expected - actual).square().sum()).log10()))
