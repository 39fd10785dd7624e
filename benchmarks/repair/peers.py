"""Runs in a process of its own: writes a model's data, or quantizes it with another tool and prints the result.

A peer's result is measured in PyTorch, on the graph or module that the tool gives. Nothing of it is lowered.
"""

import json
import runpy
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

CALIBRATING = 16


def worst_sqnr(module, samples, expected):
    with torch.no_grad():
        actual = (tree_leaves(module(*sample))[0] for sample in samples)
        noise = ((a - e).square().sum() / e.square().sum() for a, e in zip(actual, expected, strict=True))
        return min(float(-10 * each.log10().nan_to_num(30)) for each in noise)


def write_data(samples, folder):
    for number, sample in enumerate(samples):
        (place := Path(folder, "calibration" if number < CALIBRATING else "test")).mkdir(parents=True, exist_ok=True)
        np.savez(place / f"{number}.npz", *sample)


def nncf(model, samples, expected, target, goal, fast=True):
    """With SmoothQuant, and its fast or its exact bias correction. It refuses Arm's quantizer, so it gets XNNPACK's."""
    from nncf import Dataset
    from nncf.experimental.torch.fx import quantize_pt2e

    from opdrift.core.recipe import Recipe
    from opdrift.engine.diagnose.noise.cost import CostCounter
    from opdrift.engine.protocol import backend_for
    from opdrift.engine.record.recorder import Recorder

    module = torch.export.export(model, samples[0]).module(check_guards=False)
    quantizer = backend_for(Recipe("xnnpack", "int8")).quantizer()
    with torch.no_grad():
        converted = quantize_pt2e(
            module, quantizer, Dataset(samples[:CALIBRATING]), smooth_quant=True, fast_bias_correction=fast
        )
    graph, _ = Recorder().adopt(torch.export.export(converted, samples[0]))
    return converted, CostCounter(graph).cost().macs


def aimet(model, samples, expected, target, goal, mixed=True):
    """SeqMSE for 8-bit weights on the eager module, and if `mixed`, its search between 8-bit and 16-bit activations."""
    from aimet_torch import QuantizationSimModel
    from aimet_torch.batch_norm_fold import fold_all_batch_norms
    from aimet_torch.common.defs import CallbackFunc, QuantizationDataType
    from aimet_torch.mixed_precision import choose_mixed_precision
    from aimet_torch.nn import QuantizationMixin
    from aimet_torch.seq_mse import apply_seq_mse

    QuantizationMixin.ignore_unknown_modules()  # such as GPT-2's Conv1D, which XNNPACK leaves in float too

    def calibrate(module):
        with torch.no_grad():
            for sample in samples[:CALIBRATING]:
                module(*sample)

    def on(count):
        return lambda module: worst_sqnr(module, samples[:count], expected[:count])

    if any(isinstance(each, torch.nn.BatchNorm2d) for each in model.modules()):
        fold_all_batch_norms(model, None, dummy_input=samples[0])
    simulation = QuantizationSimModel(model, samples[0], default_output_bw=16 if mixed else 8, default_param_bw=8)
    apply_seq_mse(simulation, samples[:CALIBRATING], forward_fn=lambda module, sample: module(*sample))
    simulation.compute_encodings(calibrate)
    if not mixed:
        return simulation.model, layer_macs(simulation.model, samples[0])
    # It aims 1 dB above the goal on the calibration data, as opdrift does.
    drop = max(on(CALIBRATING)(simulation.model) - goal - 1, 0.01)
    candidates = [((bits, QuantizationDataType.int), (8, QuantizationDataType.int)) for bits in (16, 8)]
    with tempfile.TemporaryDirectory() as folder:
        choose_mixed_precision(
            simulation,
            samples[0],
            candidates,
            on(2),
            on(CALIBRATING),
            drop,
            folder,
            True,
            CallbackFunc(lambda m, _: calibrate(m)),
        )
    return simulation.model, layer_macs(simulation.model, samples[0])


def layer_macs(module, sample):
    """By the width of each layer's input in an AIMET simulation. Attention's products are not counted."""
    macs = Counter()

    def count(layer, inputs, result):
        encoding = layer.input_quantizers[0] or getattr(inputs[0], "encoding", None)
        macs[f"{encoding.bitwidth}-bit" if encoding else "float"] += result.numel() * layer.weight[0].numel()

    layers = (each for each in module.modules() if isinstance(each, torch.nn.Linear | torch.nn.Conv2d))
    hooks = [layer.register_forward_hook(count) for layer in layers]
    with torch.no_grad():
        module(*sample)
    for hook in hooks:
        hook.remove()
    return dict(macs)


class Plain(torch.nn.Module):
    """Gives the first output alone, since the peers trace only tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return tree_leaves(self.model(*inputs))[0]


TOOLS = {
    "nncf": nncf,
    "nncf-exact": partial(nncf, fast=False),
    "aimet": aimet,
    "aimet-8-bit": partial(aimet, mixed=False),
}


def main(tool, file, *arguments):
    sys.path.insert(0, str(Path(file).parent))
    names = runpy.run_path(file)
    model, samples = Plain(names["ModelUnderTest"]).eval(), names["SAMPLES"]
    if tool == "data":
        return write_data(samples, *arguments)
    target, goal, result = arguments
    with torch.no_grad():
        expected = [model(*sample) for sample in samples]
    quantized, macs = TOOLS[tool](model, samples, expected, target, float(goal))
    sqnr = worst_sqnr(quantized, samples[CALIBRATING:], expected[CALIBRATING:])
    return Path(result).write_text(json.dumps({"sqnr_db": sqnr, "macs": macs}))


if __name__ == "__main__":
    main(*sys.argv[1:])
