"""Stands in for a board with an Ethos-U, whose command stream cannot be run here.

It executes a .pte's instructions, and for each delegate runs the TOSA that Vela made its blob of.
"""

import numpy as np
import torch
import tosa_reference_model
from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.tensor import get_scalar_type

# Notes the TOSA behind each of Vela's blobs, as the end of a model file.
NOTING = """
import pathlib, pickle
from executorch.backends.arm.ethosu.backend import EthosUBackend
def noting(tosa, spec, usual=EthosUBackend._compile_tosa_flatbuffer, folder=pathlib.Path.cwd()):
    made = usual(tosa, spec)
    (folder / f"{len(list(folder.glob('*.vela')))}.vela").write_bytes(pickle.dumps((bytes(made.processed_bytes), tosa)))
    return made
EthosUBackend._compile_tosa_flatbuffer = staticmethod(noting)
"""


def execute(pte, inputs, tosa_of):
    """`tosa_of` has the TOSA behind each blob. Tensors live in the planned memory, as they do on a board."""
    program = deserialize_pte_binary(pte).program
    plan = program.execution_plan[0]
    areas = [torch.zeros(size, dtype=torch.uint8) for size in plan.non_const_buffer_sizes]

    def value(index):
        stored = plan.values[index].val
        if not isinstance(stored, schema.Tensor):
            return next(iter(vars(stored).values()), None)
        dtype, place = get_scalar_type(stored.scalar_type), stored.allocation_info
        if place is None:
            memory = torch.frombuffer(
                bytearray(program.constant_buffer[stored.data_buffer_idx].storage), dtype=torch.uint8
            )
        else:
            memory = areas[place.memory_id][place.memory_offset :]
        return memory[: int(np.prod(stored.sizes)) * dtype.itemsize].view(dtype).view(stored.sizes)

    for index, given in zip(plan.inputs, inputs, strict=True):
        value(index).copy_(given)
    for call in (instruction.instr_args for instruction in plan.chains[0].instructions):
        arguments = list(map(value, call.args))
        if isinstance(call, schema.DelegateCall):
            blob = program.backend_delegate_data[plan.delegates[call.delegate_index].processed.index].data
            results, _ = tosa_reference_model.run(tosa_of[bytes(blob)], [arguments[0].numpy()])
            for place, result in zip(arguments[1:], results, strict=True):
                place.copy_(torch.as_tensor(result).reshape(place.shape))
        else:
            kernel = getattr(torch.ops.quantized_decomposed, plan.operators[call.op_index].name.partition("::")[2])
            arguments[-1].copy_(kernel.default(*arguments[:5], torch.int8))
    return list(map(value, plan.outputs))
