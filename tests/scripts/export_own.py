"""Lowers with settings for single modules and a pass of its own. It knows nothing of opdrift.

usage: export_own.py xnnpack|ethos-u55|qnn FAULT OUT, where FAULT is `backend`, or the place of a faulty pass.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.pass_base import ExportPass
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

backend, fault, out = sys.argv[1], sys.argv[2], Path(sys.argv[3])
CHEAP_LIMIT = 0.5


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.mix, self.head = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 4, 1)
        self.rows = nn.Linear(11, 11)

    def forward(self, x):
        x = F.max_pool2d(self.stem(self.rows(x)), 3, 1, 1)
        x = F.hardtanh(x, -2.0, 2.0)  # the pass's line
        x = self.mix(x)
        if fault == "backend" and backend == "ethos-u55":
            return F.elu(x, 2.5), F.celu(x, 0.3)
        if fault == "backend":
            x = F.interpolate(x, scale_factor=0.8, mode="bilinear")
        return self.head(x)


class Tighten(ExportPass):  # the pass's class
    def __init__(self, limit=CHEAP_LIMIT):
        super().__init__()
        self.limit = limit

    def call_operator(self, op, args, kwargs, meta):
        if "hardtanh" in op.__name__:
            args = (args[0], -CHEAP_LIMIT, self.limit)
        return super().call_operator(op, args, kwargs, meta)


if backend == "xnnpack":
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq

    quantizer = xq.XNNPACKQuantizer().set_global(xq.get_symmetric_quantization_config())
    quantizer.set_module_name("rows", xq.get_symmetric_quantization_config(is_per_channel=True))
    partitioner = XnnpackPartitioner()
elif backend == "ethos-u55":
    from executorch.backends.arm import ethosu
    from executorch.backends.arm import quantizer as arm

    spec = ethosu.EthosUCompileSpec("ethos-u55-128").dump_intermediate_artifacts_to(str(out / "intermediates"))
    quantizer = arm.EthosUQuantizer(spec).set_global(arm.get_symmetric_quantization_config(is_per_channel=False))
    quantizer.set_module_name("mix", arm.get_symmetric_quantization_config(is_per_channel=True))
    partitioner = ethosu.EthosUPartitioner(spec)
else:
    from executorch.backends.qualcomm.quantizer import quantizer as qq
    from executorch.backends.qualcomm.utils import utils as qnn

    quantizer = qq.QnnQuantizer()
    wide = qq.ModuleQConfig(qq.QuantDtype.use_16a8w, is_conv_per_channel=True)
    quantizer.set_submodule_qconfig_list([(qq.get_submodule_name_predicate("head"), wide)])
    specs = qnn.generate_qnn_executorch_compiler_spec(qnn.QcomChipset.SM8550, qnn.generate_htp_compiler_spec(False))

out.mkdir(exist_ok=True)
torch.manual_seed(0)
example = (torch.randn(1, 4, 9, 11) * 2,)
module = torch.export.export(Net().eval(), example).module(check_guards=False)
if fault == "float":
    module = Tighten()(module).graph_module
prepared = prepare_pt2e(module, quantizer)
prepared(*example)
module = convert_pt2e(prepared)
if fault == "quantized":
    module = Tighten()(module).graph_module
program = torch.export.export(module, example)
(out / "graph.txt").write_text(str(program.graph))
if backend == "qnn":
    lowered = qnn.to_edge_transform_and_lower_to_qnn(program, None, specs)
else:
    passes, config = [Tighten()] * (fault == "edge"), EdgeCompileConfig(_check_ir_validity=False)
    lowered = to_edge_transform_and_lower(program, passes, [partitioner], compile_config=config)
(out / "model.pte").write_bytes(lowered.to_executorch().buffer)
