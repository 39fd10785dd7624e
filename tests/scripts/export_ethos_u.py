"""Quantizes and lowers for Ethos-U85, with the intermediate files. It knows nothing of opdrift."""

import sys

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.extension.export_util.utils import save_pte_program
from small_net import SmallNet, batches
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

example, *calibration = batches(4)
spec = EthosUCompileSpec("ethos-u85-256").dump_intermediate_artifacts_to(sys.argv[1])
quantizer = EthosUQuantizer(spec)
quantizer.set_global(get_symmetric_quantization_config())
prepared = prepare_pt2e(torch.export.export(SmallNet().eval(), example).module(check_guards=False), quantizer)
for batch in calibration:
    prepared(*batch)
program = torch.export.export(convert_pt2e(prepared), example)
edge = to_edge_transform_and_lower(
    program, partitioner=[EthosUPartitioner(spec)], compile_config=EdgeCompileConfig(_check_ir_validity=False)
)
save_pte_program(edge.to_executorch(ExecutorchBackendConfig(extract_delegate_segments=False)), "model", sys.argv[1])
