"""The steps that every plain lowering shares. Each script here takes MODEL and PRECISION, and uses no opdrift."""

import runpy
import sys
from pathlib import Path

import torch


def exported(make_quantizer):
    """The model's ATen program, quantized unless the precision is a float, and its inputs."""
    sys.path.insert(0, str(Path(sys.argv[1]).parent))
    model = runpy.run_path(sys.argv[1])
    inputs = model["ModelInputs"]
    torch.set_grad_enabled(False)
    program = torch.export.export(model["ModelUnderTest"], inputs)
    if not sys.argv[2].startswith("fp"):
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

        prepared = prepare_pt2e(program.module(check_guards=False), make_quantizer())
        prepared(*inputs)
        program = torch.export.export(convert_pt2e(prepared), inputs)
    return program, inputs


def xnnpack_quantizer():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq

    return xq.XNNPACKQuantizer().set_global(xq.get_symmetric_quantization_config(is_per_channel=True))
