"""Stands in for Arm's build script and FVP, as ExecuTorch's source shows them. Its own name says which.

The runner that it builds is a file of settings. The FVP runs a delegate's TOSA, which $VELA holds for each blob.
"""

import importlib
import json
import os
import pickle
import re
import sys
from pathlib import Path

SCRATCH = "ET_ARM_BAREMETAL_SCRATCH_TEMP_ALLOCATOR_POOL_SIZE"
DEFAULT_MODES = {"u65": "Sram_Only", "u85": "Dedicated_Sram_384KB"}


def build(words):
    flags = dict(word.removeprefix("--").split("=", 1) for word in words)
    assert flags["pte"] == "semihosting"
    mode = flags.setdefault("memory_mode", DEFAULT_MODES.get(flags["target"].split("-")[1], "Shared_Sram"))
    given = dict(re.findall(r"-D(\w+)=(\w+)", flags["extra_build_flags"]))
    flags["pool"] = int(given.get(SCRATCH, 0x4000000 if mode.startswith("Dedicated_Sram") else 0x200000))
    Path(flags["output"]).mkdir(parents=True, exist_ok=True)
    Path(flags["output"], "arm_executor_runner").write_text(json.dumps(flags))
    with Path(os.environ["VELA"], "builds").open("a") as builds:
        print(json.dumps(flags), file=builds)


def refuse(message):
    print(f"E [executorch:arm_executor_runner.cpp:1] {message}\nF [executorch:main()] assert failed")
    sys.exit(0)


def simulate(name, words):
    import torch
    from executorch.backends.arm.scripts.get_ethosu_scratch_from_pte import get_scratch_size_from_delegate
    from executorch.exir._serialize._program import deserialize_pte_binary
    from executorch.exir.tensor import get_scalar_type
    from stand_ins import ethos_u_board

    from opdrift.engine.execute.serving import ServedProgram
    from opdrift.engine.graph.ir import arranged

    parameters = dict(value.split("=", 1) for flag, value in zip(words[::2], words[1::2], strict=True) if flag == "-C")
    built, prefix = json.loads(Path(words[-1]).read_text()), "mps4_board.subsystem." if "320" in name else ""
    os.chdir(parameters[f"{prefix}cpu0.semihosting-cwd"])
    line = parameters[f"{prefix}cpu0.semihosting-cmd_line"][:256].split()[1:]
    arguments = list(zip(line[::2], line[1::2], strict=True))
    program = deserialize_pte_binary(content := Path(dict(arguments)["-m"]).read_bytes()).program
    plan = program.execution_plan[0]
    for operator in (f"{each.name}.{each.overload}" for each in plan.operators):
        if operator not in built["select_ops_list"].split(","):
            refuse(f"Missing operator: [0] {operator}")
    for delegate in plan.delegates:
        flags = b" ".join(bytes(spec.value) for spec in delegate.compile_specs).decode().split()
        chip = f"ethos-u{85 if prefix else name[-2:]}-{parameters[f'{prefix}ethosu.num_macs']}"
        if not {f"--memory-mode={built['memory_mode']}", f"--accelerator-config={chip}"} <= set(flags):
            refuse("Ethos-U invocation failed error (-1)")
        scratch = get_scratch_size_from_delegate(program.backend_delegate_data[delegate.processed.index].data)
        if scratch > built["pool"]:
            refuse(f"Failed to allocate scratch buffer of {scratch} bytes from temp_allocator")
    inputs = []
    for index, file in zip(plan.inputs, (value for flag, value in arguments if flag == "-i"), strict=True):
        port = plan.values[index].val
        flat = torch.frombuffer(bytearray(Path(file).read_bytes()), dtype=get_scalar_type(port.scalar_type))
        inputs.append(arranged(flat, port.sizes, list(port.dim_order)))
    tosa_of = dict(pickle.loads(file.read_bytes()) for file in Path(os.environ["VELA"]).glob("*.vela"))
    if plan.delegates:
        outputs = ethos_u_board.execute(content, inputs, tosa_of)
    else:
        importlib.import_module("executorch.backends.cortex_m.ops.operators")
        outputs = ServedProgram(content, [], {}, apart=False)(plan.name, inputs)
    for number, output in enumerate(outputs):
        output.permute(output.dim_order()).numpy().tofile(f"{dict(arguments)['-o']}-{number}.bin")


if __name__ == "__main__":
    build(sys.argv[2:]) if sys.argv[1] == "build" else simulate(sys.argv[1], sys.argv[2:])
