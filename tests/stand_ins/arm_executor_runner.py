"""Stands in for Arm's default runner: it runs a .bpte's first sample on this machine, and logs as that one does."""

import base64
import sys
import tempfile
from pathlib import Path

import torch
from executorch.devtools.bundled_program.serialize import deserialize_from_flatbuffer_to_bundled_program
from executorch.exir.tensor import get_scalar_type
from executorch.runtime import Runtime

FORMATS = {
    torch.int32: lambda value: f"(int) {value}",
    torch.float32: lambda value: f"(float) {value:f}",
    torch.int8: lambda value: f"(char) {value}",
    torch.bool: lambda value: f"(bool) {'true ' if value else 'false'} (0x{value:x})",
}


def info(function, message):
    return f"I [executorch:arm_executor_runner.cpp:1059 {function}()] {message}"


def given(stored):
    if not hasattr(stored, "data"):
        return next(iter(vars(stored).values()))
    flat = torch.frombuffer(bytearray(stored.data), dtype=get_scalar_type(stored.scalar_type))
    order = [axis if isinstance(axis, int) else sum(axis) for axis in stored.dim_order]
    return flat.view([stored.sizes[axis] for axis in order]).permute([order.index(n) for n in range(len(order))])


def opened(file):
    """The program, and its first sample."""
    bundled = deserialize_from_flatbuffer_to_bundled_program(Path(file).read_bytes())
    return bytes(bundled.program), [given(each.val) for each in bundled.method_test_suites[0].test_cases[0].inputs]


def printed(outputs, fault=lambda tensor: tensor):
    lines = [info("run_model", "1 inferences finished"), info("print_outputs", f"{len(outputs)} outputs: ")]
    for number, output in enumerate(outputs):
        if not isinstance(output, torch.Tensor):
            lines.append(f"Output[{number}]: Not Tensor")
        elif output.dtype in FORMATS:
            in_memory = fault(output).permute(output.dim_order()).flatten().tolist()
            lines += [f"Output[{number}][{n}]: {FORMATS[output.dtype](value)}" for n, value in enumerate(in_memory)]
    return lines


def serial_log(file, dump_outputs=False, fault=lambda tensor: tensor):
    """`dump_outputs` is a build with ET_DUMP_OUTPUTS. `fault` changes each output that is printed."""
    pte, inputs = opened(file)
    program = Runtime.get().load_program(pte, enable_etdump=True, debug_buffer_size=1 << 16)
    lines = printed(program.load_method("forward").execute(inputs), fault)
    if dump_outputs:
        lines.append("#[RUN THIS]")
        with tempfile.TemporaryDirectory() as folder:
            program.write_etdump_result_to_file(f"{folder}/etdump.bin", f"{folder}/debug_buffer.bin")
            for name in ("debug_buffer.bin", "etdump.bin"):
                encoded = base64.b64encode(Path(folder, name).read_bytes()).decode()
                lines += [f"# Writing {name} [base64]", f'echo "{encoded}" | base64 -d >{name}']
        lines.append("#[END]")
    return "\n".join([*lines, info("main", "Program complete, exiting."), info("main", "\x04"), ""])


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(serial_log(sys.argv[1]))
