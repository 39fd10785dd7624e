"""Stands in for the Android runner: it takes the same flags and writes the same files, from the real HTP emulator."""

import argparse
import os
from pathlib import Path

import torch
from executorch.runtime import Runtime

parser = argparse.ArgumentParser()
for name in ("model_path", "input_list_path", "output_folder_path", "etdump_path", "debug_output_path"):
    parser.add_argument(f"--{name}", required=True)
parser.add_argument("--dump_intermediate_outputs", action="store_true")
parser.add_argument("--debug_buffer_size", type=int, default=20_000_000)
flags = parser.parse_args()

size = flags.debug_buffer_size * flags.dump_intermediate_outputs
program = Runtime.get().load_program(flags.model_path, enable_etdump=True, debug_buffer_size=size)
method = program.load_method(min(program.method_names))  # the real one runs the first
for index, line in enumerate(Path(flags.input_list_path).read_text().splitlines()):
    files = [bytearray(Path(name).read_bytes()) for name in line.split(" ")]
    shapes = [method.metadata.input_tensor_meta(number).sizes() for number in range(len(files))]
    inputs = [torch.frombuffer(raw, dtype=torch.float32).view(shape) for raw, shape in zip(files, shapes, strict=True)]
    for number, output in enumerate(method.execute(inputs)):
        output.numpy().tofile(f"{flags.output_folder_path}/output_{index}_{number}.raw")
program.write_etdump_result_to_file(flags.etdump_path, flags.debug_output_path)
os._exit(0)
