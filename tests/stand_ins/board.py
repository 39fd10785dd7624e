"""A stand-in for a board behind `executor_runner`'s flags. It gives the sum and the product of two inputs."""

import argparse
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser()
for flag in ("--model_path", "--inputs", "--input_list_path", "--output_file"):
    parser.add_argument(flag)
parser.add_argument("--gain", type=float, default=1)
flags = parser.parse_args()

assert flags.model_path is None or Path(flags.model_path).read_bytes()[4:6] == b"ET"
files = flags.inputs.split(",") if flags.inputs else Path(flags.input_list_path).read_text().split()
x, y = (np.fromfile(file, np.float32) for file in files)
for number, output in enumerate((x + y, x * y * np.float32(flags.gain))):
    output.tofile(f"{flags.output_file}-{number}.bin")
