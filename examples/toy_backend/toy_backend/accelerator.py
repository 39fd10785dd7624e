"""A toy ExecuTorch backend and its simulator. This is what a vendor has already; it knows nothing of opdrift.

Its fault: the compiler forgets the `alpha` of `torch.add`.
"""

import json

import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.canonical_partitioners.pattern_op_partitioner import generate_pattern_op_partitions
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.dialects._ops import ops
from torch.fx.passes.operator_support import create_op_support

INSTRUCTIONS = {ops.edge.aten.add.Tensor: "add", ops.edge.aten.mul.Tensor: "mul", ops.edge.aten.relu.default: "relu"}


class ToyPartitioner(Partitioner):
    def __init__(self, leave_out=lambda node: False):
        super().__init__()
        self.leave_out = leave_out

    def partition(self, program):
        supported = create_op_support(lambda _, node: node.target in INSTRUCTIONS and not self.leave_out(node))
        tags = {}
        for found in generate_pattern_op_partitions(program.graph_module, op_support=supported):
            tags[tag := f"toy{found.id}"] = DelegationSpec("ToyBackend", [])
            for node in found.nodes:
                node.meta["delegation_tag"] = tag
        return PartitionResult(program, tags)


class ToyBackend(BackendDetails):
    @staticmethod
    def preprocess(program, specs):
        calls = [node for node in program.graph.nodes if node.op == "call_function"]
        code = [(node.name, INSTRUCTIONS[node.target], [operand.name for operand in node.args]) for node in calls]
        signature = program.graph_signature
        return PreprocessResult(json.dumps([signature.user_inputs, code, signature.user_outputs]).encode())


def simulate(blob, inputs):
    """The outputs, and every tensor by name."""
    names, code, outputs = json.loads(blob)
    tensors = dict(zip(names, inputs, strict=True))
    for result, instruction, operands in code:
        tensors[result] = getattr(torch, instruction)(*(tensors[name] for name in operands))
    return [tensors[name] for name in outputs], tensors
