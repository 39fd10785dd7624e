"""The steps that every plain lowering shares. No script here uses opdrift.

Each takes MODEL, PRECISION and the number of tokens to decode. The variables SAMPLES and CALIBRATION may each name a
folder of .npy files, for a model with one input.
"""

import functools
import os
import runpy
import sys
from pathlib import Path

import numpy as np
import torch


@functools.cache
def model_file():
    sys.path.insert(0, str(Path(sys.argv[1]).parent))
    return runpy.run_path(sys.argv[1])


def read(variable):
    return ((torch.from_numpy(np.load(file)),) for file in sorted(Path(os.environ[variable]).iterdir()))


def samples(example):
    """The inputs for the backend. PyTorch runs each of SAMPLES too, as it must for any comparison."""
    if "SAMPLES" not in os.environ:
        yield example
        return
    for sample in read("SAMPLES"):
        model_file()["ModelUnderTest"](*sample)
        yield sample


def exported(make_quantizer):
    """The model's ATen program, quantized unless the precision is a float, and its inputs."""
    model = model_file()
    inputs, shapes = model["ModelInputs"], model.get("ModelDynamicShapes")
    given = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    inputs = (*given[0], *given[1].values())
    torch.set_grad_enabled(False)
    # Only strict export knows Hugging Face's KV cache for the buffers that it is.
    program = torch.export.export(model["ModelUnderTest"], *given, dynamic_shapes=shapes, strict=sys.argv[3] != "0")
    if not sys.argv[2].startswith("fp"):
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

        prepared = prepare_pt2e(program.module(check_guards=False), make_quantizer())
        for sample in read("CALIBRATION") if "CALIBRATION" in os.environ else [given[0]]:
            prepared(*sample, **given[1])
        program = torch.export.export(convert_pt2e(prepared), *given, dynamic_shapes=shapes)
    return program, inputs


def run(method, inputs):
    """Call the loaded method for each sample, and once more for each token to decode."""
    for sample in samples(inputs):
        outputs = method.execute(sample)
    for _ in range(int(sys.argv[3])):
        inputs = outputs[0][:, -1:].argmax(-1), inputs[1][-1:] + 1
        outputs = method.execute(inputs)


def xnnpack_quantizer():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq

    return xq.XNNPACKQuantizer().set_global(xq.get_symmetric_quantization_config(is_per_channel=True))
