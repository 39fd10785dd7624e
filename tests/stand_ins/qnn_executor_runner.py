"""Stands in for the Android runner: it takes the same flags and writes the same files, from the real HTP emulator.

$PHONE/fault can hold `no-tracer`, for a build without the event tracer, or an error with which loading fails.
"""

import argparse
import os
from pathlib import Path

import torch
from executorch.runtime import Runtime

parser = argparse.ArgumentParser()
for name in ("model_path", "input_list_path", "output_folder_path"):
    parser.add_argument(f"--{name}", required=True)
parser.add_argument("--etdump_path", default="etdump.etdp")
parser.add_argument("--debug_output_path", default="debug_output.bin")
parser.add_argument("--dump_intermediate_outputs", action="store_true")
parser.add_argument("--debug_buffer_size", type=int, default=20_000_000)
flags = parser.parse_args()

told = Path(os.environ.get("PHONE", "."), "fault")
fault = told.read_text() if told.exists() else ""


def log(level, message):
    print(f"{level} 00:00:00.012000 executorch:qnn_executor_runner.cpp:1] {message}", flush=True)


log("I", f"Model file {flags.model_path} is loaded.")
print("[WARNING] [Qnn ExecuTorch]: Qnn API version 2.40.0 is used. The version is tested against 2.38.0.", flush=True)
if fault not in ("", "no-tracer"):
    print(f"[ERROR] [Qnn ExecuTorch]: {fault}\n[ERROR] [Qnn ExecuTorch]: Can't create context from binary. Error 1002.")
    log("E", "Fail to initialize Qnn Manager")
    log("E", "Init failed for backend QnnBackend: 0x1")
    log("F", "In function main(), assert failed (method.ok()): Loading of method forward failed with status 0x1")
    os._exit(134)  # as a shell reports an abort

size = flags.debug_buffer_size * flags.dump_intermediate_outputs
program = Runtime.get().load_program(flags.model_path, enable_etdump=True, debug_buffer_size=size)
method = program.load_method(program._program.get_method_name(0))
for index, line in enumerate(Path(flags.input_list_path).read_text().splitlines()):
    files = [bytearray(Path(name).read_bytes()) for name in line.split(" ")]
    shapes = [method.metadata.input_tensor_meta(number).sizes() for number in range(len(files))]
    inputs = [torch.frombuffer(raw, dtype=torch.float32).view(shape) for raw, shape in zip(files, shapes, strict=True)]
    for number, output in enumerate(method.execute(inputs)):
        output.numpy().tofile(f"{flags.output_folder_path}/output_{index}_{number}.raw")
    log("I", "1 inference took 1.000000 ms, avg 1.000000 ms")
Path("inference_speed.txt").write_text("1")
if fault != "no-tracer":
    program.write_etdump_result_to_file(flags.etdump_path, flags.debug_output_path)
os._exit(0)
