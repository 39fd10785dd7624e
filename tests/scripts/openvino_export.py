"""Lowers for OpenVINO, whose compiler is made to mistake tanh for a sine."""

import torch
from executorch.backends.openvino import OpenvinoBackend, OpenvinoPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.backend.backend_details import CompileSpec
from executorch.exir.dialects._ops import ops
from torch import nn

usual = OpenvinoBackend.preprocess


def planted(program, specs):
    for node in program.graph.find_nodes(op="call_function", target=ops.edge.aten.tanh.default):
        node.target = ops.edge.aten.sin.default
    program.graph_module.recompile()
    return usual(program, specs)


OpenvinoBackend.preprocess = staticmethod(planted)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = (
            nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(16, 16), nn.SiLU()))) for _ in range(2)
        )

    def forward(self, x):
        x = torch.tanh(self.before(x) * 30)  # FAULT
        return self.after(x)


torch.manual_seed(0)
program = torch.export.export(Net().eval(), (torch.randn(4, 16),))
partitioner = OpenvinoPartitioner([CompileSpec("device", b"CPU"), CompileSpec("inference_precision", b"f32")])
to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch()
