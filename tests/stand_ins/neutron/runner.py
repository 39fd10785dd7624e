"""A stand-in for nxp_executor_runner, with its command line and files.

It executes the .pte's instructions: quantizing, dequantizing, `>`, and delegates made by the stand-in compiler.
"""

import argparse
import importlib.util
import os
import pkgutil
import struct
import sys
import types
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

FAULT = Path(os.environ["STANDIN_FAULT"]).read_text()


def load(path):
    # The reader needs nothing of the packages around it, which would import torch.
    root = Path(importlib.util.find_spec("executorch").submodule_search_locations[0])
    for package in ("exir", "exir._serialize"):
        sys.modules[f"executorch.{package}"] = module = types.ModuleType(package)
        module.__path__ = [str(root / package.replace(".", "/"))]
    from executorch.exir._serialize.generated import executorch_flatbuffer as schema

    # As generated, its modules call each other where they mean each other's classes.
    names = [found.name for found in pkgutil.iter_modules(schema.__path__)]
    modules = {name: importlib.import_module(f"{schema.__name__}.{name}") for name in names}
    for module in modules.values():
        vars(module).update({name: getattr(home, name) for name, home in modules.items()})
    return schema.Program.ProgramT.InitFromPackedBuf(path.read_bytes())


def npu(payload, arguments):
    inputs, outputs = payload[:2]
    channels_last = payload[3 : 3 + inputs + outputs]
    start = -(-(4 + 2 * (inputs + outputs)) // 16) * 16
    ir = payload[start + 4 : start + 4 + struct.unpack_from("<I", payload, start)[0]]
    lite = Interpreter(model_content=ir, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    lite.allocate_tensors()
    for port, value, moved in zip(lite.get_input_details(), arguments, channels_last, strict=False):
        lite.set_tensor(port["index"], np.moveaxis(value, 1, -1) if moved else value)
    lite.invoke()
    for port, moved in zip(lite.get_output_details(), channels_last[inputs:], strict=True):
        value = lite.get_tensor(port["index"])
        value = np.moveaxis(value, -1, 1) if moved else value
        yield np.roll(value, 1, axis=1) if FAULT == "npu" else value


def execute(program, content, files):
    whole_offset = struct.unpack_from("<Q", content, 24)[0]  # where the segments begin
    plan = program.executionPlan[0]
    values = [getattr(v.val, "doubleVal", getattr(v.val, "intVal", None)) for v in plan.values]
    for index in plan.outputs:  # the stamp of a probing program
        if number := plan.values[index].val.dataBufferIdx:
            start = whole_offset + program.segments[program.constantSegment.segmentIndex].offset
            start += program.constantSegment.offsets[number]
            values[index] = np.frombuffer(content, np.int32, int(np.prod(plan.values[index].val.sizes)), start)
    for index, file in zip(plan.inputs, files, strict=True):
        values[index] = np.fromfile(file, np.float32).reshape(plan.values[index].val.sizes)
    for call in (instruction.instrArgs for instruction in plan.chains[0].instructions):
        arguments = [values[index] for index in call.args]
        if hasattr(call, "delegateIndex"):
            if (place := plan.delegates[call.delegateIndex].processed).location:
                segment = program.segments[place.index]
                payload = content[whole_offset + segment.offset :][: segment.size]
            else:
                payload = bytes(program.backendDelegateData[place.index].data)
            for index, value in zip(call.args[-payload[1] :], npu(payload, arguments), strict=True):
                values[index] = value
            continue
        if (name := plan.operators[call.opIndex].name) == b"aten::gt":
            values[call.args[-1]] = arguments[0] > arguments[1]
            continue
        tensor, scale, zero, low, high = arguments[:5]
        if name == b"quantized_decomposed::quantize_per_tensor":
            values[call.args[-1]] = np.clip(np.round(tensor * np.float32(1 / scale)) + zero, low, high).astype(np.int8)
        else:
            assert name == b"quantized_decomposed::dequantize_per_tensor", name
            values[call.args[-1]] = (tensor.astype(np.float32) - zero) * np.float32(scale)
    return [values[index] for index in plan.outputs]


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("model", "output", "firmware", "nsys", "nsys_config"):
        parser.add_argument(f"--{flag}", type=Path, required=True)
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument("--dataset", type=Path)
    data.add_argument("--inputs")
    given = parser.parse_args()
    assert given.firmware.is_file() and given.nsys.is_file() and given.nsys_config.is_file()
    if FAULT == "runner":
        sys.exit(255)
    program = load(given.model)
    for sample in given.dataset.iterdir() if given.dataset else map(Path, given.inputs.split(",")):
        (given.output / sample.name).mkdir(parents=True)
        outputs = execute(program, given.model.read_bytes(), [sample] if given.dataset else sorted(sample.iterdir()))
        for number, value in enumerate(outputs):
            value.tofile(given.output / sample.name / f"{number:04}.bin")
        print("Method executed successfully...")
        if given.dataset and len(outputs) == 1:  # it takes a lone output for a classifier's
            if outputs[0].dtype in (np.bool_, np.float16):
                sys.exit(255)
            with (given.output / "results.txt").open("a") as results:
                print(sample.name, outputs[0].argmax(), outputs[0].max(), file=results)
    (given.output / "trace.etdump").touch()


main()
