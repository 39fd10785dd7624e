"""A stand-in for a phone: python phone.py PTE INPUT_DIR OUTPUT_DIR

It runs ExecuTorch's real aarch64 runtime under QEMU, so it needs what the target `xnnpack-arm64` needs. A script for a
real device pushes the same files, calls `executor_runner` with the same flags, and pulls the outputs.
"""

import subprocess
import sys
from pathlib import Path

from opdrift.backends.xnnpack import qemu

pte, inputs, outputs = sys.argv[1:]
files = ",".join(sorted(str(file) for file in Path(inputs).iterdir()))
flags = ["--model_path", pte, "--inputs", files, "--output_file", f"{outputs}/out"]
sys.exit(subprocess.run([*qemu.command("cortex-a76"), *flags]).returncode)
