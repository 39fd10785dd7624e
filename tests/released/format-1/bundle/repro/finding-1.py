"""aten.upsample_bilinear2d.vec is wrong at the backend stage for xnnpack, int8. Exits with 1 while that is so."""

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

torch.set_grad_enabled(False)
torch.manual_seed(0)


class Model(torch.nn.Module):
    def forward(self, x0):
        y0 = torch.ops.aten.upsample_bilinear2d.vec(x0, None, False, [1.5, 1.5])
        return [y0]


model = Model().eval()
inputs = (torch.empty([1, 1, 3, 1]).uniform_(0, 2.3),)
program = torch.export.export(model, inputs)
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq

quantizer = xq.XNNPACKQuantizer().set_global(xq.get_symmetric_quantization_config(is_per_channel=True))
prepared = prepare_pt2e(program.module(check_guards=False), quantizer)
prepared(*inputs)
program = torch.export.export(convert_pt2e(prepared), inputs)
expected = program.module()(*inputs)
pte = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer
loaded = Runtime.get().load_program(pte)
outputs = loaded.load_method("forward").execute(inputs)
error = max((want.double() - got).abs().nan_to_num(torch.inf).max() for want, got in zip(expected, outputs))
print("expected:", *expected, "actual:", *outputs, f"largest error: {error:.4g}", sep="\n")
raise SystemExit("FAULT: the result is wrong" if error > 0.163 else 0)
